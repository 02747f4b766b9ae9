"""Finds the arguments with which a module's own constructor builds one like it."""

import ast
import contextlib
import inspect
import itertools
from typing import Any

import torch

from kernelkiln.tasks.capture.functions import NoSource, function_definition, origin_of

MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))
# Sizes that a module does not keep are tried from its tensors' shapes, in at most this many combinations.
MAX_GUESSES = 27


def plain_attributes(module: torch.nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in MODULE_INTERNALS}


def floating_type(module: torch.nn.Module) -> torch.dtype | None:
    """Gives the dtype of a module's floating-point tensors, or None if it mixes several."""
    held = (*module.parameters(), *module.buffers())
    found = {tensor.dtype for tensor in held if tensor.is_floating_point()} or {torch.float32}
    return found.pop() if len(found) == 1 else None


def constructor_arguments(module: torch.nn.Module) -> dict[str, Any] | None:
    """Reads the arguments from the module's attributes and shapes. Gives None unless they rebuild the module."""
    parameters, kept_as = dict(inspect.signature(type(module)).parameters), _attribute_names(type(module))
    if type(module) in (torch.nn.LSTM, torch.nn.GRU):  # they pass their arguments on, after the mode
        parameters = dict(list(inspect.signature(torch.nn.RNNBase).parameters.items())[1:])
    sizes = sorted({size for tensor in (*module.parameters(), *module.buffers()) for size in tensor.shape})
    choices: dict[str, list[Any]] = {}
    for name, parameter in parameters.items():
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            value = getattr(module, kept_as.get(name, name), parameter.default)
            if isinstance(parameter.default, bool) and (value is None or isinstance(value, torch.Tensor)):
                value = value is not None  # the argument bias=True becomes a tensor attribute
            if isinstance(value, torch.Tensor | torch.nn.Module):
                return None
            choices[name] = list(sizes) if value is parameter.empty else [value]
    for values in itertools.islice(itertools.product(*choices.values()), MAX_GUESSES):
        arguments = dict(zip(choices, values, strict=True))
        while arguments and repr(arguments[last := list(arguments)[-1]]) == repr(parameters[last].default):
            del arguments[last]
        with contextlib.suppress(Exception), torch.device("meta"):
            if _structure(type(module)(**arguments)) == _structure(module):
                return arguments
    return None


def constructed_buffers(module: torch.nn.Module) -> set[str]:
    """Names the buffers that still are what the constructor makes of numbers alone, whatever the seed."""
    arguments = constructor_arguments(module)
    if arguments is None or not all(isinstance(value, int | float | tuple | None) for value in arguments.values()):
        return set()
    with contextlib.suppress(Exception), torch.device("cpu"):
        builds = [dict(type(module)(**arguments).named_buffers()) for _ in range(2)]
        return {
            name
            for name, own in module.named_buffers()
            if all(torch.equal(built[name].to(own.dtype), own.cpu()) for built in builds)
        }
    return set()


def _attribute_names(kind: type) -> dict[str, str]:
    """For each argument that the constructor keeps as it is, as in `self.epsilon = eps`, gives the attribute."""
    found = {}
    constructor = inspect.unwrap(inspect.getattr_static(kind, "__init__"))
    if origin_of(kind) != "standard" and inspect.isfunction(constructor):
        with contextlib.suppress(NoSource):
            for node in function_definition(constructor).tree.body:
                match node:
                    case ast.Assign([ast.Attribute(ast.Name("self"), attribute)], ast.Name(argument)):
                        found[argument] = attribute
    return found


def _structure(module: torch.nn.Module) -> object:
    def plain(inner: torch.nn.Module) -> dict[str, str]:
        is_torchs = origin_of(type(inner)) == "standard"  # whose private attributes follow from the others
        held = {name: value for name, value in plain_attributes(inner).items() if not (is_torchs and name[0] == "_")}
        return {name: repr(getattr(value, "shape", value)) for name, value in held.items()}

    held = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
    shapes = {name: (tensor.shape, tensor.is_floating_point() or tensor.dtype) for name, tensor in held}
    return shapes, [(name, type(inner), plain(inner)) for name, inner in module.named_modules(remove_duplicate=False)]
