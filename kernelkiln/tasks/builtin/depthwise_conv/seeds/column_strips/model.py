import torch

from kernelkiln.runtime import Kernels, tune

kernels = Kernels("kernel.cu")


class ModelNew(torch.nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv = torch.nn.Conv2d(channels, channels, 3, padding=1, groups=channels, bias=False)

    def forward(self, x):
        x = x.contiguous()
        batch, channels, height, width = x.shape
        rows, threads = tune("rows", 8, 4, 14), tune("threads", 256, 128)
        strips = batch * channels * -(-height // rows) * width
        y = torch.empty_like(x)
        name = f"depthwise_conv<{height}, {width}, {rows}>"
        kernels.launch(name, x, self.conv.weight, y, strips, channels, grid=-(-strips // threads), block=threads)
        return y
