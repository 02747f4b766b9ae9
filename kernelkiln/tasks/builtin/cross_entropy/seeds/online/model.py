import torch

from kernelkiln.runtime import Kernels, tune

kernels = Kernels("kernel.cu")


class ModelNew(torch.nn.Module):
    def forward(self, logits, targets):
        logits, targets = logits.contiguous(), targets.contiguous()
        rows, cols = logits.shape
        width = 8 if cols % 8 == 0 and logits.data_ptr() % 16 == 0 else 1
        losses = logits.new_empty(rows, dtype=torch.float32)
        threads = tune("threads", 512, 256, 1024)
        kernels.launch(f"cross_entropy<{width}>", logits, targets, losses, cols, grid=rows, block=threads)
        return losses
