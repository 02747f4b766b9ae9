import torch

batch = 4
tokens = 4096
query_heads = 32
kv_heads = 8
head_size = 128


class Model(torch.nn.Module):
    def forward(self, q, k, v):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def get_inputs():
    return [torch.randn(batch, heads, tokens, head_size) for heads in (query_heads, kv_heads, kv_heads)]


def get_init_inputs():
    return []
