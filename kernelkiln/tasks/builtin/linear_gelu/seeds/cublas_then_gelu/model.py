import torch

from kernelkiln.runtime import Kernels, tune

kernels = Kernels("kernel.cu")


class ModelNew(torch.nn.Module):
    def __init__(self, features_in, features_out):
        super().__init__()
        self.linear = torch.nn.Linear(features_in, features_out)

    def forward(self, x):
        y = self.linear(x)
        threads = tune("threads", 256, 128, 512)
        kernels.launch("gelu_in_place", y, y.numel(), grid=-(-y.numel() // (8 * threads)), block=threads)
        return y
