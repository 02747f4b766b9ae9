import torch

from kernelkiln.runtime import Kernels, tune

kernels = Kernels("kernel.cu")

# Past this many values a thread, the row no longer fits in registers.
MAX_VALUES = 64


class ModelNew(torch.nn.Module):
    def forward(self, dy, y):
        dy, y = dy.contiguous(), y.contiguous()
        rows, cols = y.shape
        threads = tune("threads", 512, 256, 128)
        if not 1 <= cols <= MAX_VALUES * threads:
            raise ValueError(f"this kernel takes rows of 1 to {MAX_VALUES * threads} values, not {cols}")
        dx = torch.empty_like(y)
        name = f"softmax_backward<{threads}, {-(-cols // threads)}>"
        kernels.launch(name, dy, y, dx, cols, grid=rows, block=threads)
        return dx
