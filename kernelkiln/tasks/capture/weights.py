"""Decides which of a module's tensors a task draws at random and which it keeps, and stores the kept ones.

A tensor in the state_dict may be learned, and an export loads it from there, so it is kept only if it is surely fixed.
Any other tensor is part of the operation.
"""

from collections.abc import Collection

import safetensors.torch
import torch

from kernelkiln.errors import InputError
from kernelkiln.records import MAX_DATA_BYTES
from kernelkiln.runtime.module_tensors import named_tensors
from kernelkiln.tasks.capture import tensors
from kernelkiln.tasks.capture.constructors import constructed_buffers
from kernelkiln.tasks.capture.functions import NoSource
from kernelkiln.tasks.text import suggest

BUFFERS_FILE = "buffers.safetensors"
# The most values that are written out for a tensor, since the task's text goes into every prompt.
MAX_WRITTEN_VALUES = 16
# A tensor of bytes that is larger than any look-up table most likely holds quantised weights.
MAX_TABLE_VALUES = 1024
# A weight's scale is written to this many digits, which says nothing of its values.
WEIGHT_DIGITS = 1
# No weight has these dtypes, so they are masks and indices.
FIXED_DTYPES = (torch.bool, torch.int64)
STORED = f'''\
def stored(name):
    """A fixed tensor from the file beside this one, on the default device."""
    tensors = safetensors.torch.load_file(Path(__file__).with_name("{BUFFERS_FILE}"))
    return tensors[name].to(torch.empty(0).device, copy=True)'''


def weight(tensor: torch.Tensor, names: tensors.SizeNames) -> str:
    """Writes an initial value for a weight. Only one that training has not touched, such as all ones, is kept."""
    dims = tensors.dims_of(tensor, names)
    is_untrained = tensor.numel() != 1 or tensors.readable(tensor).item() in (0, 1)
    return (is_untrained and tensors.pattern(tensor, dims)) or tensors.random_like(tensor, dims, WEIGHT_DIGITS)


class BufferPolicy:
    """Knows which buffers of a module's state_dict are fixed. `named` are the paths of those that the user says are."""

    def __init__(self, module: torch.nn.Module, named: Collection[str]) -> None:
        held = {path: found for path, found in named_tensors(module).items() if type(found) is not torch.nn.Parameter}
        for path in (path for path in named if path not in held):
            raise InputError(f"fixed_buffers names {path}, which is no buffer of the module.{suggest(path, held)}")
        self.named = {id(held[path]) for path in named}
        self._weights = {own.untyped_storage() for own in module.parameters() if own.layout == torch.strided}

    def is_learned(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor is computed from a parameter, or is a view of one."""
        return tensor.requires_grad or tensor.untyped_storage() in self._weights

    def is_fixed(self, module: torch.nn.Module, name: str) -> bool:
        buffer = module.get_buffer(name)
        if id(buffer) in self.named or (buffer.dtype in FIXED_DTYPES and buffer.ndim):
            return True
        is_table = buffer.is_floating_point() and buffer.element_size() > 1
        return is_table and name in constructed_buffers(module)


class FixedTensors:
    """Writes tensors with their exact values: as a pattern, in the text if they are few, or else to a file."""

    def __init__(self, policy: BufferPolicy) -> None:
        self.policy, self._stored = policy, dict[str, torch.Tensor]()

    @property
    def imports(self) -> set[str]:
        return {"import safetensors.torch", "from pathlib import Path"} if self._stored else set()

    @property
    def blocks(self) -> list[str]:
        return [STORED] if self._stored else []

    def files(self) -> dict[str, bytes]:
        if (size := sum(tensor.nbytes for tensor in self._stored.values())) > MAX_DATA_BYTES:
            raise InputError(
                f"The fixed tensors {', '.join(self._stored)} take {size // 2**20} MB, and a task's files may take "
                f"{MAX_DATA_BYTES // 2**20} MB. Make them inputs."
            )
        copies = {name: tensor.cpu().contiguous().clone() for name, tensor in self._stored.items()}
        return {BUFFERS_FILE: safetensors.torch.save(copies)} if copies else {}

    def expression(self, tensor: torch.Tensor, name: str, names: tensors.SizeNames) -> str:
        if self.policy.is_learned(tensor):
            raise NoSource(f"{name} holds learned values, and is no parameter")
        if text := tensors.pattern(tensor, tensors.dims_of(tensor, names)):
            return text
        is_quantised = tensor.element_size() == 1 and tensor.dtype != torch.bool and tensor.numel() > MAX_TABLE_VALUES
        if is_quantised and id(tensor) not in self.policy.named:
            raise InputError(
                f"{name} looks like quantised weights, and is in no state_dict, so the task would have to hold its "
                "values. Make it a persistent buffer or an input, or name it in fixed_buffers to store it."
            )
        if tensor.is_complex():
            return f"torch.view_as_complex({self.expression(torch.view_as_real(tensor.resolve_conj()), name, {})})"
        if tensor.numel() <= MAX_WRITTEN_VALUES and not tensors.is_packed(tensor):
            values = ", ".join(
                tensors.element(own, tensor.dtype) for own in tensors.readable(tensor).flatten().tolist()
            )
            text = f"torch.tensor([{values}], dtype={tensor.dtype})"
            return text if tensor.ndim == 1 else f"{text}.reshape({list(tensor.shape)})"
        key = next((key for key, known in self._stored.items() if _is_same(known, tensor)), name)
        while key in self._stored and not _is_same(self._stored[key], tensor):
            key += "_"
        self._stored[key] = tensor.detach()
        return f"stored({key!r}).view({list(tensor.shape)})"  # the view shows a reader its shape


def _is_same(first: torch.Tensor, second: torch.Tensor) -> bool:
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return False
    return torch.equal(*(tensor.detach().flatten().contiguous().view(torch.uint8) for tensor in (first, second)))
