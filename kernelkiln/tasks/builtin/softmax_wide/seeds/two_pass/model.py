import torch

from kernelkiln.runtime import Kernels, tune

kernels = Kernels("kernel.cu")


class ModelNew(torch.nn.Module):
    def forward(self, x):
        x = x.contiguous()
        rows, cols = x.shape
        width = 8 if cols % 8 == 0 and x.data_ptr() % 16 == 0 else 1
        y = torch.empty_like(x)
        kernels.launch(f"softmax<{width}>", x, y, cols // width, grid=rows, block=tune("threads", 1024, 512, 256))
        return y
