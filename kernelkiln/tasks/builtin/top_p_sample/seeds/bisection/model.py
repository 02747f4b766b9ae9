import kernelkiln_task
import torch

from kernelkiln.runtime import Kernels

kernels = Kernels("kernel.cu")


class ModelNew(kernelkiln_task.Model):
    def forward(self, logits, uniforms):
        logits, (rows, count) = logits.contiguous(), logits.shape
        tokens = logits.new_empty(rows, 1, dtype=torch.int64)
        tensors = logits, uniforms.contiguous(), torch.empty_like(logits), tokens
        kernels.launch("top_p_sample", *tensors, count, self.top_p, grid=rows, block=1024 if count > 4096 else 64)
        return tokens
