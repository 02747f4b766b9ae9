"""Describes what a replay runs, and starts a tool around it."""

import os
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from kernelkiln.evaluator.building.extensions import ExtensionBuild
from kernelkiln.evaluator.confinement import sandbox
from kernelkiln.evaluator.timing.timing_plan import FixedDraws
from kernelkiln.evaluator.workers.calls import Api
from kernelkiln.evaluator.workers.client import ForkServer, Worker
from kernelkiln.records import Kernel, Record, Shape, ShapeFacts, Task

JOB_FILE, STARTED_FILE, FINISHED_FILE, OUTPUT_FILE = "job.json", "started", "finished", "output.txt"
SANDBOX_FILE = "sandbox.json"
# A profiled replay launches this empty kernel before each shape, and once before the kernel's code loads.
MARKER = "kernelkiln_next_shape"
# A profiled replay leaves a file of this name for each kernel of a shape: its name, its symbol and its cubin, by lines.
KERNEL_FILE = "shape{shape}.{kernel}.kernel"
MAX_OUTPUT_BYTES = 2**20


class ReplayJob(Record):
    task: Task
    shapes: tuple[Shape, ...]
    kernel: Kernel
    symbols: tuple[str, ...]
    extensions: dict[str, ExtensionBuild]
    prebuilt: Path
    profiled: bool = False
    under_initcheck: bool = False
    facts: dict[str, ShapeFacts]
    """The keys are the names of the shapes."""
    fixed: dict[str, FixedDraws] = {}
    """The draws that a profile repeats at each shape, so that it sees the work that was timed."""


class ToolRun(NamedTuple):
    output: str
    timed_out: bool
    started: bool
    shapes_finished: int


def start_tool_worker(server: ForkServer, factory: Callable[[], Api], task: Task) -> Worker[Api]:
    """Starts a worker with the rights that a tool needs. The replay gives them up before the kernel loads."""
    return server.start_confined(
        factory, task, writable_at_first=[sandbox.SHARED_MEMORY, Path("/proc")], hosts_tool=True
    )


def run_under_tool(tool: Sequence[str], job: ReplayJob, seconds: float, variables: Mapping[str, str]) -> ToolRun:
    """Runs a replay under `tool`, in the worker's scratch folder."""
    Path(JOB_FILE).write_text(job.model_dump_json(), encoding="utf-8")
    assert sandbox.current
    Path(SANDBOX_FILE).write_text(sandbox.current.model_dump_json(), encoding="utf-8")
    command = [*tool, sys.executable, "-m", "kernelkiln.evaluator.tools.replay"]
    timed_out = False
    with Path(OUTPUT_FILE).open("w+b") as output:
        try:
            subprocess.run(command, stdout=output, stderr=output, timeout=seconds, env={**os.environ, **variables})
        except subprocess.TimeoutExpired:
            timed_out = True
        text = os.pread(output.fileno(), MAX_OUTPUT_BYTES, 0).decode(errors="replace")
    finished = Path(FINISHED_FILE).stat().st_size if Path(FINISHED_FILE).exists() else 0
    return ToolRun(text, timed_out, Path(STARTED_FILE).exists(), finished)
