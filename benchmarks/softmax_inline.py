"""A softmax in the load_inline form, for verdict_time.py: one warp a row."""

import torch
from torch.utils.cpp_extension import load_inline

CUDA = r"""
#include <torch/extension.h>

__global__ void softmax(const float* x, float* y, int64_t cols) {
    x += blockIdx.x * cols;
    y += blockIdx.x * cols;
    float top = -INFINITY, total = 0;
    for (int64_t c = threadIdx.x; c < cols; c += 32) top = fmaxf(top, x[c]);
    for (int lane = 16; lane; lane /= 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, lane));
    for (int64_t c = threadIdx.x; c < cols; c += 32) total += expf(x[c] - top);
    for (int lane = 16; lane; lane /= 2) total += __shfl_xor_sync(~0u, total, lane);
    for (int64_t c = threadIdx.x; c < cols; c += 32) y[c] = expf(x[c] - top) / total;
}

torch::Tensor run(torch::Tensor x) {
    x = x.contiguous();
    auto y = torch::empty_like(x);
    softmax<<<x.size(0), 32>>>(x.data_ptr<float>(), y.data_ptr<float>(), x.size(1));
    return y;
}
"""
built = load_inline("inline_softmax", "torch::Tensor run(torch::Tensor x);", CUDA, functions=["run"])


class ModelNew(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return built.run(x)
