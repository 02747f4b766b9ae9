// One warp a row, which stays in registers. Softmax keeps the order, so the largest logits are picked, in
// K rounds of a maximum over the warp, and only those are divided by the sum.

// Integers in the logits' order, with NaN highest as in PyTorch. None is 0, which marks a place that is taken or past
// the end, so a row of NaN or of -INFINITY still gives K different experts.
__device__ unsigned key_of(float logit) {
    unsigned bits = __float_as_uint(logit);
    return logit != logit ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
}

__device__ float logit_of(unsigned key) { return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key); }

__device__ unsigned warp_max(unsigned value) {
#if __CUDA_ARCH__ >= 800
    return __reduce_max_sync(~0u, value);
#else
    for (int step = 16; step; step /= 2) value = max(value, __shfl_xor_sync(~0u, value, step));
    return value;
#endif
}

template <int ITEMS, int K>
__global__ void softmax_topk(const float* __restrict__ logits, float* __restrict__ weights,
                             int64_t* __restrict__ experts, int rows, int cols) {
    int64_t row = int64_t(blockIdx.x) * (blockDim.x / 32) + threadIdx.x / 32;
    if (row >= rows) return;
    int lane = threadIdx.x % 32;
    unsigned keys[ITEMS];
    float values[ITEMS], top = -INFINITY, sum = 0.f;
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
        values[i] = i * 32 + lane < cols ? logits[row * cols + i * 32 + lane] : -INFINITY;
        keys[i] = i * 32 + lane < cols ? key_of(values[i]) : 0;
        top = fmaxf(top, values[i]);
    }
    for (int step = 16; step; step /= 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, step));
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) sum += __expf(values[i] - top);
    for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);

    float own_logit = 0.f;
    int own_col = 0;
    for (int round = 0; round < K; ++round) {
        unsigned best = 0;
#pragma unroll
        for (int i = 0; i < ITEMS; ++i) best = max(best, keys[i]);
        best = warp_max(best);
        int col = cols - 1;
#pragma unroll
        for (int i = ITEMS - 1; i >= 0; --i) col = keys[i] == best ? i * 32 + lane : col;
        col = ~warp_max(~col);
#pragma unroll
        for (int i = 0; i < ITEMS; ++i) keys[i] = i * 32 + lane == col ? 0 : keys[i];
        if (lane == round) own_logit = logit_of(best), own_col = col;
    }
    if (lane >= K) return;
    weights[row * K + lane] = __expf(own_logit - top) / sum;
    experts[row * K + lane] = own_col;
}
