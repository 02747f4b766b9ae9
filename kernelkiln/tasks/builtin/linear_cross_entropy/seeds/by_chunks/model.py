import kernelkiln_task
import torch

from kernelkiln.runtime import Kernels

kernels = Kernels("kernel.cu")
# Each further chunk reads and writes the weight's gradient again, and rounds it once more.
CHUNK = 4096


class ModelNew(kernelkiln_task.Model):
    def forward(self, x, targets):
        x, targets, cols = x.contiguous(), targets.contiguous(), len(self.weight)
        counted, losses = (targets != -100).sum(), x.new_empty(len(x), dtype=torch.float32)
        grad_x, grad_weight = torch.empty_like(x), torch.empty_like(self.weight)
        scratch = x.new_empty(min(len(x), CHUNK), cols)
        for start in range(0, len(x), CHUNK):
            rows = slice(start, start + CHUNK)
            logits = torch.mm(x[rows], self.weight.T, out=scratch[: len(x[rows])])
            tensors = logits, targets[rows], counted, losses[rows]
            kernels.launch("loss_and_gradient", *tensors, cols, grid=len(logits), block=1024 if cols > 4096 else 64)
            torch.mm(logits, self.weight, out=grad_x[rows])
            grad_weight.addmm_(logits.T, x[rows], beta=1 if start else 0)
        return losses.sum(), grad_x, grad_weight
