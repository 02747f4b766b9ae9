import torch

batch = 8
heads = 32
positions = 4096
dim = 128


class Model(torch.nn.Module):
    def forward(self, x, cos, sin):
        first, second = x.chunk(2, dim=-1)
        return x * cos + torch.cat((-second, first), dim=-1) * sin


def get_inputs():
    angles = torch.rand(positions, dim) * 2 * torch.pi
    return [torch.randn(batch, heads, positions, dim), angles.cos(), angles.sin()]


def get_init_inputs():
    return []
