import torch

batch = 32
channels = 512
height = 64
width = 64


class Model(torch.nn.Module):
    def __init__(self, channels, eps=1e-5):
        super().__init__()
        self.norm = torch.nn.GroupNorm(32, channels, eps)

    def forward(self, x):
        return torch.nn.functional.silu(self.norm(x))


def get_inputs():
    return [torch.randn(batch, channels, height, width)]


def get_init_inputs():
    return [channels]
