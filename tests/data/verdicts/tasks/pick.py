import torch
import torch.nn as nn

rows = 4096
cols = 4096


class Model(nn.Module):
    def forward(self, x, labels):
        return x.gather(1, labels[:, None])[:, 0]


def get_inputs():
    return [torch.rand(rows, cols), torch.randint(0, cols, (rows,))]


def get_init_inputs():
    return []
