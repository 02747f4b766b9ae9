import torch

rows = 65536
cols = 256


class Model(torch.nn.Module):
    def forward(self, logits):
        weights, experts = torch.softmax(logits, dim=-1).topk(8, dim=-1)
        return weights, experts


def get_inputs():
    return [torch.randn(rows, cols)]


def get_init_inputs():
    return []
