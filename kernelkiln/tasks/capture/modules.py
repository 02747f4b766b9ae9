"""Writes constructors that rebuild a live module from literals, with the attributes that its code reads."""

import contextlib
import inspect
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from kernelkiln.runtime import torch_compat
from kernelkiln.tasks.capture import nested, tensors, weights
from kernelkiln.tasks.capture.constructors import constructor_arguments, floating_type, plain_attributes
from kernelkiln.tasks.capture.functions import NoSource, origin_of
from kernelkiln.tasks.capture.source_writer import SourceWriter, is_name, keywords, sequence

ASSEMBLED = '''\
def assembled(kind, /, **attributes):
    """A module of that class, made without its constructor."""
    module = kind.__new__(kind)
    torch.nn.Module.__init__(module)
    for name, value in attributes.items():
        setattr(module, name, value)
    return module'''
# The judge draws these anew, as it does parameters.
RUNNING_STATISTICS = {"running_mean": "zeros", "running_var": "ones", "num_batches_tracked": "zeros"}

Attributes = dict[str, "str | torch.nn.Module"]
"""Each attribute's source, or the child that it holds."""


class ModuleWriter:
    """Writes the modules within `root`. With `weights_only`, they are bare modules with the same tensors.

    A class gets one constructor, which takes the attributes in which its instances differ, and the named sizes.
    """

    def __init__(
        self, source: SourceWriter, root: torch.nn.Module, names: tensors.SizeNames, weights_only: bool = False
    ) -> None:
        self._source, self._root, self._names, self._weights_only = source, root, names, weights_only
        self._attributes: dict[torch.nn.Module, Attributes] = {}
        self._calls: dict[torch.nn.Module, str | None] = {}
        self._instances: defaultdict[type, list[torch.nn.Module]] = defaultdict(list)
        self._parameters: dict[type, tuple[list[str], list[str] | None]] = {}

    def root_lines(self, skipped: Iterable[str] = ()) -> list[str]:
        """Writes the body of the root's constructor."""
        self._collect(self._root, set(skipped))
        own = (assignment(name, self._text(value)) for name, value in self._attributes[self._root].items())
        return [*own, *self._adjustments()]

    def argument(self, value: object) -> str:
        if type(value) is int:
            return self._names.get(value, repr(value))
        if type(value) is tuple and len(value) == 1:
            return f"({self.argument(value[0])},)"
        return self._source.expression(value)

    def _collect(self, module: torch.nn.Module, skipped: set[str]) -> None:
        if module in self._attributes or (module is not self._root and self._torch_call(module)):
            return
        found: Attributes = {}
        self._attributes[module] = found
        if module is not self._root:
            self._instances[type(module)].append(module)
        found |= dict(self._plain(module, skipped))
        for name, parameter in getattr(module, torch_compat.PARAMETERS).items():
            frozen = "" if parameter is None or parameter.requires_grad else ", requires_grad=False"
            found[name] = (
                "None" if parameter is None else f"torch.nn.Parameter({weights.weight(parameter, self._names)}{frozen})"
            )
        for name, buffer in getattr(module, torch_compat.BUFFERS).items():
            is_saved = name not in getattr(module, torch_compat.NON_PERSISTENT_BUFFERS)
            if is_saved or self._is_read(module, name):
                found[name] = "None" if buffer is None else self._buffer(module, name, is_saved)
        for name, child in getattr(module, torch_compat.CHILDREN).items():
            if child is None or child.state_dict() or self._is_read(module, name) or not is_name(name):
                found[name] = "None" if child is None else child
                if child is not None:
                    self._collect(child, set())

    def _is_read(self, module: torch.nn.Module, name: str) -> bool:
        """Whether code may read the attribute. torch's own code is not copied, so all of its attributes count."""
        wanted = self._source.wanted
        torchs = [kind for kind in type(module).__mro__ if origin_of(kind) == "standard"]
        is_torchs = any(issubclass(kind, torch.nn.Module) and kind is not torch.nn.Module for kind in torchs)
        keeps_all = wanted.computes_names or self._weights_only or self._source.simplifier.keeps_decorators
        return wanted.has(name) or is_torchs or keeps_all

    def _plain(self, module: torch.nn.Module, skipped: set[str]) -> Iterator[tuple[str, str]]:
        for name, value in () if self._weights_only else plain_attributes(module).items():
            if name in skipped or not self._is_read(module, name):
                continue
            try:
                yield name, self._value(module, name, value)
            except NoSource:
                if self._source.wanted.of("self", name):
                    raise

    def _value(self, module: torch.nn.Module, name: str, value: Any) -> str:
        if inspect.ismethod(value) and value.__self__ is module:
            self._source.found.names.add(value.__name__)
            return f"self.{value.__name__}"
        if isinstance(value, torch.Tensor):
            return self._source.fixed.expression(value, name, self._names)
        return self.argument(value if self._source.simplifier.keeps_decorators else self._reduced(value, name))

    def _reduced(self, value: Any, holder: str) -> object:
        """Replaces an object of which only values are read, such as a config, by a namespace of those."""
        is_container = hasattr(value, "__getitem__") or isinstance(value, torch.nn.Module)
        if nested.is_leaf(value) or callable(value) or is_container or not hasattr(value, "__dict__"):
            return value
        read: dict[str, Any] = {}
        for name in sorted(self._source.wanted.read_from(holder)):
            with contextlib.suppress(Exception):
                read |= {} if name.startswith("__") else {name: getattr(value, name)}
        methods = {name for name, found in read.items() if inspect.ismethod(found)}
        if any(self._source.wanted.of(holder, name) for name in methods):
            return value
        return SimpleNamespace(**{name: self._reduced(read[name], name) for name in read if name not in methods})

    def _buffer(self, module: torch.nn.Module, name: str, is_saved: bool) -> str:
        buffer, fixed = module.get_buffer(name), self._source.fixed
        if name in RUNNING_STATISTICS:
            text = weights.weight(getattr(torch, f"{RUNNING_STATISTICS[name]}_like")(buffer), self._names)
        elif is_saved and not fixed.policy.is_fixed(module, name):
            text = weights.weight(buffer, self._names)
        else:
            text = fixed.expression(buffer, name, self._names)
        return f"torch.nn.Buffer({text}{'' if is_saved else ', persistent=False'})"

    def _torch_call(self, module: torch.nn.Module) -> str | None:
        """Writes one of torch's own modules as a call of its constructor, if that rebuilds it."""
        if module not in self._calls:
            self._calls[module], dtype = None, floating_type(module)
            is_plain = origin_of(type(module)) == "standard" and dtype and not self._weights_only
            if is_plain and (arguments := constructor_arguments(module)) is not None:
                given = ", ".join(f"{name}={self.argument(value)}" for name, value in arguments.items())
                cast = f".to({dtype})" if dtype != torch.float32 else ""
                self._calls[module] = f"{self._source.expression(type(module))}({given}){cast}"
        return self._calls[module]

    def _fingerprint(self, value: "str | torch.nn.Module") -> object:
        if isinstance(value, str):
            return value
        held = self._attributes.get(value, {})
        return type(value), self._calls.get(value), [(name, self._fingerprint(held[name])) for name in held]

    def _text(self, module: "str | torch.nn.Module") -> str:
        if isinstance(module, str):
            return module
        if call := self._torch_call(module):
            return call
        kind, held = torch.nn.Module if self._weights_only else type(module), self._attributes[module]
        name = self._source.expression(kind)
        if kind in (torch.nn.Sequential, torch.nn.ModuleList) and list(held) == list(map(str, range(len(held)))):
            children = sequence(list(map(self._text, held.values())))
            return f"{name}({children})" if kind is torch.nn.ModuleList else f"{name}(*{children})"
        sizes, varying = ([], None) if origin_of(kind) == "standard" else self._constructor(kind)
        given = keywords({own: self._text(held[own]) for own in (held if varying is None else varying)})
        if varying is None:
            self._source.add(ASSEMBLED)
            return f"assembled({', '.join([name, *given])})"
        return f"{name}({', '.join([*sizes, *given])})"

    def _constructor(self, kind: type) -> tuple[list[str], list[str] | None]:
        """Writes a class's constructor, if one fits all instances. Gives the sizes and attributes that it takes."""
        if kind not in self._parameters:
            first, *others = (self._attributes[module] for module in self._instances[kind])
            self._parameters[kind] = [], None
            if all(other.keys() == first.keys() for other in others):
                own = {name: self._fingerprint(value) for name, value in first.items()}
                varying = [name for name in first if any(self._fingerprint(rest[name]) != own[name] for rest in others)]
                if all(map(is_name, varying)):
                    lines = [assignment(name, name if name in varying else self._text(first[name])) for name in first]
                    written, sizes = self._source.module_class(kind), self.sizes_in(lines)
                    if lines or written.bases != ["torch.nn.Module"]:
                        written.members.insert(0, constructor([*sizes, *varying], lines, written.bases))
                    self._parameters[kind] = sizes, varying
        return self._parameters[kind]

    def sizes_in(self, lines: Sequence[str]) -> list[str]:
        return [name for name in self._names.values() if re.search(rf"\b{name}\b", "\n".join(lines))]

    def _adjustments(self) -> Iterator[str]:
        """Writes what children's constructors do not: which weights are shared, and which are frozen."""
        first_paths: dict[int, str] = {}
        for path, parameter in self._root.named_parameters(remove_duplicate=False):
            owner, _, name = path.rpartition(".")
            if (first := first_paths.setdefault(id(parameter), path)) != path:
                yield assignment(name, reached(first), reached(owner))
            elif not parameter.requires_grad and self._root.get_submodule(owner) not in self._attributes:
                yield f"{reached(path)}.requires_grad_(False)"


def mode_method(root: torch.nn.Module) -> list[str]:
    """Writes a `train` that keeps each child whose mode differs from its parent's in that mode."""
    lines = []
    for path, module in root.named_modules():
        if path and module.training != root.get_submodule(path.rpartition(".")[0]).training:
            lines.append(f"{reached(path)}.{'train' if module.training else 'eval'}()")
    return [method("train", ["mode=True"], ["super().train(mode)", *lines, "return self"])] if lines else []


def reached(path: str) -> str:
    """Writes the expression for a child or a tensor of `self`."""
    text = "self"
    for step in filter(None, path.split(".")):
        text = f"{text}.{step}" if is_name(step) else f"getattr({text}, {step!r})"
    return text


def assignment(name: str, text: str, owner: str = "self") -> str:
    return f"{owner}.{name} = {text}" if is_name(name) else f"setattr({owner}, {name!r}, {text})"


def constructor(arguments: Sequence[str], lines: Sequence[str], bases: Sequence[str]) -> str:
    first = "super().__init__()" if list(bases) == ["torch.nn.Module"] else "torch.nn.Module.__init__(self)"
    return method("__init__", arguments, [first, *lines])


def method(name: str, arguments: Sequence[str], lines: Sequence[str]) -> str:
    return f"def {name}({', '.join(['self', *arguments])}):\n" + textwrap.indent("\n".join(lines), "    ")
