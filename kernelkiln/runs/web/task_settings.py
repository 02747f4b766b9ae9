"""A stored task's settings as the task.toml that reads back as the same task."""

import json

from kernelkiln.records import Task

# The rest is in task.py, in the shapes' own tables, or an option of the command.
FIELDS = {"description", "dtype", "tf32", "tolerance", "training", "domains", "ranges"}


def task_toml(task: Task) -> str | None:
    """None if a shape sets anything but whole numbers from 0, as tasks of other formats can and a task.toml cannot."""
    shapes = task.as_requested.forward_shapes
    sizes = [size for shape in shapes for size in shape.sizes.values()]
    numbers = (number for size in sizes for number in (size if isinstance(size, tuple) else [size]))
    if not all(type(number) is int and number >= 0 for number in numbers):
        return None
    settings = task.as_requested.model_dump(include=FIELDS, exclude_defaults=True)
    lines = [f"{key} = {_value(value)}" for key, value in settings.items()] + ["backward = true"] * task.backward
    for shape in shapes:
        lines += ["", f"[shapes.{_value(shape.name)}]", f"sizes = {_value(shape.sizes)}", f"weight = {shape.weight!r}"]
    return "\n".join([*lines, ""])


def _value(value: object) -> str:
    """TOML writes strings, numbers and lists as JSON does, but for the character DEL."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_value(key)} = {_value(inner)}" for key, inner in value.items()) + " }"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")
