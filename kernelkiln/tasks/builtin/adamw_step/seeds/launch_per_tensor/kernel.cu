// One launch counts the step and works out the factors that all tensors share. Then each tensor has a launch of its own.

__global__ void count_step(float* step, const float* lr, float* factors, double beta1, double beta2, double weight_decay) {
    double count = *step += 1.f;
    factors[0] = 1 - *lr * weight_decay;
    factors[1] = *lr / (1 - pow(beta1, count));
    factors[2] = sqrt(1 - pow(beta2, count));
}

// `rest1` and `rest2` are 1 - beta, which float32 would work out less exactly.
__global__ void adamw(float* __restrict__ param, const float* __restrict__ grad, float* __restrict__ exp_avg,
                      float* __restrict__ exp_avg_sq, const float* __restrict__ factors, int64_t count, float beta1,
                      float rest1, float beta2, float rest2, float eps) {
    int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
    if (i >= count) return;
    float g = grad[i], mean = exp_avg[i] * beta1 + rest1 * g, square = exp_avg_sq[i] * beta2 + rest2 * g * g;
    param[i] = param[i] * factors[0] - factors[1] * mean / (sqrtf(square) / factors[2] + eps);
    exp_avg[i] = mean, exp_avg_sq[i] = square;
}
