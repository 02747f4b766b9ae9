import torch

from kernelkiln.runtime import Kernels, tune

kernels = Kernels("kernel.cu")


class ModelNew(torch.nn.Module):
    def forward(self, x):
        x = x.contiguous()
        y = torch.empty_like(x)
        width = tune("width", 1024, 512, 2048)
        blocks = (x.numel() + width - 1) // width
        kernels.launch(f"scale<{width}>", x, y, 2.0, x.numel(), grid=blocks)
        return y
