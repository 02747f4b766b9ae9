import torch.nn as nn
from torch.utils.cpp_extension import load_inline

SOURCE = r"""
#include <c10/cuda/CUDAStream.h>
#define STREAM c10::cuda::getCurrentCUDAStream()

__global__ void pick(const float* x, const int64_t* labels, float* y, long rows, long cols) {
    long r = blockIdx.x * 256L + threadIdx.x;
    if (r < rows) y[r] = x[r * cols + labels[r]];
}
torch::Tensor run(torch::Tensor x, torch::Tensor labels) {
    x = x.contiguous(); labels = labels.contiguous();
    auto y = torch::empty({x.size(0)}, x.options());
    pick<<<(x.size(0) + 255) / 256, 256, 0, STREAM>>>(x.data_ptr<float>(), labels.data_ptr<int64_t>(), y.data_ptr<float>(), x.size(0), x.size(1));
    return y;
}
"""
ext = load_inline(
    "case_c4e00428",
    cpp_sources="torch::Tensor run(torch::Tensor x, torch::Tensor labels);",
    cuda_sources=SOURCE,
    functions=["run"],
)


class ModelNew(nn.Module):
    def forward(self, x, labels):
        return ext.run(x, labels)
