"""Plain torch, with a graph break between two stacks of equal blocks."""

import torch
from torch import nn


class GatedBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = (
            nn.RMSNorm(width, eps=1e-6),
            nn.Linear(width, 4 * width),
            nn.Linear(2 * width, width),
        )

    def forward(self, x):
        gate, up = self.up(self.norm(x)).chunk(2, dim=-1)
        return x + self.down(nn.functional.silu(gate) * up)


class Net(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.first, self.second = (nn.Sequential(GatedBlock(width), GatedBlock(width)) for _ in range(2))

    def forward(self, x):
        x = self.first(x)
        if x.abs().max() > 1e4:
            x = x / 1e4
        return self.second(x)


def get_model():
    return Net().eval()


@torch.no_grad()
def run(model):
    return model(torch.randn(6, 32))
