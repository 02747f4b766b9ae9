"""torch's own kernel for 4-bit weights, which are packed for it beforehand."""

import kernelkiln_task
import torch

# The most tiles of 16 along a row that torch packs together, which is its fastest layout.
INNER_K_TILES = 8


class Model(kernelkiln_task.Model):
    def prepare(self):
        self.tiles = torch._convert_weight_to_int4pack(self.qweight, INNER_K_TILES)
        self.scales_and_zeros = torch.stack([self.scales.T, self.zeros.T], dim=-1).contiguous()

    def forward(self, x):
        return torch._weight_int4pack_mm(x, self.tiles, x.shape[1] // self.scales.shape[1], self.scales_and_zeros)
