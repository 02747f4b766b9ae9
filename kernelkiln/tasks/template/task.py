# A task is a PyTorch operation and its inputs. This file can import installed packages and the files beside it,
# and read a data file there, as Path(__file__).with_name("table.npy").

import torch

# Sizes go at the top level, where task.toml can set them. Sizes derived from these follow.
rows = 4096
cols = 1024


class Model(torch.nn.Module):
    """The operation that kernels must match. The judge randomises its parameters."""

    def __init__(self, cols):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(cols))

    def forward(self, x):
        # Return a tensor, or a flat tuple of them.
        return torch.nn.functional.silu(x) * self.gain


def get_inputs():
    """The arguments of forward: tensors or Python literals. Draw them at random, since each check calls this."""
    return [torch.randn(rows, cols)]


def get_init_inputs():
    """The arguments of Model's constructor."""
    return [cols]
