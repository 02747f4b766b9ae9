import torch

rows = 16384
cols = 4096


class Model(torch.nn.Module):
    def forward(self, x, w):
        top = x.amax(dim=-1, keepdim=True)
        return torch.log(torch.sum(w * torch.exp(x - top), dim=-1)) + top.squeeze(-1)


def get_inputs():
    return [torch.randn(rows, cols), torch.rand(rows, cols)]


def get_init_inputs():
    return []
