import torch.nn as nn
from torch.utils.cpp_extension import load_inline

SOURCE = r"""
#include <c10/cuda/CUDAStream.h>
#define STREAM c10::cuda::getCurrentCUDAStream()

__global__ void conv(const float* x, const float* w, float* y, long n, int C, int H, int W) {
    long i = blockIdx.x * 256L + threadIdx.x;
    if (i >= n) return;
    int col = i % W, row = i / W % H, out = i / W / H % C;
    long image = i / W / H / C;
    double total = 0;
    for (int c = 0; c < C; ++c)
        for (int r = max(row - 1, 0); r <= min(row + 1, H - 1); ++r)
            for (int s = max(col - 1, 0); s <= min(col + 1, W - 1); ++s)
                total += (double)x[((image * C + c) * H + r) * W + s] * w[((out * C + c) * 3 + r - row + 1) * 3 + s - col + 1];
    y[i] = total;
}
torch::Tensor run(torch::Tensor x, torch::Tensor w) {
    x = x.contiguous(); w = w.contiguous();
    auto y = torch::empty_like(x);
    conv<<<(x.numel() + 255) / 256, 256, 0, STREAM>>>(x.data_ptr<float>(), w.data_ptr<float>(), y.data_ptr<float>(), x.numel(), x.size(1), x.size(2), x.size(3));
    return y;
}
"""
ext = load_inline(
    "case_0138dfed",
    cpp_sources="torch::Tensor run(torch::Tensor x, torch::Tensor w);",
    cuda_sources=SOURCE,
    functions=["run"],
)


class ModelNew(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 3, padding=1, bias=False)

    def forward(self, x):
        return ext.run(x, self.conv.weight)
