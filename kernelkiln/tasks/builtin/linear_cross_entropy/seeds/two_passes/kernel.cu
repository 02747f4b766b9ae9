// cuBLAS gives the logits a part at a time, and these kernels turn each part into its gradient in place, a block a row.
// The parts are first some of the tokens, for x's gradient, and then some of the vocabulary, for the weight's. So the
// logits are computed twice, but no gradient is added up over parts, which in bfloat16 would not be exact enough.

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

// `statistics` gets each row's maximum, and the logarithm of its sum of exponentials about that.
__global__ void row_losses(const __nv_bfloat16* __restrict__ logits, const int64_t* __restrict__ targets,
                           float2* __restrict__ statistics, float* __restrict__ losses, int cols) {
    logits += int64_t(blockIdx.x) * cols;
    float top = -INFINITY, sum = 0.f;
    for (int i = threadIdx.x; i < cols; i += blockDim.x) top = fmaxf(top, float(logits[i]));
    top = block_reduce<true>(top);
    for (int i = threadIdx.x; i < cols; i += blockDim.x) sum += __expf(float(logits[i]) - top);
    float log_sum = logf(block_reduce<false>(sum));
    if (threadIdx.x) return;
    int64_t target = targets[blockIdx.x];
    statistics[blockIdx.x] = {top, log_sum};
    losses[blockIdx.x] = target == IGNORED ? 0.f : log_sum - (float(logits[target]) - top);
}

// The rows hold `cols` of the vocabulary, from `first`.
__global__ void to_gradient(__nv_bfloat16* logits, const int64_t* __restrict__ targets,
                            const float2* __restrict__ statistics, const int64_t* __restrict__ counted, int first,
                            int cols) {
    logits += int64_t(blockIdx.x) * cols;
    int64_t target = targets[blockIdx.x];
    float2 row = statistics[blockIdx.x];
    float share = (target != IGNORED) / float(*counted);
    for (int i = threadIdx.x; i < cols; i += blockDim.x) {
        logits[i] = __float2bfloat16((__expf(float(logits[i]) - row.x - row.y) - (first + i == target)) * share);
    }
}
