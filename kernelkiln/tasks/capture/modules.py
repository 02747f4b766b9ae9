"""Writes the source of an nn.Module: its construction and, where Python has no source, a traced forward."""

import contextlib
import inspect
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from kernelkiln.runtime import torch_compat
from kernelkiln.tasks.capture import tensors
from kernelkiln.tasks.capture.source_writer import SourceWriter

MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))
# A number this small is more likely a stride or a kernel's width than the size that it equals.
MAX_UNNAMED_SIZE = 7
ASSEMBLED = '''\
def assembled(kind, attributes):
    """A module of that class, made without its constructor."""
    module = kind.__new__(kind)
    torch.nn.Module.__init__(module)
    for name, value in attributes.items():
        setattr(module, name, value)
    return module'''


def constructor_arguments(module: torch.nn.Module) -> dict[str, Any] | None:
    """Infers a constructor's arguments from attributes of the same names. Gives None unless they rebuild the module."""
    arguments, parameters = {}, inspect.signature(type(module)).parameters
    for name, parameter in parameters.items():
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            value = getattr(module, name, parameter.default)
            if isinstance(parameter.default, bool) and (value is None or isinstance(value, torch.Tensor)):
                value = value is not None  # the argument bias=True becomes a tensor attribute
            if isinstance(value, torch.Tensor | torch.nn.Module) or value is parameter.empty:
                return None
            arguments[name] = value
    while arguments and repr(arguments[last := list(arguments)[-1]]) == repr(parameters[last].default):
        del arguments[last]
    with contextlib.suppress(Exception), torch.device("meta"):
        if _structure(type(module)(**arguments)) == _structure(module):
            return arguments
    return None


def floating_type(module: torch.nn.Module) -> torch.dtype | None:
    """Gives the dtype of a module's floating-point state, or None if it mixes several."""
    found = {tensor.dtype for tensor in module.state_dict().values() if tensor.is_floating_point()} or {torch.float32}
    return found.pop() if len(found) == 1 else None


def _structure(module: torch.nn.Module) -> object:
    def plain(inner: torch.nn.Module) -> dict[str, str]:
        return {name: repr(getattr(value, "shape", value)) for name, value in _attributes(inner).items()}

    shapes = {name: tensor.shape for name, tensor in (*module.named_parameters(), *module.named_buffers())}
    return shapes, [(name, type(inner), plain(inner)) for name, inner in module.named_modules()]


def _attributes(module: torch.nn.Module) -> dict[str, object]:
    return {name: value for name, value in vars(module).items() if name not in MODULE_INTERNALS}


class ModuleWriter:
    """Writes a module's attributes. With `weights_only`, children are bare modules with the same state_dict."""

    def __init__(self, definitions: SourceWriter, names: tensors.SizeNames, weights_only: bool = False) -> None:
        self._definitions, self._weights_only = definitions, weights_only
        self._names = {size: name for size, name in names.items() if size > MAX_UNNAMED_SIZE}

    def argument(self, value: object) -> str:
        if type(value) is int:
            return self._names.get(value, repr(value))
        if type(value) is tuple and len(value) == 1:
            return f"({self.argument(value[0])},)"
        return self._definitions.expression(value)

    def attributes(self, module: torch.nn.Module) -> Iterator[tuple[str, str]]:
        if not self._weights_only:
            yield from ((name, self.argument(value)) for name, value in _attributes(module).items())
        for name, parameter in getattr(module, torch_compat.PARAMETERS).items():
            yield name, "None" if parameter is None else f"torch.nn.Parameter({self.weight(parameter)})"
        for name, buffer in getattr(module, torch_compat.BUFFERS).items():
            yield name, "None" if buffer is None else self._buffer(name, buffer, module)
        for name, child in getattr(module, torch_compat.CHILDREN).items():
            yield name, "None" if child is None else self._module(child)

    def weight(self, tensor: torch.Tensor) -> str:
        return tensors.constant(tensor, self._names) or tensors.random_like(tensor, self._names)

    def _buffer(self, name: str, buffer: torch.Tensor, module: torch.nn.Module) -> str:
        if name in ("running_mean", "running_var"):  # the judge randomises these, as it does parameters
            buffer = torch.full_like(buffer, name == "running_var")
        persistent = ", persistent=False" if name in getattr(module, torch_compat.NON_PERSISTENT_BUFFERS) else ""
        return f"torch.nn.Buffer({tensors.exact(buffer, self._names, f'The buffer {name}')}{persistent})"

    def _module(self, module: torch.nn.Module) -> str:
        kind = "torch.nn.Module" if self._weights_only else self._definitions.expression(type(module))
        if not self._weights_only:
            names = list(getattr(module, torch_compat.CHILDREN))
            is_numbered = names == list(map(str, range(len(names))))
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


class _Verbatim(str):
    def __repr__(self) -> str:
        return str(self)


def traced_body(
    reference: Callable[..., Any], inputs: Sequence[Any], names: Sequence[str], definitions: SourceWriter
) -> tuple[list[str], dict[str, torch.Tensor]]:
    """Traces one call. Gives a forward's lines, valid at those shapes only, and the constant tensors that they use."""
    is_module = isinstance(reference, torch.nn.Module)
    state = dict((*reference.named_parameters(), *reference.named_buffers())) if is_module else {}  # type: ignore[attr-defined]
    given = {name: value for name, value in zip(names, inputs, strict=True) if isinstance(value, torch.Tensor)}

    def call(*flat: torch.Tensor) -> Any:
        traced = dict(zip(given, flat, strict=False))
        arguments = tuple(traced.get(name, value) for name, value in zip(names, inputs, strict=True))
        if isinstance(reference, torch.nn.Module):
            return torch.func.functional_call(reference, dict(zip(state, flat[len(given) :], strict=True)), arguments)
        return reference(*arguments)

    copies = [tensor.detach().clone() for tensor in (*given.values(), *state.values())]
    graph = make_fx(call, pre_dispatch=True)(*copies)
    getter = {name: "get_parameter" if isinstance(t, torch.nn.Parameter) else "get_buffer" for name, t in state.items()}
    sources = iter([*given, *(f"self.{getter[name]}({name!r})" for name in state)])
    texts: dict[torch.fx.Node, str] = {}
    constants: dict[str, torch.Tensor] = {}

    def written(value: Any) -> str:
        def leaf(item: Any) -> _Verbatim:
            if isinstance(item, torch.device):
                return _Verbatim(f"{next(iter(given))}.device")
            return _Verbatim(texts[item] if isinstance(item, torch.fx.Node) else definitions.expression(item))

        return repr(torch.fx.node.map_aggregate(value, leaf))

    seen = ", ".join(f"{name}.shape" if name in given else name for name in names)
    expected = ", ".join(definitions.expression(getattr(value, "shape", value)) for value in inputs)
    lines = [f"if [{seen}] != [{expected}]:", '    raise ValueError("This forward was traced for other inputs.")']
    for node in graph.graph.nodes:
        if node.op == "placeholder":
            texts[node] = next(sources)
        elif node.op == "get_attr":
            constants[node.name] = getattr(graph, node.target)
            texts[node] = f"self.{node.name}"
        elif node.op == "output":
            lines.append(f"return {written(node.args[0])}")
        elif node.target is not torch_compat.TRACED_GRAD_SWITCH:
            is_operator = isinstance(node.target, torch_compat.OpOverload)
            function = f"torch.ops.{node.target}" if is_operator else definitions.expression(node.target)
            arguments = [*map(written, node.args), *(f"{key}={written(item)}" for key, item in node.kwargs.items())]
            texts[node] = f"{node.name}_out"
            lines.append(f"{texts[node]} = {function}({', '.join(arguments)})")
    return lines, constants
