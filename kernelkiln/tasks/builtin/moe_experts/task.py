import torch

tokens = 4096
width = 2048
expert_width = 768
expert_count = 64
top_k = 8


class Model(torch.nn.Module):
    def __init__(self, width, expert_width, expert_count):
        super().__init__()
        # An expert's first `expert_width` rows give the gate, and the others give `up`.
        self.gate_up = torch.nn.Parameter(torch.randn(expert_count, 2 * expert_width, width) / width**0.5)
        self.down = torch.nn.Parameter(torch.randn(expert_count, width, expert_width) / expert_width**0.5)

    def forward(self, x, experts, gates):
        in_order, order = experts.flatten().sort(stable=True)
        every = torch.arange(len(self.down), device=x.device)
        ends = torch.searchsorted(in_order, every, right=True, out_int32=True)
        gate, up = torch._grouped_mm(x[order // experts.shape[1]], self.gate_up.mT, ends).chunk(2, dim=-1)
        y = torch._grouped_mm(torch.nn.functional.silu(gate) * up, self.down.mT, ends)
        places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
        return (y[places].view(*experts.shape, -1) * gates[..., None]).sum(dim=1)


def get_inputs():
    # The scores are integers, which the judge also makes all equal. Every token then goes to the same few experts.
    scores = torch.randint(2**20, (tokens, expert_count))
    experts = scores.argsort(stable=True)[:, :top_k].contiguous()
    return [torch.randn(tokens, width), experts, torch.randn(tokens, top_k).softmax(dim=-1)]


def get_init_inputs():
    return [width, expert_width, expert_count]
