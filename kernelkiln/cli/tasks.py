"""Defines `kernelkiln tasks`, which lists and checks tasks."""

import json
import os
import shlex
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from kernelkiln.cli.options import BackwardOption, DTypeOption, FixedSizesOption, GpuOption, ScaleOption
from kernelkiln.cli.output import print_result, tell
from kernelkiln.errors import InputError
from kernelkiln.records import FloatRange, SizeRange, Task, TaskFacts
from kernelkiln.runs.views.terminal import table
from kernelkiln.tasks.exportability import export_warnings
from kernelkiln.tasks.finder import BUILTIN, named_tasks, task_name
from kernelkiln.tasks.task_writer import write_template

MAX_THREADS = 8


def command(
    paths: Annotated[
        list[str] | None, Argument(metavar="[PATH...]", help="Tasks, or folders of them. Default: the built-in ones.")
    ] = None,
    new: Annotated[Path | None, Option(metavar="DIR", help="Write a commented task template in DIR.")] = None,
    check: Annotated[bool, Option("--check", help="Also run each task's PyTorch code, as `run` does.")] = False,
    dtype: DTypeOption = None,
    scale: ScaleOption = None,
    backward: BackwardOption = None,
    fixed_sizes: FixedSizesOption = None,
    gpu: GpuOption = None,
    as_json: Annotated[bool, Option("--json", help="Print one line of JSON for each task.")] = False,
) -> None:
    """List tasks with their shapes and costs, and say what is wrong with any."""
    if new:
        if paths:
            raise InputError("Give either tasks to list, or --new DIR.")
        write_template(new)
        print_result(f"Wrote task.py and task.toml in {new}. Edit them, then: kernelkiln tasks {shlex.quote(str(new))}")
        return

    from kernelkiln.evaluator import Evaluator, Fault
    from kernelkiln.evaluator.api import read_and_inspect, task_settings
    from kernelkiln.evaluator.gpu.known_gpus import DEFAULT_GPU, known_gpu

    settings = task_settings(dtype=dtype, scale=scale, backward=backward, fixed_sizes=fixed_sizes)
    found = list[tuple[str, Path]]()
    for path in map(Path, paths or [str(BUILTIN)]):
        try:
            found += named_tasks(path).items()
        except InputError:
            if len(paths or ()) <= 1:
                raise
            found.append((task_name(path), path))  # reading it below reports the error
    any_failed, threads = False, ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_THREADS))
    try:
        with Evaluator(known_gpu(gpu or DEFAULT_GPU), own_tasks=True) as evaluator:
            if check and not evaluator.environment:
                tell("No GPU here: only tasks with a small timed shape are run, on the CPU.")
            jobs = [threads.submit(read_and_inspect, evaluator, p, settings, with_neighbours=False) for _, p in found]
            for (name, path), job in zip(found, jobs, strict=True):
                data: dict[str, Any] = {"name": name, "path": str(path), "error": None, "too_large": None}
                try:
                    task, facts = job.result()
                    if check:
                        task, facts = evaluator.checked(task, facts)
                except Fault as fault:
                    data |= {"error": fault.reason, "description": "", "shapes": [], "ranges": {}}
                    any_failed = True
                else:
                    data |= {"too_large": evaluator.too_large(task, facts), **_task_data(task, facts)}
                print_result(json.dumps(data) if as_json else _task_text(data))
    finally:
        threads.shutdown(cancel_futures=True)
    if any_failed:
        raise Exit(InputError.exit_status)


def _task_data(task: Task, facts: TaskFacts) -> dict[str, Any]:
    shapes = [
        {
            **shape.model_dump(),
            "inputs": list(map(str, shape_facts.inputs)),
            "outputs": list(map(str, shape_facts.outputs)),
            "signature": f"{shape_facts.inputs_text} -> {shape_facts.outputs_text}",
            "writes": shape_facts.abridged(shape_facts.writes),
            "views": sorted({alias.of for alias in shape_facts.aliases.values()}),
            "dropouts": [float(f"{draw.p:g}") for draw in shape_facts.dropouts],
            "bytes": shape_facts.bytes_moved,
            "flops": shape_facts.all_flops,
            "product_flops": shape_facts.flops,
            "judging_bytes": shape_facts.judging_bytes,
            "precision": shape_facts.result_precision,
        }
        for shape, shape_facts in zip(task.shapes, facts.shapes.values(), strict=True)
    ]
    lists = {"baselines": list(task.baselines), "files": [*task.files, *task.data]}
    lists["export_warnings"] = export_warnings(task, facts)
    settings = task.model_dump(include={"ranges", "float_ranges", "inferred", "scale", "autocast"})
    has_modes = task.training or any(shape.has_modes for shape in facts.shapes.values())
    settings["mode"] = ("training" if task.training else "eval") if has_modes else None
    return {"description": task.description, "shapes": shapes, **settings, **lists}


def _task_text(data: dict[str, Any]) -> str:
    if data["error"]:
        return f"{data['name']}: cannot be used. {data['error']}\n"
    rows = [
        {
            "shape": shape["name"],
            "weight": f"{shape['weight']:g}",
            "moves": _with_si_prefix(shape["bytes"], "B"),
            "computes": _with_si_prefix(shape["flops"], "FLOP"),
            "signature": shape["signature"],
        }
        for shape in data["shapes"]
    ]
    remarks = [
        f"{name} {record(**limits)}" + (" (inferred)" if kind in data["inferred"] else "")
        for kind, record in (("ranges", SizeRange), ("float_ranges", FloatRange))
        for name, limits in data[kind].items()
    ]
    for kind, label in {"writes": "writes", "views": "returns views of", "dropouts": "has dropout with p ="}.items():
        found = dict.fromkeys(str(value) for shape in data["shapes"] for value in shape[kind])
        remarks += [f"{label} {', '.join(found)}"] if found else []
    modes = {"training": "in training mode", "eval": "in eval mode, unless task.toml sets training = true"}
    remarks += [modes[data["mode"]]] if data["mode"] else []
    remarks += [f"under autocast to {data['autocast']}"] if data["autocast"] else []
    remarks += [f"{kind}: {', '.join(data[kind])}" for kind in ("files", "baselines") if data[kind]]
    remarks += data["export_warnings"]
    below = "".join(f"  {remark}\n" for remark in filter(None, (*remarks, data["too_large"])))
    return f"{data['name']}  {data['description']}".rstrip() + f"\n{table(rows)}\n{below}"


def _with_si_prefix(count: int, unit: str) -> str:
    power = min((len(str(count)) - 1) // 3, 5)
    return f"{count / 1000**power:.4g} {' kMGTP'[power].strip()}{unit}"
