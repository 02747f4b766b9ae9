// One block a row. The sum is written as it is made, and stays in registers until its mean square is
// known. Each thread holds ITEMS packs, a block's width apart.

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
add_rmsnorm(const __nv_bfloat16* __restrict__ x, const __nv_bfloat16* __restrict__ residual,
            const __nv_bfloat16* __restrict__ gain, __nv_bfloat16* __restrict__ y, __nv_bfloat16* __restrict__ total,
            int packs, float epsilon) {
    using P = Pack<WIDTH>;
    __shared__ float warps[32];
    int64_t start = int64_t(blockIdx.x) * packs;
    P row[ITEMS] = {}, added[ITEMS] = {};
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
        int place = i * THREADS + threadIdx.x;
        if (place < packs) row[i] = reinterpret_cast<const P*>(x)[start + place];
        if (place < packs) added[i] = reinterpret_cast<const P*>(residual)[start + place];
    }
    float squares = 0.f;
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
        int place = i * THREADS + threadIdx.x;
        for (int j = 0; j < WIDTH; ++j) {
            row[i].at[j] = __float2bfloat16(float(row[i].at[j]) + float(added[i].at[j]));
            squares += float(row[i].at[j]) * float(row[i].at[j]);
        }
        if (place < packs) reinterpret_cast<P*>(total)[start + place] = row[i];
    }
    float scale = rsqrtf(block_sum(squares, warps) / (packs * WIDTH) + epsilon);
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
        int place = i * THREADS + threadIdx.x;
        if (place >= packs) break;
        P pack = reinterpret_cast<const P*>(gain)[place];
        for (int j = 0; j < WIDTH; ++j) pack.at[j] = __float2bfloat16(float(row[i].at[j]) * scale * float(pack.at[j]));
        reinterpret_cast<P*>(y)[start + place] = pack;
    }
}
