import torch

rows = 4096
cols = 128256


class Model(torch.nn.Module):
    def forward(self, logits, targets):
        return torch.nn.functional.cross_entropy(logits.float(), targets, reduction="none", ignore_index=-100)


def get_inputs():
    targets = torch.randint(cols, (rows,))
    # Enough padding that a kernel must handle it, and too little for skipping it to save time.
    targets[1::1024] = -100
    return [torch.randn(rows, cols), targets]


def get_init_inputs():
    return []
