import torch

from kernelkiln.runtime import Kernels, tune

kernels = Kernels("kernel.cu")

K = 8
# Past this, the row no longer fits in a warp's registers.
MAX_COLS = 2048


class ModelNew(torch.nn.Module):
    def forward(self, logits):
        logits = logits.contiguous()
        rows, cols = logits.shape
        if not K <= cols <= MAX_COLS:
            raise ValueError(f"this kernel takes rows of {K} to {MAX_COLS} values, not {cols}")
        weights, experts = logits.new_empty(rows, K), logits.new_empty(rows, K, dtype=torch.int64)
        warps = tune("warps", 4, 8, 2)
        name = f"softmax_topk<{-(-cols // 32)}, {K}>"
        kernels.launch(name, logits, weights, experts, rows, cols, grid=-(-rows // warps), block=32 * warps)
        return weights, experts
