import torch

rows = 16384
cols = 4096


class Model(torch.nn.Module):
    def forward(self, dy, y):
        # What autograd runs, which is faster than the formula written out.
        return torch.ops.aten._softmax_backward_data(dy, y, -1, y.dtype)


def get_inputs():
    return [torch.randn(rows, cols), torch.randn(rows, cols).softmax(dim=-1)]


def get_init_inputs():
    return []
