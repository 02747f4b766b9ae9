"""Tells initcheck of the writes that it misses, by rewriting that memory from the host.

It does not see TMA's tensor stores, which some of cuBLAS's kernels use too, and would accuse whatever reads them next.
"""

import re
from collections.abc import Iterable
from typing import Any

import torch

from kernelkiln.runtime import TensorMap
from kernelkiln.runtime.launch import Launch
from kernelkiln.runtime.strides import bytes_of
from kernelkiln.runtime.torch_compat import TorchDispatchMode, tree_leaves

LIBRARY_OPERATOR = re.compile(r"mm(_|$)|convolution|attention")


class MarkLibraryResults(TorchDispatchMode):
    """Rewrites the results of cuBLAS, cuDNN and attention."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.namespace == "aten" and LIBRARY_OPERATOR.search(func.overloadpacket.__name__):
            for tensor in tree_leaves(result):
                if isinstance(tensor, torch.Tensor) and tensor.is_cuda:
                    tensor.copy_(tensor.cpu())
        return result


def mark_tensor_maps(launch: Launch, written: Iterable[torch.Tensor]) -> None:
    """Rewrites the tensors behind a launch's tensor maps, but for those that are known to be `written`."""
    known = {tensor.untyped_storage().data_ptr() for tensor in written}
    for tensor in (argument.tensor for argument in launch.arguments if isinstance(argument, TensorMap)):
        if tensor.untyped_storage().data_ptr() not in known:
            (span := bytes_of(tensor)).copy_(span.cpu())
