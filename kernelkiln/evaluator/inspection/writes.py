"""Finds the inputs, buffers and parameters that a call of the reference writes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kernelkiln.evaluator.faults import Fault
from kernelkiln.evaluator.operators import named_arguments
from kernelkiln.records import OWN_WEIGHT
from kernelkiln.runtime.module_tensors import holdings

# Batch norm's operators update these in training, and their schemas do not say so.
RUNNING_STATISTICS = ("running_mean", "running_var")


class Writes(TorchDispatchMode):
    """Goes by each operator's schema and each tensor's storage, so writes through views and `.data` count."""

    def __init__(self, model: torch.nn.Module, inputs: Mapping[str, object]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._model, self._written = model, list[torch.UntypedStorage]()
        self._inputs = {name: value for name, value in inputs.items() if isinstance(value, torch.Tensor)}
        self._held = holdings(model)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        declared, given = func._schema.arguments, named_arguments(func, args, kwargs)
        names = [argument.name for argument in declared if argument.alias_info and argument.alias_info.is_write]
        if given.get("training") or given.get("use_input_stats"):
            names += RUNNING_STATISTICS
        if torch.Tag.inplace_view not in func.tags:  # such as unsqueeze_, which changes no value
            self._written += [
                leaf.untyped_storage() for leaf in tree_leaves(list(map(given.get, names))) if _is_dense(leaf)
            ]
        return func(*args, **(kwargs or {}))

    def tensors(self) -> dict[str, torch.Tensor]:
        """After the call: the inputs by their names, then the module's tensors as `self.NAME`."""
        found = {name: tensor for name, tensor in self._inputs.items() if self._was_written(tensor)}
        registered = dict(self._model.named_parameters()) | dict(self._model.named_buffers())
        stored, seen = self._model.state_dict().keys(), set[int]()
        for name, before in self._held.items():
            after = registered.get(name, before)
            if (after.shape, after.dtype) != (before.shape, before.dtype):
                if name in stored:
                    raise Fault("bad_task", f"forward changes the shape or dtype of self.{name}. Give it a fixed size.")
            elif id(before) not in seen and (after is not before or self._was_written(before)):
                found[OWN_WEIGHT + name] = before
            seen.add(id(before))
        return found

    def _was_written(self, tensor: torch.Tensor) -> bool:
        return _is_dense(tensor) and any(tensor.untyped_storage() is storage for storage in self._written)


def _is_dense(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided
