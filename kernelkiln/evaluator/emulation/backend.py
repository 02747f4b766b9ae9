"""The runtime's backend under emulation: it runs each launch on the CPU, and describes what stopped it."""

from typing import NoReturn

import torch

from kernelkiln.evaluator.correctness import redzones
from kernelkiln.evaluator.emulation.interface import Finding
from kernelkiln.evaluator.emulation.program import (
    HostProgram,
    MemoryRegion,
    NotEmulated,
    Report,
    StopCode,
    has_early_return,
)
from kernelkiln.evaluator.loading import dtype_name
from kernelkiln.evaluator.workers import channel
from kernelkiln.records import Refused
from kernelkiln.runtime import DeviceFacts, TensorMap
from kernelkiln.runtime.arguments import convert
from kernelkiln.runtime.launch import Launch
from kernelkiln.runtime.sources import Source

# Each kernel takes about a second to build.
MAX_PROGRAMS = 8
# Further than this from a tensor, an address says nothing about it.
NEAR_BYTES = 2**15
NULL_PAGE_BYTES = 2**20
# The status that a GPU would give for each kind of stop.
STATUSES: dict[StopCode, Refused] = {
    StopCode.OUT_OF_BOUNDS: "incorrect",
    StopCode.MISALIGNED: "crashed",
    StopCode.RACE: "rejected",
    StopCode.DIVERGENT_BARRIER: "rejected",
    StopCode.DEADLOCK: "rejected",
    StopCode.TRAP: "crashed",
}
OUT_OF_STEPS = Finding(kind="out_of_steps", text="it is too much work for the emulator")


class EmulatorStopped(BaseException):
    """Ends a call at a finding. It is not an Exception, so that a launcher's own `except` cannot hide it."""

    def __init__(self, finding: Finding) -> None:
        self.finding = finding


class EmulatedBackend:
    def __init__(self, facts: DeviceFacts) -> None:
        self._facts = facts
        self._programs: dict[tuple[Source, str], HostProgram] = {}
        self._build_errors: dict[Source, str] = {}
        self.reverse, self.shared_byte, self.steps = False, 0, 0
        self.warnings: list[str] = []
        self.addressed: dict[int, torch.Tensor] = {}
        """Tensors whose address the launcher has asked for, which it may have put in a struct or a table."""

    def device_facts(self) -> DeviceFacts:
        return self._facts

    def blocks_per_sm(self, source: Source, kernel: str, threads: int, shared_bytes: int) -> int:
        return 1

    def workspace(self, source: Source, count: int) -> torch.Tensor:
        return torch.zeros(count, dtype=torch.int32)

    def launch(self, launch: Launch) -> None:
        launch.check_limits(self._facts)
        if 0 in launch.grid:
            return
        if launch.cluster:
            _unsupported("clusters")
        if launch.cooperative or launch.dependent:
            _unsupported("cooperative or dependent launches")
        if any(isinstance(argument, TensorMap) for argument in launch.arguments):
            _unsupported("TMA")
        program = self._program(launch.source, launch.kernel)
        values = convert(launch.kernel, program.parameters, launch.arguments)
        numbered = enumerate(launch.arguments, start=1)
        regions = [_region(f"argument {number}, a", value) for number, value in numbered if torch.is_tensor(value)]
        regions += program.shared_regions(launch.shared_bytes)
        regions += [_region("a", tensor) for tensor in list(self.addressed.values())]
        contents = [value for value in values if isinstance(value, bytes)]
        report, warning, self.steps = program.run(launch, contents, regions, self.reverse, self.shared_byte, self.steps)
        # Returning before a barrier is common, and works on a GPU.
        if warning.why and not (warning.why == StopCode.SKIPPED_BARRIER and has_early_return(launch.source.text)):
            self.warnings.append(_finding(warning, launch, program, regions).text)
        if report.why:
            raise EmulatorStopped(_finding(report, launch, program, regions))

    def reload(self) -> None:
        for program in self._programs.values():
            program.load()

    def _program(self, source: Source, kernel: str) -> HostProgram:
        if source in self._build_errors:
            _unsupported(self._build_errors[source])
        if (source, kernel) not in self._programs:
            if len(self._programs) == MAX_PROGRAMS:
                _unsupported(f"more than {MAX_PROGRAMS} different kernels")
            try:
                with channel.building():
                    self._programs[source, kernel] = HostProgram(source, kernel, self._facts)
            except NotEmulated as error:
                self._build_errors[source] = str(error)
                _unsupported(str(error))
        return self._programs[source, kernel]


def _unsupported(feature: str) -> NoReturn:
    raise EmulatorStopped(Finding(kind="unsupported", text=f"the emulator does not cover {feature}"))


def _region(introduction: str, tensor: torch.Tensor) -> MemoryRegion:
    return MemoryRegion(
        f"{introduction} {dtype_name(tensor.dtype)}{list(tensor.shape)}", redzones.allocation_of(tensor)
    )


def _finding(report: Report, launch: Launch, program: HostProgram, regions: list[MemoryRegion]) -> Finding:
    why, text = StopCode(report.why), (report.text or b"").decode()
    if why is StopCode.OUT_OF_STEPS:
        return OUT_OF_STEPS
    line = report.line or (program.line_of(report.place) if report.place else None)
    location = f"{launch.source.name}, line {line}" if line else launch.source.name
    if why is StopCode.UNSUPPORTED:
        return Finding(kind="unsupported", text=f"the emulator does not cover {text} ({location})", feature=text)
    thread, other = (f"thread {_index(linear, launch)}" for linear in (report.thread, report.other_thread))
    verb, opposite = ("writes", "read") if report.writes else ("reads", "wrote")
    status = STATUSES.get(why)
    match why:
        case StopCode.OUT_OF_BOUNDS:
            where = _describe_address(report.address, regions)
            text = f"out of bounds: {thread} {verb} {report.size} bytes at {where or 'a null or stray address'}"
            status = status if where else "crashed"
        case StopCode.MISALIGNED:
            where = _describe_address(report.address, regions) or "an address"
            text = f"misaligned access: {thread} needs an alignment of {report.size} bytes at {where}"
        case StopCode.RACE:
            text = (
                f"a race: {thread} {verb} {_describe_address(report.address, regions)}, which {other} {opposite} "
                f"at line {program.line_of(report.other_place)} with no barrier between"
            )
        case StopCode.DIVERGENT_BARRIER:
            text = f"a divergent barrier: {thread} waits here while {other} waits at line {report.other_line}"
        case StopCode.SKIPPED_BARRIER:
            text = f"a divergent barrier: {thread} waits here, and {other} of its warp never comes"
        case StopCode.GLOBAL_RACE:
            text = (
                f"a race: {thread} reads {_describe_address(report.address, regions)}, which another thread wrote "
                f"at line {program.line_of(report.other_place)} with no barrier or fence; an update needs an atomic"
            )
        case StopCode.DEADLOCK:
            text = f"a divergent barrier: {thread} waits for a lane in its mask that waits at line {report.other_line}"
    text = f"{location}: {text} (in {launch.kernel}, block {_trimmed(list(report.block), launch.grid)})."
    quoted = launch.source.text.split("\n")[line - 1 : line] if line else []
    return Finding(kind=status or "undefined", text="\n    ".join([text, *map(str.strip, quoted)]))


def _describe_address(address: int, regions: list[MemoryRegion]) -> str | None:
    def distance(region: MemoryRegion) -> int:
        return max(region.span.start - address, address - region.span.stop + 1, 0)

    nearest = min(regions, key=distance)
    if distance(nearest) > NEAR_BYTES or address < NULL_PAGE_BYTES:
        return None
    return f"byte {address - nearest.span.start} of {nearest.name} ({len(nearest.span)} bytes)"


def _index(linear: int, launch: Launch) -> str:
    x, y, _ = launch.block
    return _trimmed([linear % x, linear // x % y, linear // x // y], launch.block)


def _trimmed(index: list[int], sides: tuple[int, int, int]) -> str:
    used = 3 if sides[2] > 1 else 2 if sides[1] > 1 else 1
    return str(index[0]) if used == 1 else str(tuple(index[:used]))
