"""Puts back what a call changed, so that back-to-back calls all start from one state."""

from collections.abc import Callable

import torch

from kernelkiln.runtime.torch_compat import copy_each


class StateKeeper:
    """Keeps the present values of the tensors that `find` returns."""

    def __init__(self, find: Callable[[], list[torch.Tensor]]) -> None:
        self._find, self._tensors = find, find()
        self._values = [tensor.detach().clone() for tensor in self._tensors]
        self._are_replaced: bool | None = None

    def restore(self) -> None:
        """Looks the tensors up again only if the first call replaced one, since that adds to the wall time."""
        if not self._values:
            return
        if self._are_replaced is not False:
            found = self._find()
            self._are_replaced = self._are_replaced or any(
                a is not b for a, b in zip(found, self._tensors, strict=True)
            )
            self._tensors = found
        copy_each(self._tensors, self._values)
