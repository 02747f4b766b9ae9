import torch

from kernelkiln.runtime import Kernels, tune

kernels = Kernels("kernel.cu")


class ModelNew(torch.nn.Module):
    def forward(self, x):
        x = x.contiguous()
        batch, channels, height, width = x.shape
        y = x.new_empty(batch, channels, (height + 1) // 2, (width + 1) // 2)
        rows, threads = tune("rows", 4, 2, 8), tune("threads", 256, 128)
        strips = batch * channels * -(-y.shape[2] // rows) * y.shape[3]
        kernels.launch(f"maxpool<{height}, {width}, {rows}>", x, y, strips, grid=-(-strips // threads), block=threads)
        return y
