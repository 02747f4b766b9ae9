// cuBLAS gives the logits of some of the tokens at a time. One block turns each row into its gradient, in place.

#include <cuda_bf16.h>

constexpr int64_t IGNORED = -100;

// Every thread gets the block's maximum, or its sum.
template <bool IS_MAX>
__device__ float block_reduce(float value) {
    __shared__ float parts[32];
    auto combine = [](float a, float b) { return IS_MAX ? fmaxf(a, b) : a + b; };
    for (int step = 16; step; step /= 2) value = combine(value, __shfl_xor_sync(~0u, value, step));
    if (threadIdx.x % 32 == 0) parts[threadIdx.x / 32] = value;
    __syncthreads();
    value = parts[0];
    for (int warp = 1; warp < blockDim.x / 32; ++warp) value = combine(value, parts[warp]);
    return value;
}

__global__ void loss_and_gradient(__nv_bfloat16* logits, const int64_t* __restrict__ targets,
                                  const int64_t* __restrict__ counted, float* __restrict__ losses, int cols) {
    logits += int64_t(blockIdx.x) * cols;
    int64_t target = targets[blockIdx.x];
    float top = -INFINITY, sum = 0.f, share = (target != IGNORED) / float(*counted);
    for (int i = threadIdx.x; i < cols; i += blockDim.x) top = fmaxf(top, float(logits[i]));
    top = block_reduce<true>(top);
    for (int i = threadIdx.x; i < cols; i += blockDim.x) sum += __expf(float(logits[i]) - top);
    float log_sum = logf(block_reduce<false>(sum));
    if (threadIdx.x == 0 && target == IGNORED) losses[blockIdx.x] = 0.f;
    for (int i = threadIdx.x; i < cols; i += blockDim.x) {
        float log_p = float(logits[i]) - top - log_sum;
        if (i == target) losses[blockIdx.x] = -log_p * share;
        logits[i] = __float2bfloat16((__expf(log_p) - (i == target)) * share);
    }
}
