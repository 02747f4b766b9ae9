from dataclasses import dataclass

import torch

tokens = 4096
pages = 1024
page_size = 16
query_heads = 32
kv_heads = 8
head_size = 128


@dataclass
class PagedCache:
    keys: torch.Tensor
    values: torch.Tensor


class Model(torch.nn.Module):
    def forward(self, k, v, *, cache, slots):
        page, row = slots // cache.keys.shape[1], slots % cache.keys.shape[1]
        cache.keys[page, row] = k
        cache.values[page, row] = v


def get_inputs():
    # The keys and values are slices of one projection's output.
    qkv = torch.randn(tokens, query_heads + 2 * kv_heads, head_size, dtype=torch.bfloat16)
    _, k, v = qkv.split([query_heads, kv_heads, kv_heads], dim=1)
    keys, values = (torch.randn(pages, page_size, kv_heads, head_size, dtype=torch.bfloat16) for _ in range(2))
    return {"k": k, "v": v, "cache": PagedCache(keys, values), "slots": torch.randperm(pages * page_size)[:tokens]}


def get_init_inputs():
    return []
