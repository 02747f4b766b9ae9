import torch

from kernelkiln.runtime import Kernels, tune

kernels = Kernels("kernel.cu")


class ModelNew(torch.nn.Module):
    def forward(self, x, cos, sin):
        positions, dim = x.shape[-2:]
        if dim % 2 or x.numel() >= 2**31:
            raise ValueError(f"this kernel takes even heads and under 2**31 values, not {tuple(x.shape)}")
        inputs = x.contiguous(), cos.contiguous(), sin.contiguous()
        width = 8 if dim % 16 == 0 and all(tensor.data_ptr() % 16 == 0 for tensor in inputs) else 1
        pairs = x.numel() // (2 * width)
        threads = tune("threads", 256, 128, 512)
        y = x.new_empty(x.shape)
        name = f"rope<{width}, {dim // (2 * width)}>"
        kernels.launch(name, *inputs, y, pairs, positions, grid=-(-pairs // threads), block=threads)
        return y
