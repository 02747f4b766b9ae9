// One warp a row, which stays in registers. Softmax keeps the order, so the largest logits are picked, in
// K rounds of a maximum over the warp, and only those are divided by the sum.

template <int ITEMS, int K>
__global__ void softmax_topk(const float* __restrict__ logits, float* __restrict__ weights,
                             int64_t* __restrict__ experts, int rows, int cols) {
    int64_t row = int64_t(blockIdx.x) * (blockDim.x / 32) + threadIdx.x / 32;
    if (row >= rows) return;
    int lane = threadIdx.x % 32;
    // NaN marks a place that is taken or past the end: it loses every comparison, even with -INFINITY.
    float values[ITEMS], top = -INFINITY, sum = 0.f;
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
        values[i] = i * 32 + lane < cols ? logits[row * cols + i * 32 + lane] : NAN;
        top = fmaxf(top, values[i]);
    }
    for (int step = 16; step; step /= 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, step));
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) sum += i * 32 + lane < cols ? __expf(values[i] - top) : 0.f;
    for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);

    float own_logit = 0.f;
    int own_col = 0;
    for (int round = 0; round < K; ++round) {
        float best = -INFINITY;
#pragma unroll
        for (int i = 0; i < ITEMS; ++i) best = fmaxf(best, values[i]);
        for (int step = 16; step; step /= 2) best = fmaxf(best, __shfl_xor_sync(~0u, best, step));
        int col = cols - 1;
#pragma unroll
        for (int i = ITEMS - 1; i >= 0; --i) col = values[i] == best ? i * 32 + lane : col;
        col = __reduce_min_sync(~0u, col);
#pragma unroll
        for (int i = 0; i < ITEMS; ++i) values[i] = i * 32 + lane == col ? NAN : values[i];
        if (lane == round) own_logit = best, own_col = col;
    }
    if (lane >= K) return;
    weights[row * K + lane] = __expf(own_logit - top) / sum;
    experts[row * K + lane] = own_col;
}
