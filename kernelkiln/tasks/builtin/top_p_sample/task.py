import torch

rows = 64
vocabulary = 128256


class Model(torch.nn.Module):
    def __init__(self, top_p):
        super().__init__()
        self.top_p = top_p

    def forward(self, logits, uniforms):
        probabilities, tokens = logits.softmax(dim=-1).sort(descending=True)
        kept = probabilities * (probabilities.cumsum(dim=-1) - probabilities < self.top_p)
        total = kept.cumsum(dim=-1)
        return tokens.gather(1, (total < uniforms * total[:, -1:]).sum(dim=-1, keepdim=True))


def get_inputs():
    return [3 * torch.randn(rows, vocabulary), torch.rand(rows, 1)]


def get_init_inputs():
    return [0.9]
