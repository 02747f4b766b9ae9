import kernelkiln_task
import torch

from kernelkiln.runtime import Kernels

kernels = Kernels("kernel.cu")
TOKENS, WORDS = 2048, 32768


class ModelNew(kernelkiln_task.Model):
    def forward(self, x, targets):
        x, targets, vocabulary = x.contiguous(), targets.contiguous(), len(self.weight)
        counted, block = (targets != -100).sum(), 1024 if vocabulary > 4096 else 64
        losses, statistics = x.new_empty(len(x), dtype=torch.float32), x.new_empty(len(x), 2, dtype=torch.float32)
        grad_x, grad_weight = torch.empty_like(x), torch.empty_like(self.weight)

        def gradient(logits, rows, first):
            tensors = logits, targets[rows], statistics[rows], counted
            kernels.launch("to_gradient", *tensors, first, logits.shape[1], grid=len(logits), block=block)
            return logits

        for rows in (slice(start, start + TOKENS) for start in range(0, len(x), TOKENS)):
            logits = x[rows] @ self.weight.T
            tensors = logits, targets[rows], statistics[rows], losses[rows]
            kernels.launch("row_losses", *tensors, vocabulary, grid=len(logits), block=block)
            torch.mm(gradient(logits, rows, 0), self.weight, out=grad_x[rows])
        for words in (slice(start, start + WORDS) for start in range(0, vocabulary, WORDS)):
            logits = x @ self.weight[words].T
            torch.mm(gradient(logits, slice(None), words.start).T, x, out=grad_weight[words])
        return losses.sum() / counted, grad_x, grad_weight
