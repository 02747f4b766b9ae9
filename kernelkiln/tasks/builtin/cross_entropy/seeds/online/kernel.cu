// One block a row, in one pass: the loss is the row's log-sum-exp less the target's logit.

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

constexpr int64_t IGNORED = -100;

template <int WIDTH>
__global__ void cross_entropy(const __nv_bfloat16* __restrict__ logits, const int64_t* __restrict__ targets,
                              float* __restrict__ losses, int cols) {
    logits += int64_t(blockIdx.x) * cols;
    int64_t target = targets[blockIdx.x];
    Running row = scan_row(reinterpret_cast<const Pack<WIDTH>*>(logits), cols / WIDTH);
    if (threadIdx.x) return;
    if (target >= 0 && target < cols) losses[blockIdx.x] = logf(row.sum) + (row.top - float(logits[target]));
    else losses[blockIdx.x] = target == IGNORED ? 0.f : NAN;
}
