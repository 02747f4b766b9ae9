"""Tensors in the layouts that were verified."""

import torch

from kernelkiln.exporter.export_runtime.spec import dense_strides

ROW_MAJOR = tuple(range(64))


def is_laid_out(tensor: torch.Tensor, order: tuple[int, ...]) -> bool:
    """The stride of a side of one is arbitrary, and so are all of an empty tensor's."""
    if order == ROW_MAJOR[: len(order)]:
        return tensor.is_contiguous()
    strides = zip(tensor.shape, tensor.stride(), dense_strides(tensor.shape, order), strict=True)
    return not tensor.numel() or all(side == 1 or own == wanted for side, own, wanted in strides)


def empty_in(like: torch.Tensor, order: tuple[int, ...]) -> torch.Tensor:
    layout = order if len(order) == like.ndim else tuple(range(like.ndim))
    return torch.empty_permuted(like.shape, layout, dtype=like.dtype, device=like.device)


def laid_out(tensor: torch.Tensor, order: tuple[int, ...], alignment: int) -> torch.Tensor:
    """Itself if it is so already, or else a copy."""
    if is_laid_out(tensor, order) and not tensor.data_ptr() % alignment:
        return tensor
    return empty_in(tensor, order).copy_(tensor)


def as_promised(results: list[torch.Tensor], orders: list[tuple[int, ...]], given: list[object]) -> list[torch.Tensor]:
    """An operator's results have its fake implementation's strides, and share no memory with anything else."""
    taken = {value.untyped_storage().data_ptr() for value in given if isinstance(value, torch.Tensor)}
    promised = []
    for result, order in zip(results, orders, strict=True):
        if result.storage_offset() or result.untyped_storage().data_ptr() in taken or not is_laid_out(result, order):
            result = empty_in(result, order).copy_(result)
        elif result._is_view() or list(result.stride()) != dense_strides(result.shape, order):
            result = result.new_empty(0).set_(
                result.untyped_storage(), 0, result.shape, dense_strides(result.shape, order)
            )
        taken.add(result.untyped_storage().data_ptr())
        promised.append(result)
    return promised
