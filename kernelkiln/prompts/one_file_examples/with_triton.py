import torch
import triton
import triton.language as tl


@triton.jit
def scale(x, y, factor, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    tl.store(y + at, factor * tl.load(x + at, mask=inside), mask=inside)


class ModelNew(torch.nn.Module):
    def forward(self, x):
        x = x.contiguous()
        y = torch.empty_like(x)
        scale[(triton.cdiv(x.numel(), 1024),)](x, y, 2.0, x.numel(), BLOCK=1024)
        return y
