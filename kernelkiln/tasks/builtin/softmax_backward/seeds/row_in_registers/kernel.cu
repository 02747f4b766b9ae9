// One block a row. Both rows stay in registers while their dot product is summed, so each is read once.
// Each thread holds ITEMS values of each, a block's width apart.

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

template <int THREADS, int ITEMS>
__global__ void __launch_bounds__(THREADS)
softmax_backward(const float* __restrict__ dy, const float* __restrict__ y, float* __restrict__ dx, int cols) {
    __shared__ float warps[32];
    int64_t start = int64_t(blockIdx.x) * cols;
    float gradients[ITEMS], values[ITEMS], dot = 0.f;
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
        int col = i * THREADS + threadIdx.x;
        gradients[i] = col < cols ? dy[start + col] : 0.f;
        values[i] = col < cols ? y[start + col] : 0.f;
        dot += gradients[i] * values[i];
    }
    dot = block_sum(dot, warps);
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
        int col = i * THREADS + threadIdx.x;
        if (col < cols) dx[start + col] = values[i] * (gradients[i] - dot);
    }
}
