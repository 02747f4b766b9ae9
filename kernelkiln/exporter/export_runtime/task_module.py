"""Runs a task's file in an exported package, and finds its classes, which have other names there than in the judge."""

import builtins
import importlib
import operator
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from kernelkiln.exporter.export_runtime.spec import OperationSpec
from kernelkiln.runtime.call_structure import Resolver
from kernelkiln.tasks.sizing import with_sizes

JUDGED_NAME = "kernelkiln_task"
# The modules that were beside the task's file lie in this folder.
FILES_FOLDER = "task_files"


def resolver(spec: OperationSpec, reference: ModuleType) -> Resolver:
    """Gives the function that finds a class or a function by the name that it had in the judge."""

    def resolve(name: str) -> Any:
        module, _, inside = name.partition(":")
        if module == JUDGED_NAME:
            module = reference.__name__
        elif module.partition(".")[0] in spec.neighbours:
            module = f"{reference.__package__}.{FILES_FOLDER}.{module}"
        found: Any = reference if module == reference.__name__ else importlib.import_module(module)
        return operator.attrgetter(inside)(found)

    return resolve


def builtins_with_task(names: Mapping[str, Any]) -> dict[str, Any]:
    """Gives builtins under which a launcher imports a task with these globals, as the judge's had other sizes."""
    task = ModuleType(names["__name__"])
    vars(task).update(names)

    def importing(name: str, scope: Any = None, local: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if level and name == "reference":
            return task
        if level and not name and tuple(fromlist) == ("reference",):
            return SimpleNamespace(reference=task)
        return __import__(name, scope, local, fromlist, level)

    return vars(builtins) | {"__import__": importing}


def run_task_file(reference: ModuleType, sizes: Mapping[str, Any]) -> dict[str, Any]:
    """Runs the task's file and its neighbours anew, with these sizes in place of its own, and gives its globals."""
    file, package = str(reference.__file__), f"{reference.__package__}.{FILES_FOLDER}"
    names = {"__name__": reference.__name__, "__file__": file, "__package__": reference.__package__}

    def take_neighbours() -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if f"{name}.".startswith(f"{package}.")}

    loaded = take_neighbours()
    try:
        exec(compile(with_sizes(Path(file).read_text(encoding="utf-8"), sizes), file, "exec"), names)
    finally:
        take_neighbours()
        sys.modules.update(loaded)
        if package in loaded:
            vars(sys.modules[str(reference.__package__)])[FILES_FOLDER] = loaded[package]
    return names
