// A softmax of each row times a gain, a block a row. Tests break it in one place at a time.
#include <cuda_fp16.h>
#include <cassert>

__device__ float warp_sum(float value) {
    for (int step = 16; step; step /= 2) value += __shfl_xor_sync(~0u, value, step);
    return value;
}

__global__ void rows(const float* x, const float* gain, float* y, int cols) {
    __shared__ float tops[128];
    extern __shared__ float row[];
    int own = threadIdx.x;
    x += blockIdx.x * cols;
    y += blockIdx.x * cols;

    float top = -INFINITY;
    for (int i = own; i < cols; i += 128) top = fmaxf(top, row[i] = x[i]);
    tops[own] = top;
    __syncthreads();  // filled
    for (int half = 64; half; half /= 2) {
        if (own < half) tops[own] = fmaxf(tops[own], tops[own + half]);
        __syncthreads();  // halved
    }
    top = tops[0];

    float sum = 0.f;
    for (int i = own; i < cols; i += 128) sum += __expf(row[i] - top);
    sum = warp_sum(sum);
    __syncthreads();  // read
    if (own % 32 == 0) tops[own / 32] = sum;
    __syncthreads();  // summed
    sum = tops[0] + tops[1] + tops[2] + tops[3];
    for (int col = own; col < cols; col += 128) y[col] = __expf(row[col] - top) / sum * gain[col];
}
