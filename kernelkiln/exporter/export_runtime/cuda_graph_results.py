"""Copies a compiled graph's outputs and gradients out of its CUDA graph's memory, which the next replay overwrites."""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from kernelkiln.exporter.export_runtime.graph_nodes import storage_of, value_of
from kernelkiln.runtime.torch_compat import copy_each, tree_leaves

# Marks the autograd node of a copied output. A gradient for it goes on to a compiled backward pass, and needs no copy.
IS_COPY = "kernelkiln_copy"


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
            is_consumed = [bool(node and node.metadata.get(IS_COPY)) for node, _ in backward.next_functions]
            backward.register_hook(functools.partial(_copy_gradients, is_consumed))
        for group in self._groups:
            if len(group) == 1:
                copies[group[0]] = copy = outputs[group[0]].clone()
                if copy.grad_fn:
                    copy.grad_fn.metadata[IS_COPY] = True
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


def _copy_gradients(is_consumed: Sequence[bool], gradients: Sequence[Any], _: object) -> tuple[Any, ...]:
    """Autograd would otherwise keep the graph's own memory as a `.grad`, and the next step could not add to it."""
    kept = {place: own for place, own in enumerate(gradients) if own is not None and not is_consumed[place]}
    if copies := {place: torch.empty_like(own) for place, own in kept.items()}:
        copy_each(list(copies.values()), list(kept.values()))
    return tuple(copies.get(place, own) for place, own in enumerate(gradients))
