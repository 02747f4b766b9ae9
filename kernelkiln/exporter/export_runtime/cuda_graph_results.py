"""Copies a compiled graph's outputs and gradients out of its CUDA graph's memory, which the next replay overwrites."""

import collections
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from kernelkiln.exporter.export_runtime.graph_nodes import storage_of, value_of
from kernelkiln.runtime.torch_compat import copy_each, tree_leaves


class ResultCopier:
    """An output that is a view of an input stays one, and outputs that share memory still do."""

    def __init__(self, graph: Graph, device: str = "cuda") -> None:
        outputs = tree_leaves(graph.output_node().args)
        given = {None, *map(storage_of, graph.find_nodes(op="placeholder"))}
        sharing: dict[object, list[int]] = collections.defaultdict(list)
        for place, node in enumerate(outputs):
            if isinstance(node, Node) and storage_of(node) not in given and value_of(node).device.type == device:
                sharing[storage_of(node)].append(place)
        self._groups = list(sharing.values())
        shared = [outputs[place] for group in self._groups if len(group) > 1 for place in group]
        self.is_possible = not any(value_of(node).requires_grad for node in shared)
        """False if outputs that need gradients share memory, since copies cannot keep both."""

    def __call__(self, outputs: Sequence[Any]) -> list[Any]:
        copies = list(outputs)
        for backward in {outputs[group[0]].grad_fn for group in self._groups} - {None}:
            backward.register_hook(_copy_gradients)
        for group in self._groups:
            if len(group) == 1:
                copies[group[0]] = outputs[group[0]].clone()
            else:
                for place, copy in zip(group, _sharing_copies([outputs[place] for place in group]), strict=True):
                    copies[place] = copy
        return copies


def _sharing_copies(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    copies = {storage: storage.clone() for storage in {own.untyped_storage() for own in tensors}}
    return [
        own.new_empty(0).set_(copies[own.untyped_storage()], own.storage_offset(), own.shape, own.stride())
        for own in tensors
    ]


def _copy_gradients(gradients: Sequence[torch.Tensor | None], _: object) -> tuple[torch.Tensor | None, ...]:
    """Autograd would otherwise keep the graph's own memory as a `.grad`, and the next step could not add to it."""
    copies = tuple(None if own is None else torch.empty_like(own) for own in gradients)
    if found := [own for own in gradients if own is not None]:
        copy_each([own for own in copies if own is not None], found)
    return copies
