import torch.nn as nn
from torch.utils.cpp_extension import load_inline

SOURCE = r"""
#include <c10/cuda/CUDAStream.h>
#define STREAM c10::cuda::getCurrentCUDAStream()
#include <cuda_fp16.h>

template <bool MAX> __device__ float fold(float v) {
    __shared__ float part[256];
    __syncthreads();
    part[threadIdx.x] = v;
    __syncthreads();
    for (int step = 128; step; step /= 2) {
        if (threadIdx.x < step) {
            float a = part[threadIdx.x], b = part[threadIdx.x + step];
            part[threadIdx.x] = MAX ? fmaxf(a, b) : a + b;
        }
        __syncthreads();
    }
    return part[0];
}
#define EACH for (long c = threadIdx.x; c < cols; c += 256)

__global__ void rows(const float* x, float* y, long cols) {
    x += blockIdx.x * cols; y += blockIdx.x * cols;
    float top = -INFINITY, total = 0.f;
    EACH top = fmaxf(top, x[c]);
    top = fold<true>(top);
    EACH total += expf(x[c] - top);
    total = fold<false>(total);
    EACH { float e = expf(x[c] - top) / total; y[c] = e; }
}
torch::Tensor run(torch::Tensor x) {
    x = x.contiguous();
    auto y = torch::empty_like(x);
    rows<<<x.size(0), 256, 0, STREAM>>>(x.data_ptr<float>(), y.data_ptr<float>(), x.size(1));
    return y;
}
"""
ext = load_inline(
    "case_b16d98d5", cpp_sources="torch::Tensor run(torch::Tensor x);", cuda_sources=SOURCE, functions=["run"]
)


class ModelNew(nn.Module):
    def forward(self, x):
        return ext.run(x)
