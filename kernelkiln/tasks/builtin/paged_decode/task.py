import torch

batch = 64
max_pages = 256
page_size = 16
query_heads = 32
kv_heads = 8
head_size = 128


class Model(torch.nn.Module):
    def forward(self, q, key_cache, value_cache, page_table, lengths):
        size = key_cache.shape[1]
        places = torch.arange(page_table.shape[1] * size, device=q.device)
        is_token = places < lengths[:, None]
        # A slot past the length may hold anything, NaN too, so the last token is read in its place.
        places = torch.minimum(places, lengths[:, None] - 1)
        slots = page_table.gather(1, places // size) * size + places % size
        keys, values = (cache.flatten(0, 1)[slots].transpose(1, 2) for cache in (key_cache, value_cache))
        # The query heads that share a KV head take the place of a sequence of queries.
        groups = q.unflatten(1, (keys.shape[1], -1))
        out = torch.nn.functional.scaled_dot_product_attention(groups, keys, values, is_token[:, None, None])
        return out.flatten(1, 2).contiguous()


def get_inputs():
    pages = batch * max_pages
    return [
        torch.randn(batch, query_heads, head_size),
        torch.randn(pages, page_size, kv_heads, head_size),
        torch.randn(pages, page_size, kv_heads, head_size),
        torch.randperm(pages, dtype=torch.int32).view(batch, max_pages),
        torch.randint(1, max_pages * page_size + 1, (batch,), dtype=torch.int32),
    ]


def get_init_inputs():
    return []
