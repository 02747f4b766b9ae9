"""Reads a task from a KernelBench file, a task folder or a built-in name."""

from pathlib import Path
from typing import Annotated

from pydantic import Field, StrictBool, StrictInt

from kernelkiln.errors import InputError
from kernelkiln.records import Domain, Record, Seed, Shape, SizeRange, Task, Tolerance
from kernelkiln.tasks.kernel_reader import FILE_SUFFIXES, read_seed
from kernelkiln.tasks.source import parse_task, size_names
from kernelkiln.tasks.text import read_text, read_toml, suggest, validate

BUILTIN = Path(__file__).with_name("builtin")


class _ShapeTable(Record):
    sizes: dict[str, Annotated[StrictInt, Field(ge=0)]] = {}
    weight: float = Field(default=1, ge=0, allow_inf_nan=False)


class _TaskFile(Record):
    description: str = ""
    shapes: dict[str, _ShapeTable] = {}
    domains: dict[str, Domain] = {}
    ranges: dict[str, SizeRange] = {}
    tf32: StrictBool | None = None
    tolerance: Tolerance | None = None
    training: StrictBool = False


def builtin_names() -> list[str]:
    return sorted(path.parent.name for path in BUILTIN.glob("*/task.py"))


def locate_task(name: str | Path) -> Path:
    """A task's file or folder. A folder that is no task does not hide the built-in one of its name."""
    path = Path(name)
    if (path / "task.py").is_file() or path.is_file():
        return path.parent if path.name in ("task.py", "task.toml") else path
    if str(name) in builtin_names():
        return BUILTIN / name
    if path.is_dir():
        raise InputError(f"{path} is not a task folder: it has no task.py.")
    raise InputError(f"{name} is neither a file nor a built-in task.{suggest(str(name), builtin_names())}")


def find_tasks(path: Path) -> list[Path]:
    """The task at `path`, or the task files and folders directly inside it."""
    if path.is_dir() and not (path / "task.py").is_file():
        entries = sorted(path.glob("[!._]*"))
        if inside := [entry for entry in entries if entry.suffix == ".py" or (entry / "task.py").is_file()]:
            return inside
    return [locate_task(path)]


def task_name(path: Path) -> str:
    return path.resolve().name if path.is_dir() else path.name.removesuffix(".py")


def read_task(name: str | Path) -> Task:
    path = locate_task(name)
    file = path / "task.py" if path.is_dir() else path
    source = read_text(file)
    known_sizes = size_names(parse_task(source, file))
    toml = path / "task.toml"
    if not toml.is_file():
        return Task(name=task_name(path), source=source)

    spec = validate(_TaskFile, read_toml(toml), toml)
    uses = {f"shape {shape} sets": table.sizes.keys() for shape, table in spec.shapes.items()}
    for use, sizes in (uses | {"ranges names": spec.ranges.keys()}).items():
        for size in sorted(sizes - known_sizes):
            raise InputError(f"{toml}: {use} {size}, which task.py does not define.{suggest(size, known_sizes)}")
    tables = spec.shapes or {"default": _ShapeTable()}
    if not any(table.weight for table in tables.values()):
        raise InputError(f"{toml}: every shape has weight 0, so nothing would be timed.")
    return Task(
        name=task_name(path),
        source=source,
        description=spec.description.strip(),
        shapes=tuple(Shape(name=shape, **table.model_dump()) for shape, table in tables.items()),
        **spec.model_dump(exclude={"description", "shapes"}),
    )


def read_task_seeds(name: str | Path) -> list[Seed]:
    entries = sorted((locate_task(name) / "seeds").glob("[!._]*"))
    return [read_seed(path) for path in entries if path.is_dir() or path.suffix in FILE_SUFFIXES]
