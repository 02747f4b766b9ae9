import torch

from kernelkiln.runtime import Kernels

kernels = Kernels("kernel.cu")
WARPS = 8


class ModelNew(torch.nn.Module):
    def forward(self, q, key_cache, value_cache, page_table, lengths):
        tensors = [x.contiguous() for x in (q, key_cache, value_cache, page_table, lengths)]
        (batch, heads, head_size), (_, page_size, kv_heads, _) = q.shape, key_cache.shape
        if head_size != 128:
            raise ValueError("The head size must be 128.")
        out, sizes = q.new_empty(q.shape), (page_table.shape[1], page_size, kv_heads)
        kernels.launch(f"paged_decode<{WARPS}>", *tensors, out, *sizes, grid=(heads, batch), block=32 * WARPS)
        return out
