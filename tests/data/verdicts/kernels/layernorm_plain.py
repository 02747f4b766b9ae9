import torch.nn as nn
from torch.utils.cpp_extension import load_inline

SOURCE = r"""
#include <c10/cuda/CUDAStream.h>
#define STREAM c10::cuda::getCurrentCUDAStream()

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

__global__ void rows(const float* x, const float* w, const float* b, float* y, long cols) {
    x += blockIdx.x * cols; y += blockIdx.x * cols;
    float mean = 0.f, var = 0.f;
    EACH mean += x[c];
    mean = fold<false>(mean) / cols;
    EACH var += (x[c] - mean) * (x[c] - mean);
    float scale = rsqrtf(fold<false>(var) / cols + 1e-5f);
    EACH { float z = (x[c] - mean) * scale; y[c] = z * w[c] + b[c]; }
}
torch::Tensor run(torch::Tensor x, torch::Tensor w, torch::Tensor b) {
    x = x.contiguous();
    auto y = torch::empty_like(x);
    rows<<<x.size(0), 256, 0, STREAM>>>(x.data_ptr<float>(), w.data_ptr<float>(), b.data_ptr<float>(), y.data_ptr<float>(), x.size(1));
    return y;
}
"""
ext = load_inline(
    "case_53ad5789",
    cpp_sources="torch::Tensor run(torch::Tensor x, torch::Tensor w, torch::Tensor b);",
    cuda_sources=SOURCE,
    functions=["run"],
)


class ModelNew(nn.Module):
    def __init__(self, cols):
        super().__init__()
        self.norm = nn.LayerNorm(cols)

    def forward(self, x):
        return ext.run(x, self.norm.weight, self.norm.bias)
