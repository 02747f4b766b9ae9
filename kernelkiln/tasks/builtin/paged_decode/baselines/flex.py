"""flex_attention, with the page table as its block mask, so that it reads the cache in place."""

import torch
from torch.nn.attention.flex_attention import BlockMask, flex_attention

# flex_attention's decoding kernel takes all of a group's queries in one block, if the mask's blocks are as tall.
QUERY_BLOCK = 128


@torch.compile(dynamic=False, mode="max-autotune-no-cudagraphs")
def attend(q, key_cache, value_cache, page_table, lengths):
    page_size, table = key_cache.shape[1], page_table[:, None, None]
    keys, values = (cache.flatten(0, 1).transpose(0, 1)[None] for cache in (key_cache, value_cache))
    whole_pages, rest = (lengths // page_size)[:, None, None], lengths % page_size
    last_page = table.gather(-1, whole_pages[..., None].clamp(max=table.shape[-1] - 1).long())
    mask = BlockMask.from_kv_blocks(
        (rest > 0).int()[:, None, None],
        last_page.expand_as(table).contiguous(),
        whole_pages,
        table,
        BLOCK_SIZE=(QUERY_BLOCK, page_size),
        mask_mod=lambda sequence, head, query, slot: slot % page_size < rest[sequence],
        seq_lengths=(1, keys.shape[2]),
        compute_q_blocks=False,
    )
    return flex_attention(q[:, :, None], keys, values, block_mask=mask, enable_gqa=True)[:, :, 0]


class Model(torch.nn.Module):
    def forward(self, q, key_cache, value_cache, page_table, lengths):
        return attend(q, key_cache, value_cache, page_table, lengths)
