import torch

from kernelkiln.runtime import Kernels, tune

kernels = Kernels("kernel.cu")

# Past this many values a thread, the row no longer fits in registers.
MAX_ITEMS = 128


def items_a_thread(cols, threads):
    items = -(-cols // threads)
    if not 1 <= items <= MAX_ITEMS:
        raise ValueError(f"this kernel takes rows of 1 to {MAX_ITEMS * threads} values, not {cols}")
    return items


class ModelNew(torch.nn.Module):
    def forward(self, x):
        x = x.contiguous()
        rows, cols = x.shape
        threads = tune("threads", 256, 128, 512)
        items = items_a_thread(cols, threads)
        y = torch.empty_like(x)
        kernels.launch(f"softmax<{threads}, {items}>", x, y, cols, grid=rows, block=threads)
        return y

    def backward(self, grad_output, output):
        dy, y = grad_output.contiguous(), output.contiguous()
        rows, cols = y.shape
        threads = tune("backward_threads", 512, 256, 128)
        items = items_a_thread(cols, threads)
        dx = torch.empty_like(y)
        kernels.launch(f"softmax_backward<{threads}, {items}>", dy, y, dx, cols, grid=rows, block=threads)
        return dx
