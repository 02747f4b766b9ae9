import torch

rows = 16384
cols = 4096


class Model(torch.nn.Module):
    def __init__(self, cols, eps=1e-6):
        super().__init__()
        self.norm = torch.nn.RMSNorm(cols, eps)

    def forward(self, x, residual):
        total = x + residual
        return self.norm(total), total


def get_inputs():
    return [torch.randn(rows, cols), torch.randn(rows, cols)]


def get_init_inputs():
    return [cols]
