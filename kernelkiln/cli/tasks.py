import os
import shlex
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from kernelkiln.cli.options import BackwardOption, DTypeOption, ScaleOption
from kernelkiln.cli.output import say, say_json, tell
from kernelkiln.errors import InputError
from kernelkiln.records import Task, TaskFacts
from kernelkiln.runs.views.terminal import table
from kernelkiln.tasks.finder import BUILTIN, named_tasks, task_name
from kernelkiln.tasks.task_writer import write_template

if TYPE_CHECKING:
    from kernelkiln.evaluator import Evaluator

MAX_THREADS = 8


def command(
    paths: Annotated[
        list[str] | None, Argument(metavar="[PATH...]", help="Tasks, or folders of them. Default: the built-in ones.")
    ] = None,
    new: Annotated[Path | None, Option(metavar="DIR", help="Write a commented template there.")] = None,
    check: Annotated[bool, Option("--check", help="Also run each reference, as a run does first.")] = False,
    dtype: DTypeOption = None,
    scale: ScaleOption = None,
    backward: BackwardOption = None,
    gpu: Annotated[str | None, Option(metavar="NAME", help="The GPU to fit, if none is here. Default: H100.")] = None,
    as_json: Annotated[bool, Option("--json", help="One line of JSON a task.")] = False,
) -> None:
    """List tasks with their shapes and costs, and say what is wrong with any."""
    if new:
        if paths:
            raise InputError("Give either tasks to list, or --new DIR.")
        write_template(new)
        say(f"Wrote task.py and task.toml in {new}. Edit them, then: kernelkiln tasks {shlex.quote(str(new))}")
        return

    from kernelkiln.evaluator import Evaluator
    from kernelkiln.evaluator.api import task_settings
    from kernelkiln.evaluator.gpu.known_gpus import DEFAULT_GPU, known_gpu

    settings, found = task_settings(dtype=dtype, scale=scale, backward=backward), list[tuple[str, Path]]()
    for path in map(Path, paths or [str(BUILTIN)]):
        try:
            found += named_tasks(path).items()
        except InputError:
            if len(paths or ()) <= 1:
                raise
            found.append((task_name(path), path))  # its line will say why
    any_failed, threads = False, ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_THREADS))
    try:
        with Evaluator(known_gpu(gpu or DEFAULT_GPU), own_tasks=True) as evaluator:
            if check and not evaluator.environment:
                tell("No GPU here: only tasks with a small timed shape are run, on the CPU.")
            listed = threads.map(lambda named: _inspect(evaluator, named[1], settings), found)
            for (name, path), outcome in zip(found, listed, strict=True):
                data: dict[str, Any] = {"name": name, "path": str(path), "error": None, "too_large": None}
                if check and not isinstance(outcome, str):
                    outcome = _checked(evaluator, *outcome)
                if isinstance(outcome, str):
                    data |= {"error": outcome, "description": "", "shapes": [], "ranges": {}}
                    any_failed = True
                else:
                    data |= {"too_large": evaluator.too_large(*outcome), **_task_data(*outcome)}
                say_json(data) if as_json else say(_task_text(data))
    finally:
        threads.shutdown(cancel_futures=True)
    if any_failed:
        raise Exit(InputError.exit_status)


def _inspect(evaluator: "Evaluator", path: Path, settings: dict[str, object]) -> tuple[Task, TaskFacts] | str:
    from kernelkiln.evaluator import Fault
    from kernelkiln.evaluator.api import read_and_inspect

    try:
        return read_and_inspect(evaluator, path, settings, with_neighbours=False)
    except Fault as fault:
        return fault.reason


def _checked(evaluator: "Evaluator", task: Task, facts: TaskFacts) -> tuple[Task, TaskFacts] | str:
    from kernelkiln.evaluator import Fault

    try:
        evaluator.check(task, facts)
    except Fault as fault:
        return fault.reason
    return task, facts


def _task_data(task: Task, facts: TaskFacts) -> dict[str, Any]:
    shapes = [
        {
            **shape.model_dump(),
            "inputs": list(map(str, found.inputs)),
            "outputs": list(map(str, found.outputs)),
            "bytes": found.bytes_moved,
            "flops": found.all_flops,
            "product_flops": found.flops,
            "judging_bytes": found.judging_bytes,
            "precision": found.result_precision,
        }
        for shape, found in zip(task.shapes, facts.shapes.values(), strict=True)
    ]
    return {"description": task.description, "shapes": shapes, **task.model_dump(include={"ranges", "scale"})}


def _task_text(data: dict[str, Any]) -> str:
    if data["error"]:
        return f"{data['name']}: cannot be used. {data['error']}\n"
    rows = [
        {
            "shape": shape["name"],
            "weight": f"{shape['weight']:g}",
            "moves": _amount(shape["bytes"], "B"),
            "computes": _amount(shape["flops"], "FLOP"),
            "signature": f"{', '.join(shape['inputs'])} -> {', '.join(shape['outputs'])}",
        }
        for shape in data["shapes"]
    ]
    remarks = [f"{name} from {found['min']} to {found['max']}" for name, found in data["ranges"].items()]
    below = "".join(f"  {remark}\n" for remark in filter(None, (*remarks, data["too_large"])))
    return f"{data['name']}  {data['description']}".rstrip() + f"\n{table(rows)}\n{below}"


def _amount(count: int, unit: str) -> str:
    power = min((len(str(count)) - 1) // 3, 5)
    return f"{count / 1000**power:.4g} {' kMGTP'[power].strip()}{unit}"
