"""Copies tensors that have gaps, as a slice does, or that repeat their elements, as `expand` gives."""

import torch


def distinct(tensor: torch.Tensor, like: torch.Tensor | None = None) -> torch.Tensor:
    """Views a tensor without the repeats along each dimension that it, or `like`, is expanded over."""
    for dimension, stride in enumerate((tensor if like is None else like).stride()):
        if not stride and tensor.shape[dimension] > 1:
            tensor = tensor.narrow(dimension, 0, 1)
    return tensor


def copy_into(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """Does as `target.copy_(source)`, which torch refuses for an expanded target."""
    distinct(target).copy_(distinct(source, like=target))
    return target


def clone_with_strides(tensor: torch.Tensor) -> torch.Tensor:
    """Does as `clone`, which would close gaps and write out repeats."""
    return copy_into(tensor.new_empty_strided(tensor.shape, tensor.stride()), tensor)


def element_span(tensor: torch.Tensor) -> int:
    """Counts the places from a tensor's first element to its last, gaps included. The tensor is not empty."""
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """Views the memory from a tensor's first element to its last. The tensor is not empty."""
    start, size = tensor.storage_offset() * tensor.itemsize, element_span(tensor) * tensor.itemsize
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage(), start, (size,), (1,))
