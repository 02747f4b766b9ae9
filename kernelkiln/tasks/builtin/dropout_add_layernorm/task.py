import torch

batch = 32
tokens = 1024
width = 1024


class Model(torch.nn.Module):
    def __init__(self, width, p):
        super().__init__()
        self.dropout = torch.nn.Dropout(p)
        self.norm = torch.nn.LayerNorm(width)

    def forward(self, x, residual):
        residual = residual + self.dropout(x)
        return self.norm(residual), residual


def get_inputs():
    # Under autocast a linear layer gives bfloat16, and the residual stream stays in float32.
    return [torch.randn(batch, tokens, width, dtype=torch.bfloat16), torch.randn(batch, tokens, width)]


def get_init_inputs():
    return [width, 0.1]
