import torch

from kernelkiln.runtime import Kernels, tune

kernels = Kernels("kernel.cu")


class ModelNew(torch.nn.Module):
    def forward(self, x):
        x = x.contiguous()
        rows, cols = x.shape
        width = 4 if cols % 4 == 0 and x.data_ptr() % 16 == 0 else 1
        threads = tune("threads", 256, 512, 1024, 128)
        y = torch.empty_like(x)
        kernels.launch(f"cumsum<{threads}, {width}>", x, y, cols // width, grid=rows, block=threads)
        return y
