// One warp a row, in several passes that meet in L1. A lane takes eight values at a time, which one Philox masks.

#include <cuda_bf16.h>
#include <kernelkiln_dropout.h>

__device__ float warp_sum(float value) {
    for (int step = 16; step; step /= 2) value += __shfl_xor_sync(~0u, value, step);
    return value;
}

// Calls `visit(column, index)` for this lane's values of the block's row.
template <class Visit>
__device__ void for_own_values(int width, Visit visit) {
    for (int first = 8 * threadIdx.x; first < width; first += 8 * 32) {
        for (int column = first; column < first + 8; ++column) visit(column, int64_t(blockIdx.x) * width + column);
    }
}

__global__ void forward(const __nv_bfloat16* __restrict__ x, const float* __restrict__ residual,
                        const float* __restrict__ weight, const float* __restrict__ bias, const int64_t* state,
                        float* __restrict__ y, float* summed, float2* __restrict__ statistics, int width, float p,
                        float eps) {
    kiln::Dropout dropout(state, p);
    unsigned kept = 0;
    float sum = 0.f, squares = 0.f;
    for_own_values(width, [&](int column, int64_t i) {
        if (column % 8 == 0) kept = dropout.keep8(i / 8);
        sum += summed[i] = residual[i] + float(x[i]) * (kept >> column % 8 & 1) / (1.f - p);
    });
    float mean = warp_sum(sum) / width;
    for_own_values(width, [&](int, int64_t i) { squares += (summed[i] - mean) * (summed[i] - mean); });
    float scale = rsqrtf(warp_sum(squares) / width + eps);
    for_own_values(width, [&](int column, int64_t i) { y[i] = (summed[i] - mean) * scale * weight[column] + bias[column]; });
    if (threadIdx.x == 0) statistics[blockIdx.x] = {mean, scale};
}

// `products` gets each value's share of the weight's gradient, for torch to add up.
__global__ void backward(const float* __restrict__ grad_y, const float* __restrict__ grad_summed,
                         const float* __restrict__ summed, const float2* __restrict__ statistics,
                         const float* __restrict__ weight, const int64_t* state, __nv_bfloat16* __restrict__ grad_x,
                         float* __restrict__ grad_residual, float* __restrict__ products, int width, float p) {
    float mean = statistics[blockIdx.x].x, scale = statistics[blockIdx.x].y, plain = 0.f, along = 0.f;
    for_own_values(width, [&](int column, int64_t i) {
        float product = products[i] = grad_y[i] * (summed[i] - mean) * scale;
        plain += grad_y[i] * weight[column], along += product * weight[column];
    });
    plain = warp_sum(plain) / width, along = warp_sum(along) / width;
    kiln::Dropout dropout(state, p);
    unsigned kept = 0;
    for_own_values(width, [&](int column, int64_t i) {
        if (column % 8 == 0) kept = dropout.keep8(i / 8);
        float grad = grad_summed[i] + scale * (grad_y[i] * weight[column] - plain - (summed[i] - mean) * scale * along);
        grad_residual[i] = grad, grad_x[i] = __float2bfloat16(grad * (kept >> column % 8 & 1) / (1.f - p));
    });
}
