"""Source that builds a module like a given one: by its own constructor, or else attribute by attribute."""

import contextlib
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any

import torch

from kernelkiln.tasks.capture import tensors
from kernelkiln.tasks.capture.definitions import Definitions

BOOKKEEPING = frozenset(vars(torch.nn.Module()))
# A number this small is more likely a stride or a kernel's width than the size that it equals.
MAX_COINCIDENCE = 7
ASSEMBLED = '''\
def assembled(kind, attributes):
    """A module of that class, made without its constructor."""
    module = kind.__new__(kind)
    torch.nn.Module.__init__(module)
    for name, value in attributes.items():
        setattr(module, name, value)
    return module'''


def constructor_arguments(module: torch.nn.Module) -> dict[str, Any] | None:
    """Guessed from attributes of the same names, and only if they build a module like this one."""
    arguments, parameters = {}, inspect.signature(type(module)).parameters
    for name, parameter in parameters.items():
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            value = getattr(module, name, parameter.default)
            if isinstance(parameter.default, bool) and (value is None or isinstance(value, torch.Tensor)):
                value = value is not None  # as with bias
            if isinstance(value, torch.Tensor | torch.nn.Module) or value is parameter.empty:
                return None
            arguments[name] = value
    while arguments and repr(arguments[last := list(arguments)[-1]]) == repr(parameters[last].default):
        del arguments[last]
    with contextlib.suppress(Exception), torch.device("meta"):
        if _outline(type(module)(**arguments)) == _outline(module):
            return arguments
    return None


def floating_type(module: torch.nn.Module) -> torch.dtype | None:
    """None if it has several."""
    found = {tensor.dtype for tensor in module.state_dict().values() if tensor.is_floating_point()} or {torch.float32}
    return found.pop() if len(found) == 1 else None


def _outline(module: torch.nn.Module) -> object:
    def plain(inner: torch.nn.Module) -> dict[str, str]:
        return {name: repr(getattr(value, "shape", value)) for name, value in _attributes(inner).items()}

    shapes = {name: tensor.shape for name, tensor in (*module.named_parameters(), *module.named_buffers())}
    return shapes, [(name, type(inner), plain(inner)) for name, inner in module.named_modules()]


def _attributes(module: torch.nn.Module) -> dict[str, object]:
    return {name: value for name, value in vars(module).items() if name not in BOOKKEEPING}


class ModuleWriter:
    """With `weights_only` it writes plain modules that hold the same state_dict, for a traced forward."""

    def __init__(self, definitions: Definitions, names: tensors.SizeNames, weights_only: bool = False) -> None:
        self._definitions, self._weights_only = definitions, weights_only
        self._names = {size: name for size, name in names.items() if size > MAX_COINCIDENCE}

    def argument(self, value: object) -> str:
        if type(value) is int:
            return self._names.get(value, repr(value))
        if type(value) is tuple and len(value) == 1:
            return f"({self.argument(value[0])},)"
        return self._definitions.expression(value)

    def attributes(self, module: torch.nn.Module) -> Iterator[tuple[str, str]]:
        if not self._weights_only:
            yield from ((name, self.argument(value)) for name, value in _attributes(module).items())
        for name, parameter in module._parameters.items():
            yield name, "None" if parameter is None else f"torch.nn.Parameter({self.weight(parameter)})"
        for name, buffer in module._buffers.items():
            yield name, "None" if buffer is None else self._buffer(name, buffer, module)
        for name, child in module._modules.items():
            yield name, "None" if child is None else self._module(child)

    def weight(self, tensor: torch.Tensor) -> str:
        return tensors.constant(tensor, self._names) or tensors.like(tensor, self._names)

    def _buffer(self, name: str, buffer: torch.Tensor, module: torch.nn.Module) -> str:
        if name in ("running_mean", "running_var"):  # which the judge randomises, as it does parameters
            buffer = torch.full_like(buffer, name == "running_var")
        persistent = ", persistent=False" * (name in module._non_persistent_buffers_set)
        return f"torch.nn.Buffer({tensors.exactly(buffer, self._names, f'The buffer {name}')}{persistent})"

    def _module(self, module: torch.nn.Module) -> str:
        kind = "torch.nn.Module" if self._weights_only else self._definitions.expression(type(module))
        if not self._weights_only:
            is_numbered = list(module._modules) == list(map(str, range(len(module._modules))))
            if type(module) in (torch.nn.Sequential, torch.nn.ModuleList) and is_numbered:
                children = _lines(f"{text}," for _, text in self.attributes(module))
                return f"{kind}({children})" if type(module) is torch.nn.Sequential else f"{kind}([{children}])"
            if (dtype := floating_type(module)) and (arguments := constructor_arguments(module)) is not None:
                given = ", ".join(f"{name}={self.argument(value)}" for name, value in arguments.items())
                return f"{kind}({given})" + (f".to({dtype})" if dtype != torch.float32 else "")
        self._definitions.add(ASSEMBLED)
        return f"assembled({kind}, {{{_lines(f'{name!r}: {text},' for name, text in self.attributes(module))}}})"


def _lines(items: Iterator[str]) -> str:
    text = "\n".join(items)
    return f"\n{textwrap.indent(text, '    ')}\n" if text else ""
