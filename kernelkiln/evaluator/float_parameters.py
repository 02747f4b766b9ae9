"""Reads and overrides the float arguments, such as an epsilon, that a task gives its constructor and its `forward`."""

import inspect
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from kernelkiln.evaluator.faults import Fault
from kernelkiln.tasks.text import suggest


def float_arguments(module: ModuleType) -> dict[str, float]:
    """Gives the floats by their parameters' names: the constructor's, defaults included, and those of `get_inputs`."""
    given = _init_arguments(module) | _by_name(module.Model.forward, module.get_inputs())
    return {name: value for name, value in given.items() if type(value) is float}


def override(module: ModuleType, floats: Mapping[str, float]) -> None:
    """Has the module's `get_init_inputs` and `get_inputs` give these values to the parameters of these names."""
    init, get_inputs = _init_arguments(module), module.get_inputs
    if places := [place for place, name in enumerate(init) if name in floats]:
        given, count = module.get_init_inputs, max(places) + 1

        def get_init_inputs() -> list[Any]:
            values = given()
            values += list(init.values())[len(values) : count]
            return _replaced(list(init), values, floats)

        vars(module)["get_init_inputs"] = get_init_inputs

    def with_floats() -> object:
        named = _by_name(module.Model.forward, values := get_inputs())
        known = [name for name, value in (init | named).items() if type(value) is float]
        for name in sorted(floats.keys() - known):
            reason = f"float_ranges names {name}, which is no float that the constructor or forward gets"
            raise Fault("bad_task", f"{reason}.{suggest(name, known)}")
        if isinstance(values, Mapping):
            return dict(zip(values, _replaced(list(values), list(values.values()), floats), strict=True))
        return _replaced(list(named), list(values), floats)

    vars(module)["get_inputs"] = with_floats


def _replaced(names: list[str], values: list[Any], floats: Mapping[str, float]) -> list[Any]:
    named = zip(names, values, strict=False)
    return [
        *(floats.get(name, value) if type(value) is float else value for name, value in named),
        *values[len(names) :],
    ]


def _positional(method: Callable[..., object]) -> list[inspect.Parameter]:
    parameters = list(inspect.signature(method).parameters.values())[1:]
    return [parameter for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]


def _init_arguments(module: ModuleType) -> dict[str, Any]:
    defaults = {parameter.name: parameter.default for parameter in _positional(module.Model.__init__)}
    return defaults | _by_name(module.Model.__init__, module.get_init_inputs())


def _by_name(method: Callable[..., object], values: Any) -> dict[str, Any]:
    if isinstance(values, Mapping):
        return dict(values)
    return {parameter.name: value for parameter, value in zip(_positional(method), values, strict=False)}
