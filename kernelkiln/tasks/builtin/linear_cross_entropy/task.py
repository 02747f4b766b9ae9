import torch

tokens = 8192
width = 2048
vocabulary = 128256


class Model(torch.nn.Module):
    def __init__(self, width, vocabulary):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(vocabulary, width) / width**0.5)

    def forward(self, x, targets):
        log_p = torch.nn.functional.linear(x, self.weight).float().log_softmax(dim=-1)
        loss = torch.nn.functional.nll_loss(log_p, targets, ignore_index=-100)
        is_counted = (targets != -100)[:, None]
        is_target = torch.arange(len(self.weight), device=x.device) == targets[:, None]
        grad_logits = ((log_p.exp() - is_target.float()) * (is_counted / is_counted.sum())).to(x.dtype)
        return loss, grad_logits @ self.weight, grad_logits.T @ x


def get_inputs():
    targets = torch.randint(vocabulary, (tokens,))
    # Enough padding that a kernel must handle it, and too little for skipping it to save time.
    targets[1::1024] = -100
    return [torch.randn(tokens, width), targets]


def get_init_inputs():
    return [width, vocabulary]
