from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from kernelkiln.cli.output import say, say_json
from kernelkiln.errors import InputError
from kernelkiln.records import Task, TaskFacts
from kernelkiln.runs.terminal import table
from kernelkiln.tasks.task_reader import BUILTIN, find_tasks, task_name


def command(
    paths: Annotated[
        list[str] | None, Argument(metavar="[PATH...]", help="Tasks, or folders of them. Default: the built-in ones.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="One line of JSON a task.")] = False,
) -> None:
    """List tasks with their shapes, and say what is wrong with any."""
    from kernelkiln.evaluator import Evaluator, Refusal
    from kernelkiln.evaluator.pairs import read_and_inspect

    found = [task for path in paths or [str(BUILTIN)] for task in find_tasks(Path(path))]
    any_failed = False
    with Evaluator() as evaluator:
        for path in found:
            data: dict[str, Any] = {"name": task_name(path), "error": None, "description": "", "shapes": []}
            data["ranges"] = {}
            try:
                data |= _task_data(*read_and_inspect(evaluator, path))
            except Refusal as refusal:
                data["error"], any_failed = refusal.reason, True
            if as_json:
                say_json(data)
            else:
                say(_task_text(data))
    if any_failed:
        raise Exit(InputError.exit_status)


def _task_data(task: Task, facts: TaskFacts) -> dict[str, Any]:
    shapes = [
        {
            **shape.model_dump(),
            "inputs": list(map(str, found.inputs)),
            "outputs": list(map(str, found.outputs)),
            "bytes": found.bytes_moved,
            "flops": found.flops,
            "precision": found.result_precision,
        }
        for shape, found in zip(task.shapes, facts.shapes.values(), strict=True)
    ]
    return {"description": task.description, "shapes": shapes, **task.model_dump(include={"ranges"})}


def _task_text(data: dict[str, Any]) -> str:
    if data["error"]:
        return f"{data['name']}: cannot be used. {data['error']}\n"
    rows = [
        {
            "shape": shape["name"],
            "weight": f"{shape['weight']:g}",
            "MB moved": f"{shape['bytes'] / 1e6:.2f}",
            "signature": f"{', '.join(shape['inputs'])} -> {', '.join(shape['outputs'])}",
        }
        for shape in data["shapes"]
    ]
    ranges = "".join(f"  {name} from {found['min']} to {found['max']}\n" for name, found in data["ranges"].items())
    return f"{data['name']}  {data['description']}".rstrip() + f"\n{table(rows)}\n{ranges}"
