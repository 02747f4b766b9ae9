// One block a row, which stays in registers. The variance is summed about the mean, in a second step:
// the mean square less the squared mean would cancel. Each thread holds ITEMS packs, a block's width apart.

#include <cuda_bf16.h>

// One load or store. WIDTH is 8 where sizes and addresses allow it, and 1 elsewhere.
template <int WIDTH>
struct alignas(2 * WIDTH) Pack {
    __nv_bfloat16 at[WIDTH];
};

__device__ float warp_sum(float value) {
    for (int step = 16; step; step /= 2) value += __shfl_xor_sync(~0u, value, step);
    return value;
}

// Every thread gets the total. Each call needs `warps` of its own.
__device__ float block_sum(float value, float* warps) {
    int lane = threadIdx.x % 32;
    value = warp_sum(value);
    if (lane == 0) warps[threadIdx.x / 32] = value;
    __syncthreads();
    return warp_sum(lane < blockDim.x / 32 ? warps[lane] : 0.f);
}

template <int THREADS, int ITEMS, int WIDTH>
__global__ void __launch_bounds__(THREADS)
layernorm(const __nv_bfloat16* __restrict__ x, const __nv_bfloat16* __restrict__ gain,
          const __nv_bfloat16* __restrict__ bias, __nv_bfloat16* __restrict__ y, int packs, float epsilon) {
    using P = Pack<WIDTH>;
    __shared__ float warps[2][32];
    int64_t start = int64_t(blockIdx.x) * packs;
    P row[ITEMS] = {};
    float sum = 0.f, squares = 0.f;
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
        int place = i * THREADS + threadIdx.x;
        if (place < packs) row[i] = reinterpret_cast<const P*>(x)[start + place];
    }
#pragma unroll
    for (int i = 0; i < ITEMS; ++i)
        for (int j = 0; j < WIDTH; ++j) sum += float(row[i].at[j]);
    float mean = block_sum(sum, warps[0]) / (packs * WIDTH);
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
        if (i * THREADS + threadIdx.x >= packs) break;
        for (int j = 0; j < WIDTH; ++j) squares += (float(row[i].at[j]) - mean) * (float(row[i].at[j]) - mean);
    }
    float scale = rsqrtf(block_sum(squares, warps[1]) / (packs * WIDTH) + epsilon);
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
        int place = i * THREADS + threadIdx.x;
        if (place >= packs) break;
        P g = reinterpret_cast<const P*>(gain)[place], b = reinterpret_cast<const P*>(bias)[place], out;
        for (int j = 0; j < WIDTH; ++j)
            out.at[j] = __float2bfloat16((float(row[i].at[j]) - mean) * scale * float(g.at[j]) + float(b.at[j]));
        reinterpret_cast<P*>(y)[start + place] = out;
    }
}
