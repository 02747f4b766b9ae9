"""Checks a user's templates before any reply is paid for, by rendering them with a made-up kernel and verdicts."""

import dataclasses

from kernelkiln.prompts.render import EXAMPLE, Brief, Prompter
from kernelkiln.records import Attempt, Environment, Example, ShapeResult, Timing, Verdict
from kernelkiln.tasks.kernel_reader import read_kernel


def rehearse(prompter: Prompter, bare: Brief) -> None:
    """Renders a prompt of each intent, and so raises any InputError that the real prompts would."""
    kernel, timing = read_kernel(EXAMPLE), Timing(samples_us=(1, 1), wall_us=1)
    results = tuple(
        ShapeResult(shape=shape.name, weight=shape.weight, timing=timing, baselines_us={"eager": 1}, floor_us=1)
        for shape in bare.task.timed_shapes
    )
    environment = Environment(gpu=bare.gpu, torch="", triton=None, nvrtc="", driver_cuda="")
    passed, failed = (
        Attempt(id=1, task=bare.task.name, origin="model", kernel=kernel, verdict=verdict)
        for verdict in (
            Verdict(status="passed", reason="", environment=environment, results=results),
            Verdict(status="incorrect", reason=""),
        )
    )
    example = Example(task=bare.task, kernel=kernel, speedup=1, gpu=bare.gpu.name)
    full = dataclasses.replace(bare, ledger=["Attempt 1"], examples=[example], twin=1)
    prompter.render(full)
    prompter.render(dataclasses.replace(full, intent="repair", parent=failed))
    prompter.render(dataclasses.replace(full, intent="speed_up", parent=passed))
    prompter.render(dataclasses.replace(full, intent="merge", parent=passed, other_parent=passed))
