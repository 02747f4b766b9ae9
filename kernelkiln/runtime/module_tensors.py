"""Finds the tensors that a module holds."""

import torch

from .torch_compat import BUFFERS, PARAMETERS, tree_leaves


def named_tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Gives the parameters, the buffers and the tensors in plain attributes, by their paths."""
    held: dict[str, torch.Tensor] = dict(model.named_parameters(remove_duplicate=False))
    held |= model.named_buffers(remove_duplicate=False)
    for prefix, inner in model.named_modules():
        for name, value in vars(inner).items():
            leaves = [] if name in (PARAMETERS, BUFFERS) else tree_leaves(value)
            for index, leaf in enumerate(leaves):
                if isinstance(leaf, torch.Tensor):
                    held[f"{prefix}.{name}".lstrip(".") + ("" if leaf is value else f".{index}")] = leaf
    return held
