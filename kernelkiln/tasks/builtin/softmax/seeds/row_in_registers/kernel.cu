// One block a row. The row stays in registers between the maximum, the sum and the division, so it is
// read once and written once. Each thread holds ITEMS values, a block's width apart.

template <bool MAXIMUM>
__device__ float warp_reduce(float value) {
    for (int step = 16; step; step /= 2) {
        float other = __shfl_xor_sync(~0u, value, step);
        value = MAXIMUM ? fmaxf(value, other) : value + other;
    }
    return value;
}

// Every thread gets the result. Each instantiation has its own shared array, and is called once.
template <bool MAXIMUM>
__device__ float block_reduce(float value) {
    __shared__ float warps[32];
    int lane = threadIdx.x % 32;
    value = warp_reduce<MAXIMUM>(value);
    if (lane == 0) warps[threadIdx.x / 32] = value;
    __syncthreads();
    return warp_reduce<MAXIMUM>(lane < blockDim.x / 32 ? warps[lane] : MAXIMUM ? -INFINITY : 0.f);
}

template <int THREADS, int ITEMS>
__global__ void __launch_bounds__(THREADS) softmax(const float* __restrict__ x, float* __restrict__ y, int cols) {
    x += int64_t(blockIdx.x) * cols;
    y += int64_t(blockIdx.x) * cols;
    float values[ITEMS], top = -INFINITY, sum = 0.f;
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
        int col = i * THREADS + threadIdx.x;
        values[i] = col < cols ? x[col] : -INFINITY;
        top = fmaxf(top, values[i]);
    }
    top = block_reduce<true>(top);
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) sum += values[i] = __expf(values[i] - top);
    float scale = 1.f / block_reduce<false>(sum);
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
        int col = i * THREADS + threadIdx.x;
        if (col < cols) y[col] = values[i] * scale;
    }
}

// dx = y (dy - sum(y dy)), with both rows in registers in the same way.
template <int THREADS, int ITEMS>
__global__ void __launch_bounds__(THREADS)
softmax_backward(const float* __restrict__ dy, const float* __restrict__ y, float* __restrict__ dx, int cols) {
    int64_t start = int64_t(blockIdx.x) * cols;
    float gradients[ITEMS], values[ITEMS], dot = 0.f;
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
        int col = i * THREADS + threadIdx.x;
        gradients[i] = col < cols ? dy[start + col] : 0.f;
        values[i] = col < cols ? y[start + col] : 0.f;
        dot += gradients[i] * values[i];
    }
    dot = block_reduce<false>(dot);
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
        int col = i * THREADS + threadIdx.x;
        if (col < cols) dx[start + col] = values[i] * (gradients[i] - dot);
    }
}
