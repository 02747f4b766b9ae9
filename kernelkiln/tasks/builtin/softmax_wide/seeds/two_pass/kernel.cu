// One block a row, which is too long for registers and so is read twice: once for a running maximum
// and sum, and once to write the result.

#include <cuda_bf16.h>

// One load or store. WIDTH is 8 where sizes and addresses allow it, and 1 elsewhere.
template <int WIDTH>
struct alignas(2 * WIDTH) Pack {
    __nv_bfloat16 at[WIDTH];
};

// A maximum, and a sum of exponentials scaled to it.
struct Running {
    // Not -INFINITY: merging two empty pairs would then subtract infinities.
    float top = -FLT_MAX, sum = 0.f;
};

__device__ Running warp_merge(Running own) {
    float top = own.top;
    for (int step = 16; step; step /= 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, step));
    float sum = own.sum * __expf(own.top - top);
    for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
    return {top, sum};
}

// Every thread gets the whole row's.
template <int WIDTH>
__device__ Running scan_row(const Pack<WIDTH>* __restrict__ row, int packs) {
    Running own;
#pragma unroll 4
    for (int i = threadIdx.x; i < packs; i += blockDim.x) {
        Pack<WIDTH> pack = row[i];
        float top = own.top;
        for (int j = 0; j < WIDTH; ++j) top = fmaxf(top, float(pack.at[j]));
        own = {top, own.sum * __expf(own.top - top)};
        for (int j = 0; j < WIDTH; ++j) own.sum += __expf(float(pack.at[j]) - top);
    }
    __shared__ float tops[32], sums[32];
    int lane = threadIdx.x % 32;
    own = warp_merge(own);
    if (lane == 0) tops[threadIdx.x / 32] = own.top, sums[threadIdx.x / 32] = own.sum;
    __syncthreads();
    return warp_merge(lane < blockDim.x / 32 ? Running{tops[lane], sums[lane]} : Running{});
}

template <int WIDTH>
__global__ void softmax(const __nv_bfloat16* __restrict__ x, __nv_bfloat16* __restrict__ y, int packs) {
    auto in = reinterpret_cast<const Pack<WIDTH>*>(x) + int64_t(blockIdx.x) * packs;
    auto out = reinterpret_cast<Pack<WIDTH>*>(y) + int64_t(blockIdx.x) * packs;
    Running row = scan_row(in, packs);
    float scale = 1.f / row.sum;
    // Backwards, since the end of the row is likeliest to be in the cache still.
#pragma unroll 4
    for (int i = packs - 1 - int(threadIdx.x); i >= 0; i -= int(blockDim.x)) {
        Pack<WIDTH> pack = in[i];
        for (int j = 0; j < WIDTH; ++j) pack.at[j] = __float2bfloat16(__expf(float(pack.at[j]) - row.top) * scale);
        out[i] = pack;
    }
}
