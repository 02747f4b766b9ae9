"""Runs Nsight Compute on a replay of a kernel, reads its hardware counters, and turns them into findings."""

import contextlib
import csv
import math
import re
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

from pydantic import Field

from kernelkiln.errors import SetupError
from kernelkiln.evaluator.faults import Fault
from kernelkiln.evaluator.judge import Judge
from kernelkiln.evaluator.tools import sass
from kernelkiln.evaluator.tools.replay.job import KERNEL_FILE, MARKER, ReplayJob, run_under_tool, start_tool_worker
from kernelkiln.evaluator.workers.client import ForkServer
from kernelkiln.evaluator.workers.untrusted import UntrustedWorker
from kernelkiln.records import Kernel, Profile, Record
from kernelkiln.records.findings import MAX_KERNEL_NAME

DURATION = "gpu__time_duration.sum"
READ, WRITTEN = "dram__bytes_read.sum", "dram__bytes_write.sum"
# The DRAM metrics' names on GB202 and related chips. Nsight Compute leaves out a metric that a GPU lacks.
OTHER_NAMES = {"dram__bytes_op_read.sum": READ, "dram__bytes_op_write.sum": WRITTEN}
LOADED_SECTORS, SECTOR_BYTES = "l1tex__t_sectors_pipe_lsu_mem_global_op_ld.sum", 32
OCCUPANCY = "sm__warps_active.avg.pct_of_peak_sustained_active"
CONFLICTS = "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum"
SHARED_ACCESSES = "l1tex__data_pipe_lsu_wavefronts_mem_shared.sum"
UNITS = {
    "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed": "DRAM",
    "lts__throughput.avg.pct_of_peak_sustained_elapsed": "L2",
    "l1tex__throughput.avg.pct_of_peak_sustained_elapsed": "L1 and shared memory",
    "sm__throughput.avg.pct_of_peak_sustained_elapsed": "the SMs",
}
TENSOR_PIPE = "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed"
CYCLES, ACTIVE_CYCLES = "sm__cycles_elapsed.avg", "sm__cycles_active.avg"
PIPES = {
    TENSOR_PIPE: "tensor core",
    "sm__pipe_fma_cycles_active.avg.pct_of_peak_sustained_elapsed": "float32",
    "sm__pipe_fp64_cycles_active.avg.pct_of_peak_sustained_elapsed": "float64",
    "sm__pipe_alu_cycles_active.avg.pct_of_peak_sustained_elapsed": "integer and logic",
    "sm__inst_executed_pipe_xu.avg.pct_of_peak_sustained_elapsed": "special function (exp, division, conversion)",
}
SECTOR_USE = {
    "smsp__sass_average_data_bytes_per_sector_mem_global_op_ld.pct": "loads",
    "smsp__sass_average_data_bytes_per_sector_mem_global_op_st.pct": "stores",
}
STALLS = {
    f"smsp__average_warps_issue_stalled_{reason}_per_issue_active.ratio": text
    for reason, text in {
        "long_scoreboard": "for global or local memory",
        "short_scoreboard": "for shared memory, shuffles or special functions",
        "barrier": "at block barriers",
        "membar": "at memory fences",
        "lg_throttle": "on a full queue of global loads and stores (use fewer, wider ones)",
        "mio_throttle": "on a full queue of shared memory or special instructions",
        "math_pipe_throttle": "for a busy arithmetic unit",
        "gmma": "for wgmmas to finish",
        "wait": "on dependent arithmetic",
        "no_instruction": "for instructions to be fetched",
        "imc_miss": "for constants and parameters",
        "branch_resolving": "on branches",
        "drain": "for their last stores at exit",
        "sleeping": "asleep",
        "not_selected": "for their turn to issue",
    }.items()
}
CYCLES_AN_ISSUE = "smsp__average_warp_latency_per_inst_issued.ratio"
METRICS = (
    *(DURATION, READ, WRITTEN, LOADED_SECTORS, OCCUPANCY, CONFLICTS, SHARED_ACCESSES, CYCLES_AN_ISSUE),
    *(CYCLES, ACTIVE_CYCLES, *UNITS, *PIPES, *SECTOR_USE, *STALLS, *OTHER_NAMES),
)

# Percentages of peak. Nsight Compute's own rules draw these two lines.
SATURATED, UNDERUSED = 80, 60
BUSY_PIPE, USED_TENSOR_PIPE = 40, 1
IDLE_SMS = 0.05
POOR_SECTOR_USE = 70
MANY_CONFLICTS = 0.25
NOTABLE_STALL = 0.15
REREADING = 1.25
# A kernel this short is all start and end, and its rates say nothing.
SHORT_NS = 5000
MAX_KERNELS, MINOR_KERNEL = 3, 0.1
NSIGHT = "ncu"
SECONDS = 90
# Nsight Compute replays each launch several times, with the GPU's memory saved and restored.
MAX_LAUNCHES = 40
OPTIONS = (
    *("--clock-control", "none", "--config-file", "no", "--profile-from-start", "no", "--apply-rules", "no"),
    *("--target-processes", "application-only", "--launch-count", str(MAX_LAUNCHES), "--kernel-name-base", "mangled"),
    *("--csv", "--page", "raw", "--print-units", "base", "--metrics", ",".join(METRICS)),
)
# Where a version has this option, its default pins the tensor cores' boost.
BOOST_OPTION = ("--pipeline-boost-state", "dynamic")
MAX_PROBLEM_CHARACTERS, MAX_PROFILED_SHAPES, MAX_LINE = 300, 3, 1000


class Counters(Record):
    """The counters of one launch. A metric that this GPU lacks is left out."""

    kernel: str
    values: dict[str, float]

    @property
    def duration_ns(self) -> float:
        return self.values.get(DURATION, 0)


class ProfilerUnavailable(SetupError):
    """Nsight Compute is missing, or cannot read this machine's counters."""


class NsightReading(Record):
    works: bool
    """Whether Nsight Compute read counters before the kernel's code loaded."""
    shapes: tuple[tuple[Counters, ...], ...]
    machine_code: tuple[tuple[Annotated[str, Field(max_length=MAX_LINE)], ...], ...] = ()
    """For each shape, what the SASS of its kernels shows."""
    problem: str


def profile(server: ForkServer, judge: Judge, kernel: Kernel) -> Profile:
    """Profiles a kernel at its heaviest shapes. Nothing that happens here counts against the kernel."""
    if not (program := judge.session.referee.find_tool(name=NSIGHT)):
        raise ProfilerUnavailable(f"{NSIGHT} is not installed.")
    cases = [case for case in judge.facts.timed(judge.task) if kernel.works_at(case.shape)]
    cases = sorted(cases, key=lambda case: -case.shape.weight)[:MAX_PROFILED_SHAPES]
    try:
        plans = {case.name: judge.session.timing_plan(case) for case in cases}
        fixed = {name: plan.fixed for name, plan in plans.items()}
        job = judge.replay_job(kernel, cases).model_copy(update={"profiled": True, "fixed": fixed})
        disassembler = judge.session.referee.find_tool(name=sass.DISASSEMBLER)
        with start_tool_worker(server, NsightWorker, judge.task) as worker:
            reading = UntrustedWorker(worker, 2 * SECONDS).api.run(program, disassembler, job)
    except Fault as fault:
        return Profile(problem=fault.reason[:MAX_PROBLEM_CHARACTERS])
    if not reading.works:
        raise ProfilerUnavailable(reading.problem)
    shapes = zip(plans.items(), reading.shapes, strict=False)
    found = {name: lines for (name, plan), launches in shapes if (lines := findings(launches, plan.work.bytes_moved))}
    for name, lines in zip(plans, reading.machine_code, strict=False):
        if name in found:
            found[name] += lines
    return Profile(findings=found, problem=None if found else reading.problem)


def read_table(output: str) -> list[list[Counters]]:
    """Parses Nsight Compute's CSV, and groups the launches by the marker kernel that comes before them."""
    lines = output.splitlines()
    start = next((number for number, line in enumerate(lines) if line.startswith('"ID",')), len(lines))
    groups: list[list[Counters]] = []
    with contextlib.suppress(csv.Error):
        for row in csv.DictReader(lines[start:]):
            if not (name := row.get("Kernel Name")):
                continue  # the row of units
            if name.startswith(MARKER):
                groups.append([])
            elif groups:
                read = ((OTHER_NAMES.get(metric, metric), _number(row.get(metric))) for metric in METRICS)
                values = {metric: number for metric, number in read if number is not None}
                groups[-1].append(Counters(kernel=name, values=values))
    return groups


def _number(text: str | None) -> float | None:
    with contextlib.suppress(ValueError):
        if math.isfinite(number := float((text or "").replace(",", ""))):
            return number
    return None


class NsightWorker:
    def run(self, program: str, disassembler: str | None, job: ReplayJob) -> NsightReading:
        variables = {"HOME": str(Path.cwd()), "LC_ALL": "C"}  # ncu writes to HOME, and formats numbers by locale
        usage = subprocess.run([program, "--help"], capture_output=True, text=True, errors="replace").stdout
        names = "|".join(re.escape(symbol) for symbol in (MARKER, *job.symbols))
        only = ("--kernel-name", f"regex:^({names})$")
        boost = BOOST_OPTION if BOOST_OPTION[0] in usage else ()
        run = run_under_tool([program, *OPTIONS, *boost, *only], job, SECONDS, variables)
        groups = read_table(run.output)
        errors = [line.removeprefix("==ERROR==").strip() for line in run.output.splitlines() if "==ERROR==" in line]
        problem = f"It ran past {SECONDS} s." if run.timed_out else " ".join(errors) or "It gave no counters."
        return NsightReading(
            works=bool(groups) or (run.started and run.timed_out),
            shapes=tuple(map(tuple, groups[1:])),
            machine_code=tuple(tuple(read_machine_code(disassembler, shape)) for shape in range(len(job.shapes)))
            if disassembler
            else (),
            problem=problem[:MAX_PROBLEM_CHARACTERS],
        )


def read_machine_code(disassembler: str, shape: int) -> list[str]:
    """Describes the main loops of the kernels that a replay left for a shape, those that use tensor cores first."""
    lines = []
    for file in Path().glob(KERNEL_FILE.format(shape=shape, kernel="*")):
        name, symbol, cubin = file.read_bytes().split(b"\n", 2)
        (binary := file.with_suffix(".cubin")).write_bytes(cubin)
        listing = subprocess.run([disassembler, "--print-code", binary], capture_output=True, text=True).stdout
        if found := sass.describe(listing, symbol.decode()):
            lines.append(f"`{_short(name.decode())}`: {found}"[:MAX_LINE])
    return sorted(lines, key=lambda line: ("MMA" not in line, line))[:MAX_KERNELS]


def findings(launches: Sequence[Counters], task_bytes: int) -> tuple[str, ...]:
    """Returns a line for each kernel that takes a good part of the time, based on its longest launch."""
    total_ns = sum(launch.duration_ns for launch in launches)
    if total_ns <= 0:
        return ()
    by_kernel: dict[str, list[Counters]] = {}
    for launch in sorted(launches, key=lambda launch: -launch.duration_ns):
        by_kernel.setdefault(launch.kernel, []).append(launch)
    lines: list[str] = []
    for name, own in list(by_kernel.items())[:MAX_KERNELS]:
        share = sum(launch.duration_ns for launch in own) / total_ns
        if share >= MINOR_KERNEL or not lines:
            part = f" ({share:.0%} of its kernels' time)" if len(by_kernel) > 1 else ""
            lines.append(f"`{_short(name)}`{part}: {' '.join(_sentences(own[0]))}")
    traffic = sum(launch.values.get(READ, 0) + launch.values.get(WRITTEN, 0) for launch in launches)
    if total_ns > SHORT_NS and traffic > REREADING * task_bytes > 0:
        lines.append(f"DRAM moves {traffic / task_bytes:.1f}x the task's bytes, so some go there more than once.")
    return tuple(lines)


def _sentences(launch: Counters) -> Iterator[str]:
    values = launch.values
    if launch.duration_ns < SHORT_NS:
        yield "It is too short to load any unit."
    elif units := {name: values[metric] for metric, name in UNITS.items() if metric in values}:
        yield f"Of their peaks: {', '.join(f'{name} {share:.0f}%' for name, share in units.items())}."
        busiest = max(units, key=lambda name: units[name])
        # All that DRAM moves passes through L2, so a busy L2 beside a busy DRAM is no finding of its own.
        is_streaming = busiest == "L2" and units.get("DRAM", 0) >= UNDERUSED
        if values.get(TENSOR_PIPE, 0) >= SATURATED:
            yield "It is bound by the tensor cores."
        elif units[busiest] >= SATURATED:
            yield f"It is bound by {'DRAM traffic' if is_streaming else busiest}."
        elif units[busiest] < UNDERUSED:
            yield "No unit is busy, so latency bounds it: it needs more independent work in flight."
    for metric, name in PIPES.items():
        if values.get(metric, 0) >= (USED_TENSOR_PIPE if metric == TENSOR_PIPE else BUSY_PIPE):
            yield f"The {name} pipe is {values[metric]:.0f}% busy."
    if launch.duration_ns >= SHORT_NS and values.get(CYCLES, 0) > 0:
        if values.get(TENSOR_PIPE, 0) >= BUSY_PIPE:  # tensor cores reach the power limit, which lowers the clock
            yield f"The SMs ran at {values[CYCLES] / launch.duration_ns:.2f} GHz."
        if (idle := 1 - values.get(ACTIVE_CYCLES, math.inf) / values[CYCLES]) > IDLE_SMS:
            yield f"An SM holds no block for {min(idle, 1):.0%} of the time: at the start, and in an uneven last wave."
    if OCCUPANCY in values:
        yield f"Achieved occupancy is {values[OCCUPANCY]:.0f}%."
    # While the tensor cores are kept busy, warps have nothing to do but wait.
    if (cycles := values.get(CYCLES_AN_ISSUE)) and values.get(TENSOR_PIPE, 0) < SATURATED:
        shares = sorted(((values.get(metric, 0) / cycles, text) for metric, text in STALLS.items()), reverse=True)
        if waits := [f"{min(share, 1):.0%} waiting {text}" for share, text in shares[:3] if share >= NOTABLE_STALL]:
            yield f"Warps spend {', and '.join(waits)}."
    for metric, name in SECTOR_USE.items():
        if 0 < values.get(metric, 0) < POOR_SECTOR_USE and _matters(name, values):
            yield f"Global {name} use {values[metric]:.0f}% of each 32-byte sector, so they are not coalesced."
    if values.get(CONFLICTS, 0) > MANY_CONFLICTS * values.get(SHARED_ACCESSES, 0) > 0:
        yield f"Bank conflicts cause {min(values[CONFLICTS] / values[SHARED_ACCESSES], 1):.0%} of shared memory's work."


def _matters(access: str, values: dict[str, float]) -> bool:
    """Whether enough bytes are loaded or stored for poor coalescing to cost time.

    A reduction's one store a row, or the few direct loads of a kernel fed by bulk copies, cost nothing.
    """
    moved = SECTOR_BYTES * values.get(LOADED_SECTORS, math.inf) if access == "loads" else values.get(WRITTEN, 0)
    return moved > MINOR_KERNEL * values.get(READ, 0)


def _short(name: str) -> str:
    return re.sub(r"^void |\([^()]*\)$", "", name)[:MAX_KERNEL_NAME]
