import torch

from kernelkiln.runtime import Kernels

kernels = Kernels("kernel.cu")


class ModelNew(torch.nn.Module):
    def forward(self, q, k, v):
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        batch, heads, tokens, head_size = q.shape
        if head_size != 128 or any(x.data_ptr() % 16 for x in (q, k, v)):
            raise ValueError("The head size must be 128, and the inputs aligned to 16 bytes.")
        out, grid = torch.empty_like(q), (batch * heads, -(-tokens // 64))
        kernels.launch("causal_attention", q, k, v, out, tokens, heads // k.shape[1], grid=grid, block=128)
        return out
