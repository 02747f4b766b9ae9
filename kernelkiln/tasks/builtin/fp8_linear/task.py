import torch

rows = 4096
features_in = 4096
features_out = 14336


class Model(torch.nn.Module):
    def __init__(self, features_in, features_out):
        super().__init__()
        self.register_buffer("weight", torch.randn(features_out, features_in).to(torch.float8_e4m3fn))
        self.register_buffer("weight_scale", (0.5 + torch.rand(1, features_out)) / features_in**0.5)

    def forward(self, x, x_scale):
        return torch._scaled_mm(x, self.weight.T, x_scale, self.weight_scale, out_dtype=torch.bfloat16)


def get_inputs():
    return [torch.randn(rows, features_in).to(torch.float8_e4m3fn), 0.5 + torch.rand(rows, 1)]


def get_init_inputs():
    return [features_in, features_out]
