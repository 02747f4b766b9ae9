"""A KernelBench file, alone or as the task.py of a folder with a task.toml."""

from pathlib import Path
from typing import Annotated

from pydantic import Field, StrictBool, StrictInt

from kernelkiln.errors import InputError
from kernelkiln.records import Domain, DType, Record, Shape, SizeRange, Task, Tolerance
from kernelkiln.tasks.source import parse_task, size_names
from kernelkiln.tasks.text import read_code, read_toml, suggest, validate

TASK_FILE, SETTINGS_FILE = "task.py", "task.toml"

_Count = Annotated[StrictInt, Field(ge=0, lt=2**63)]


class _ShapeTable(Record):
    sizes: dict[str, _Count | tuple[_Count, ...]] = {}
    weight: float = Field(default=1, ge=0, allow_inf_nan=False)


class _TaskFile(Record):
    description: str = ""
    shapes: dict[str, _ShapeTable] = {}
    domains: dict[str, Domain] = {}
    ranges: dict[str, SizeRange] = {}
    dtype: DType | None = None
    tf32: StrictBool | None = None
    tolerance: Tolerance | None = None
    training: StrictBool = False
    backward: StrictBool = False


def read(file: Path, name: str) -> Task:
    source = read_code(file)
    known_sizes = size_names(parse_task(source, file))
    toml = file.with_name(SETTINGS_FILE)
    if file.name != TASK_FILE or not toml.is_file():
        return Task(name=name, source=source)

    spec = validate(_TaskFile, read_toml(toml), toml)
    uses = {f"shape {shape} sets": table.sizes.keys() for shape, table in spec.shapes.items()}
    for use, sizes in (uses | {"ranges names": spec.ranges.keys()}).items():
        for size in sorted(sizes - known_sizes):
            raise InputError(f"{toml}: {use} {size}, which task.py does not define.{suggest(size, known_sizes)}")
    tables = spec.shapes or {"default": _ShapeTable()}
    if not any(table.weight for table in tables.values()):
        raise InputError(f"{toml}: every shape has weight 0, so nothing would be timed.")
    return Task(
        name=name,
        source=source,
        description=spec.description.strip(),
        shapes=tuple(Shape(name=shape, **table.model_dump()) for shape, table in tables.items()),
        **spec.model_dump(exclude={"description", "shapes", "backward"}),
    ).with_backward(spec.backward)
