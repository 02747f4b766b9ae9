"""Whether a module is still what its constructor made. A kernel knows only the arguments and the weights."""

import copy
from collections.abc import Collection
from typing import Any

import torch

from kernelkiln.exporter.export_runtime.fallback import while_tracing
from kernelkiln.runtime.module_tensors import holdings

CHANGED = "a part of the module was changed, replaced or given a hook after it was built"
UNSETTLED = "it holds a tensor outside its state_dict that does not follow from its constructor's arguments"
PLAIN_TYPES = (bool, int, float, str, type(None), torch.dtype)
TORCHS_OWN = {*vars(torch.nn.Module())}
CLASS_MACHINERY = {"forward", "_kiln"}


class Part:
    """One module of the tree, as it was built."""

    def __init__(self, name: str, module: torch.nn.Module) -> None:
        self.path, self.children = name.split(".") if name else [], len(module._modules)
        self.kind = type(module) if name else None
        own = {key: value for key, value in vars(module).items() if key not in TORCHS_OWN and "_kiln" not in key}
        self.settings = [(key, copy.deepcopy(value)) for key, value in own.items() if _is_plain(value)]
        self.functions = [(key, value) for key, value in own.items() if callable(value)]
        # An attribute of one of these names would hide the class's.
        self.hidden = sorted(
            ({"forward"} if name else set()) | (class_names(type(module)) - own.keys() if not name else set())
        )

    @property
    def is_idle(self) -> bool:
        return not (self.path or self.settings or self.functions or self.hidden)

    def change(self, root: Any, training: bool | None) -> str | None:
        """`training` is the mode that it must be in, if that matters."""
        module = root
        for step in self.path:
            module = module._modules.get(step)
        if self.path:
            if type(module) is not self.kind or len(module._modules) != self.children:
                return CHANGED
            if (
                module._forward_hooks
                or module._forward_pre_hooks
                or module._backward_hooks
                or module._backward_pre_hooks
            ):
                return CHANGED
        if training is not None and module.training != training:
            return f"the kernel was verified in {'training' if training else 'eval'} mode"
        for name, value in self.settings:
            if getattr(module, name) != value:
                return CHANGED
        for name, value in self.functions:
            if getattr(module, name) is not value:
                return CHANGED
        for name in self.hidden:
            if name in module.__dict__:
                return CHANGED
        return None


def class_names(kind: type) -> set[str]:
    """The methods and class attributes that the task's own classes add to a module."""
    own = [base for base in kind.__mro__ if base.__module__.rpartition(".")[2] == "reference"]
    return {name for base in own for name in vars(base) if name[:2] != "__"} - CLASS_MACHINERY


def table_paths(model: torch.nn.Module) -> list[str]:
    """Of its tensors that are not weights, such as a mask."""
    weights = {id(weight) for weight in model.state_dict(keep_vars=True).values()}
    return [path for path, held in holdings(model).items() if id(held) not in weights]


@while_tracing
def tables_differ(model: Any) -> bool:
    """From those that the kernel was verified with. They are compared again only when one was replaced or written."""
    held = holdings(model)
    tables = [held.get(path) for path in model._kiln_tables]
    if any(table is None or table.is_meta for table in tables):
        return True
    stamp = [(id(own), own.data_ptr(), 0 if own.is_inference() else own._version) for own in tables if own is not None]
    if stamp != model._kiln_compared[0]:
        model._kiln_compared[:] = stamp, not _are_as_built(model, held, model._kiln_tables)
    return bool(model._kiln_compared[1])


def _are_as_built(model: Any, held: dict[str, torch.Tensor], paths: Collection[str]) -> bool:
    reference, device = model._kiln.reference, held[next(iter(paths))].device
    built = holdings(reference.built(model._kiln_init, device, None))

    def same(own: torch.Tensor, theirs: torch.Tensor) -> bool:
        theirs = theirs.to(own.device, own.dtype)
        if own.shape != theirs.shape or not own.is_floating_point():
            return torch.equal(own, theirs)
        # One that was made on the CPU and moved can differ in its last bits.
        rounding = 4 * torch.finfo(own.dtype).eps
        return torch.allclose(own, theirs, rounding, rounding * float(own.nan_to_num(0, 0, 0).abs().mean()), True)

    return all(path in built and same(held[path], built[path]) for path in paths)


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain, value.values()))
    return type(value) in PLAIN_TYPES or (isinstance(value, tuple | list) and all(map(_is_plain, value)))
