import torch

from kernelkiln.runtime import Kernels, tune

kernels = Kernels("kernel.cu")


class ModelNew(torch.nn.Module):
    def __init__(self, channels, eps=1e-5):
        super().__init__()
        self.norm = torch.nn.GroupNorm(32, channels, eps)

    def forward(self, x):
        x, norm = x.contiguous(), self.norm
        batch, channels, rows, cols = x.shape
        width = 8 if rows * cols % 8 == 0 and x.data_ptr() % 16 == 0 else 1
        packs = channels // norm.num_groups * rows * cols // width
        threads = min(tune("threads", 1024, 512, 256), 32 * -(-packs // 32))
        y = torch.empty_like(x)
        name = f"groupnorm_silu<{width}, {rows * cols // width}>"
        arguments = x, norm.weight, norm.bias, y, norm.num_groups, channels // norm.num_groups, norm.eps
        kernels.launch(name, *arguments, grid=batch * norm.num_groups, block=threads)
        return y
