"""Reads a task in KernelBench's format with its task.toml, and writes a task's settings back as TOML."""

import ast
import re
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field, StrictBool, StrictInt

from kernelkiln.errors import InputError
from kernelkiln.records import AutocastType, Domain, DType, FloatRange, Record, Shape, Size, SizeRange, Task, Tolerance
from kernelkiln.tasks.source import parse_task, size_names
from kernelkiln.tasks.task_files import with_files
from kernelkiln.tasks.text import read_code, read_toml, suggest, toml_string, validate

TASK_FILE, SETTINGS_FILE = "task.py", "task.toml"

# TOML's integers, and torch's sizes, have 64 bits and a sign.
MAX_COUNT = 2**63
_Count = Annotated[StrictInt, Field(ge=0, lt=MAX_COUNT)]


def _literal(text: object) -> object:
    try:
        return ast.literal_eval(text if isinstance(text, str) else "")
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise ValueError('it must be a Python literal in quotes, such as "1e-5" or "None"') from None


class _ShapeTable(Record):
    sizes: dict[str, _Count | tuple[_Count, ...]] = {}
    literals: dict[str, Annotated[Size, BeforeValidator(_literal)]] = {}
    weight: float = Field(default=1, ge=0, allow_inf_nan=False)


class TaskSettings(Record):
    """The schema of task.toml."""

    description: str = ""
    shapes: dict[str, _ShapeTable] = {}
    domains: dict[str, Domain] = {}
    ranges: dict[str, SizeRange] = {}
    float_ranges: dict[str, FloatRange] = {}
    fixed_sizes: StrictBool = False
    dtype: DType | None = None
    tf32: StrictBool | None = None
    tolerance: Tolerance | None = None
    training: StrictBool = False
    autocast: AutocastType | None = None
    backward: StrictBool = False


def read(file: Path, name: str, toml: Path | None, baselines: dict[str, str]) -> Task:
    task = with_files(Task(name=name, source=read_code(file), baselines=baselines), file)
    known_sizes = size_names(parse_task(task.source, file, task.files.values()))
    if not toml:
        return task

    spec = validate(TaskSettings, read_toml(toml), toml)
    uses = {f"shape {shape} sets": table.sizes.keys() | table.literals.keys() for shape, table in spec.shapes.items()}
    for use, sizes in (uses | {"ranges names": set(spec.ranges)}).items():
        for size in sorted(sizes - known_sizes):
            raise InputError(f"{toml}: {use} {size}, which {file.name} does not define.{suggest(size, known_sizes)}")
    if spec.fixed_sizes and (spec.ranges or spec.float_ranges):
        raise InputError(f"{toml}: fixed_sizes says that the task has no ranges, and it has some. Remove one of them.")
    tables = spec.shapes or {"default": _ShapeTable()}
    if not any(table.weight for table in tables.values()):
        raise InputError(f"{toml}: every shape has weight 0, so nothing would be timed.")
    return Task(
        **task.model_dump(exclude_defaults=True),
        description=spec.description.strip(),
        shapes=tuple(
            Shape(name=shape, sizes=table.literals | table.sizes, weight=table.weight)
            for shape, table in tables.items()
        ),
        **spec.model_dump(exclude={"description", "shapes", "backward"}),
    ).with_backward(spec.backward)


def settings_text(task: Task) -> str:
    """Writes the task.toml from which `read` gives this task's settings back. It is empty if all are the defaults."""
    values = task.model_dump(include=set(TaskSettings.model_fields) - {"shapes"}, exclude_defaults=True)
    values |= {"backward": True} if task.backward else {}
    lines = [f"{key} = {_toml(value)}" for key, value in values.items()]
    for shape in task.forward_shapes if task.forward_shapes != Task.model_fields["shapes"].default else ():
        sizes = {name: size for name, size in shape.sizes.items() if _is_count(size)}
        literals = {name: repr(size) for name, size in shape.sizes.items() if name not in sizes}
        lines += ["", f"[shapes.{_key(shape.name)}]", f"sizes = {_toml(sizes)}", f"weight = {shape.weight!r}"]
        lines += [f"literals = {_toml(literals)}"] if literals else []
    return "".join(f"{line}\n" for line in lines).lstrip()


def _is_count(size: object) -> bool:
    return all(type(own) is int and 0 <= own < MAX_COUNT for own in (size if isinstance(size, tuple) else [size]))


def _key(name: str) -> str:
    return name if re.fullmatch(r"[\w-]+", name, re.ASCII) else toml_string(name)


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f" {_key(key)} = {_toml(own)}" for key, own in value.items()) + " }"
    if isinstance(value, tuple):
        return f"[{', '.join(map(_toml, value))}]"
    return toml_string(value) if isinstance(value, str) else repr(value).lower()
