import torch

rows = 16
features_in = 4096
features_out = 28672
group_size = 128


class Model(torch.nn.Module):
    def __init__(self, features_in, features_out, group_size):
        super().__init__()
        groups, step = features_in // group_size, 0.25 / features_in**0.5
        # A byte holds two neighbours in a row, the first in its high four bits.
        self.register_buffer("qweight", torch.randint(256, (features_out, features_in // 2), dtype=torch.uint8))
        self.register_buffer("scales", step * (0.5 + torch.rand(features_out, groups)))
        self.register_buffer("zeros", step * torch.randn(features_out, groups))

    def dequantised(self):
        codes = torch.stack([self.qweight >> 4, self.qweight & 15], dim=-1).view(*self.scales.shape, -1)
        return ((codes.to(self.scales.dtype) - 8) * self.scales[..., None] + self.zeros[..., None]).flatten(1)

    def forward(self, x):
        return torch.nn.functional.linear(x, self.dequantised())


def get_inputs():
    return [torch.randn(rows, features_in)]


def get_init_inputs():
    return [features_in, features_out, group_size]
