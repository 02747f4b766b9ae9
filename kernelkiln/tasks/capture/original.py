"""Holds the user's function or module with its example calls, and runs copies of them, so that neither is changed."""

import contextlib
import copy
import inspect
import keyword
import random
import types
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from kernelkiln.errors import InputError
from kernelkiln.runtime import torch_compat
from kernelkiln.runtime.call_structure import StructureError
from kernelkiln.runtime.module_tensors import named_tensors
from kernelkiln.runtime.strides import clone_with_strides
from kernelkiln.tasks.capture import nested
from kernelkiln.tasks.capture.functions import scope_of, unwrapped
from kernelkiln.tasks.source import unused_name

Arguments = dict[str, Any]
Convert = Callable[[torch.Tensor], torch.Tensor]


class FunctionModule(torch.nn.Module):
    """Makes a module of a function. The modules and tensors that the function refers to become its state."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        scope = scope_of(function) if inspect.isfunction(function) else {}
        held = {name: value for name, value in scope.items() if isinstance(value, torch.nn.Module | torch.Tensor)}
        held = {name: value for name, value in held.items() if not inspect.isfunction(unwrapped(value))}
        self.kiln_function, self.kiln_held = [function], tuple(held)
        for name, value in held.items():
            if isinstance(value, torch.nn.Module | torch.nn.Parameter):
                setattr(self, name, value)
            elif value.requires_grad:
                setattr(self, name, torch.nn.Parameter(value.detach()))
            else:
                self.register_buffer(name, value, persistent=False)
        self.training = any(child.training for child in self.children())

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        function: Any = self.kiln_function[0]
        if held := {name: getattr(self, name) for name in self.kiln_held}:
            code, cells = function.__code__, zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
            closure = tuple(types.CellType(held[name]) if name in held else cell for name, cell in cells)
            bound = types.FunctionType(code, function.__globals__ | held, None, function.__defaults__, closure)
            bound.__kwdefaults__, function = function.__kwdefaults__, bound
        return function(*args, **kwargs)


@dataclass
class Original:
    """What a task is made from. Every example has the same argument names, and the first `positional` go in order."""

    module: torch.nn.Module
    examples: list[Arguments]
    positional: int
    autocast: torch.dtype | None
    backward: bool

    @cached_property
    def main(self) -> int:
        """The number of the largest example, which shows the most about its inputs' structure."""
        sizes = [sum(tensor.numel() for tensor in nested.tensors_in(example).values()) for example in self.examples]
        return sizes.index(max(sizes))

    @cached_property
    def device(self) -> torch.device:
        held = [*nested.tensors_in(self.examples[0]).values(), *self.module.parameters()]
        return next((tensor.device for tensor in held if tensor.device.type != "cpu"), torch.device("cpu"))

    @property
    def has_hooks(self) -> bool:
        return any(getattr(inner, table) for inner in self.module.modules() for table in torch_compat.HOOKS)

    def call(self, module: torch.nn.Module, arguments: Arguments, device: torch.device | None = None) -> Any:
        """Calls this module, or one like it, under the task's autocast and always from the same random state."""
        device, values = device or self.device, list(arguments.items())
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.backward))
            if self.autocast and device.type != "meta":
                stack.enter_context(torch.autocast(device.type, self.autocast))
            random.seed(0)
            torch.default_generator.manual_seed(0)
            if device.type == "cuda":
                torch.cuda.default_generators[device.index].manual_seed(0)
            return module(*(value for _, value in values[: self.positional]), **dict(values[self.positional :]))

    @contextlib.contextmanager
    def isolated(self) -> Iterator[None]:
        """Suspends the caller's autocast, inference mode and default dtype, and restores its random state."""
        with contextlib.ExitStack() as stack:
            stack.callback(random.setstate, random.getstate())
            stack.enter_context(torch.random.fork_rng([self.device.index] if self.device.type == "cuda" else []))
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float32)
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            for kind in {"cpu", self.device.type}:
                stack.enter_context(torch.autocast(kind, enabled=False))
            yield


def cloned(tensor: torch.Tensor) -> torch.Tensor:
    return clone_with_strides(tensor.detach()) if tensor.layout == torch.strided else tensor.detach().clone()


def copy_arguments(arguments: Arguments) -> Arguments:
    return nested.rebuilt(arguments, lambda _, leaf: cloned(leaf) if isinstance(leaf, torch.Tensor) else leaf)


def copy_module(module: torch.nn.Module, convert: Convert = cloned) -> torch.nn.Module:
    """Copies a module with `convert` applied to its tensors. What cannot be copied, such as a lock, is shared."""
    memo: dict[int, Any] = {}
    for tensor in named_tensors(module).values():
        made = convert(tensor)
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        memo[id(tensor)] = torch.nn.Parameter(made, tensor.requires_grad) if is_parameter else made
    with contextlib.suppress(Exception):
        return copy.deepcopy(module, dict(memo))
    for inner in reversed(list(module.modules())):
        for value in vars(inner).values():
            try:
                copy.deepcopy(value, dict(memo))
            except Exception:
                memo[id(value)] = value
    return copy.deepcopy(module, memo)


def as_module(reference: Any) -> torch.nn.Module:
    if inspect.isclass(reference) or not callable(reference):
        raise InputError("Give a function, or an instance of an nn.Module.")
    reference = getattr(reference, torch_compat.COMPILED_MODULE, reference)
    if inspect.ismethod(reference) and isinstance(owner := reference.__self__, torch.nn.Module):
        if reference.__name__ in ("forward", "__call__"):
            return owner
        module = copy.copy(owner)
        members = {"forward": reference.__func__, "__module__": type(owner).__module__}
        module.__class__ = type(type(owner).__name__, (type(owner),), members)
        for name, value in vars(owner).items():
            if inspect.ismethod(value) and value.__self__ is owner:
                vars(module)[name] = types.MethodType(value.__func__, module)
        return module
    is_module = isinstance(reference, torch.nn.Module) and not inspect.isfunction(unwrapped(reference))
    if is_module and any(tensor.is_meta for tensor in named_tensors(reference).values()):
        raise InputError("The module's weights are on the meta device, so it cannot be run. Give it values.")
    if is_module:
        return reference  # type: ignore[no-any-return]
    return FunctionModule(unwrapped(reference) if isinstance(reference, torch.nn.Module) else reference)


def parameters_of(module: torch.nn.Module) -> list[inspect.Parameter]:
    with contextlib.suppress(ValueError, TypeError):  # a function of torch's C++ has no signature
        function = module.kiln_function[0] if isinstance(module, FunctionModule) else module.forward
        return list(inspect.signature(function).parameters.values())
    return []


def named_examples(
    module: torch.nn.Module, examples: Sequence[object], kwargs: Mapping[str, Any]
) -> tuple[list[Arguments], int]:
    """Names the arguments of each example as the first's are named, and says how many go by position."""
    named, positional = list[Arguments](), 0
    for number, example in enumerate(examples):
        if not isinstance(example, torch.Tensor | list | tuple | Mapping):
            raise InputError("example_inputs must be a tensor, a list of arguments, or a dict of them by name.")
        values = [example] if isinstance(example, torch.Tensor) else [] if isinstance(example, Mapping) else example
        arguments = dict(zip(_argument_names(module, len(values)), values, strict=True))
        for name, value in (*(example.items() if isinstance(example, Mapping) else ()), *kwargs.items()):
            if not (isinstance(name, str) and name.isidentifier()) or keyword.iskeyword(name):
                raise InputError(f"{name!r} cannot be the name of an argument.")
            if name in arguments and not number:
                raise InputError(f"The argument {name} is given twice.")
            arguments.setdefault(name, value)
        positional = positional if number else len(values)
        if named and arguments.keys() != named[0].keys():
            raise InputError(f"Example {number + 1} has the arguments {list(arguments)}, not {list(named[0])}.")
        named.append({name: arguments[name] for name in named[0]} if named else arguments)
    _check_examples(named)
    return named, positional


def _argument_names(module: torch.nn.Module, count: int) -> list[str]:
    own = [found.name for found in parameters_of(module) if found.kind <= found.POSITIONAL_OR_KEYWORD]
    names = [own[index] if index < len(own) else f"x{index if count > 1 else ''}" for index in range(count)]
    if not isinstance(module, FunctionModule):
        return names
    return [unused_name("x" if name == "input" and "x" not in names else name, {"self", "torch"}) for name in names]


def _check_examples(examples: list[Arguments]) -> None:
    try:
        first, *others = map(nested.leaves, examples)
    except StructureError as error:
        raise InputError(f"The example input {error}") from None
    if not any(isinstance(leaf, torch.Tensor) for leaf in first.values()):
        raise InputError("example_inputs must have a tensor among them.")
    for number, found in enumerate((first, *others), start=1):
        for location in sorted(found.keys() ^ first.keys()):
            raise InputError(f"Only one of examples 1 and {number} has {''.join(location)}. Make a task of each.")
        for location, leaf in found.items():
            if isinstance(leaf, torch.Tensor) and (leaf.layout != torch.strided or leaf.is_meta or leaf.is_nested):
                raise InputError(f"The example input {''.join(location)} must be a dense tensor with values.")
            if (kind := _kind(leaf)) != (wanted := _kind(first[location])):
                difference = f"{''.join(location)} is {wanted} in example 1, and {kind} in example {number}"
                raise InputError(f"{difference}. Make a task of each.")


def _kind(leaf: object) -> str:
    """Says what must be the same in every example. Sizes, numbers and strings may differ."""
    if isinstance(leaf, torch.Tensor):
        return f"a {leaf.ndim}-D tensor of {leaf.dtype}"
    return f"of type {type(leaf).__name__}" if type(leaf) in (bool, int, float, str) else repr(leaf)
