import torch

rows = 32768
cols = 4096


class Model(torch.nn.Module):
    def __init__(self, cols, eps=1e-5):
        super().__init__()
        self.norm = torch.nn.LayerNorm(cols, eps)

    def forward(self, x):
        return self.norm(x)


def get_inputs():
    return [torch.randn(rows, cols)]


def get_init_inputs():
    return [cols]
