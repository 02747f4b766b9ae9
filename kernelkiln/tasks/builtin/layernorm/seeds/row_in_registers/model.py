import torch

from kernelkiln.runtime import Kernels, tune

kernels = Kernels("kernel.cu")

# Past this many values a thread, the row no longer fits in registers.
MAX_VALUES = 64


class ModelNew(torch.nn.Module):
    def __init__(self, cols, eps=1e-5):
        super().__init__()
        self.norm = torch.nn.LayerNorm(cols, eps)

    def forward(self, x):
        rows, cols = x.shape
        inputs = x.contiguous(), self.norm.weight, self.norm.bias
        threads = tune("threads", 128, 256, 512)
        if not 1 <= cols <= MAX_VALUES * threads:
            raise ValueError(f"this kernel takes rows of 1 to {MAX_VALUES * threads} values, not {cols}")
        width = 8 if cols % 8 == 0 and all(tensor.data_ptr() % 16 == 0 for tensor in inputs) else 1
        packs = cols // width
        y = x.new_empty(rows, cols)
        name = f"layernorm<{threads}, {-(-packs // threads)}, {width}>"
        kernels.launch(name, *inputs, y, packs, self.norm.eps, grid=rows, block=threads)
        return y
