import torch
from torch.utils.cpp_extension import load_inline

source = r"""
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>

__global__ void scale_kernel(const float* __restrict__ x, float* __restrict__ y, float factor, int64_t count) {
    int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
    if (i < count) y[i] = factor * x[i];
}

torch::Tensor scale(torch::Tensor x, double factor) {
    x = x.contiguous();
    auto y = torch::empty_like(x);
    int64_t count = x.numel();
    if (count == 0) return y;
    scale_kernel<<<(count + 255) / 256, 256, 0, c10::cuda::getCurrentCUDAStream()>>>(
        x.data_ptr<float>(), y.data_ptr<float>(), factor, count);
    C10_CUDA_KERNEL_LAUNCH_CHECK();
    return y;
}
"""
extension = load_inline(
    name="scale",
    cpp_sources="torch::Tensor scale(torch::Tensor x, double factor);",
    cuda_sources=source,
    functions=["scale"],
    extra_cuda_cflags=["-O3"],
)


class ModelNew(torch.nn.Module):
    def forward(self, x):
        return extension.scale(x, 2.0)
