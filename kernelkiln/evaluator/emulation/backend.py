"""The runtime's backend that runs each launch on the CPU, and words what stopped it."""

from collections.abc import Iterable
from typing import NoReturn

import torch

from kernelkiln.evaluator.correctness import redzones
from kernelkiln.evaluator.emulation.findings import Finding
from kernelkiln.evaluator.emulation.program import HostProgram, NotEmulated, Region, Report, StopCode
from kernelkiln.evaluator.emulation.translation import has_early_return
from kernelkiln.evaluator.loading import dtype_name
from kernelkiln.evaluator.workers import channel
from kernelkiln.records import Refused
from kernelkiln.runtime import DeviceFacts, TensorMap
from kernelkiln.runtime.arguments import convert
from kernelkiln.runtime.launch import Launch
from kernelkiln.runtime.sources import Source

# Each takes about a second.
MAX_PROGRAMS = 8
# Further than this from a tensor, an address says nothing about it.
NEAR_BYTES = 2**15
NULL_PAGE_BYTES = 2**20
# What a GPU's verdict would be.
STATUSES: dict[StopCode, Refused] = {
    StopCode.OUT_OF_BOUNDS: "incorrect",
    StopCode.MISALIGNED: "crashed",
    StopCode.RACE: "rejected",
    StopCode.DIVERGENT_BARRIER: "rejected",
    StopCode.DEADLOCK: "rejected",
    StopCode.TRAP: "crashed",
}
OUT_OF_WORK = Finding(kind="out_of_work", words="it is too much work for the emulator")


class Stopped(BaseException):
    """No Exception, so that a launcher's own `except` does not hide it."""

    def __init__(self, finding: Finding) -> None:
        self.finding = finding


class EmulatedBackend:
    def __init__(self, facts: DeviceFacts) -> None:
        self._facts = facts
        self._programs: dict[tuple[Source, str], HostProgram] = {}
        self._unbuilt: dict[Source, str] = {}
        self.harsh, self.shared_byte, self.steps = False, 0, 0
        self.doubts: list[str] = []
        self.addressed: dict[int, torch.Tensor] = {}
        """Tensors whose address the launcher has asked for, which it may have put in a struct or a table."""

    def device_facts(self) -> DeviceFacts:
        return self._facts

    def blocks_per_sm(self, source: Source, kernel: str, threads: int, shared_bytes: int) -> int:
        return 1

    def launch(self, launch: Launch) -> None:
        launch.check_limits(self._facts)
        if 0 in launch.grid:
            return
        needs = {
            "clusters": launch.cluster,
            "cooperative launches": launch.cooperative,
            "TMA": any(isinstance(argument, TensorMap) for argument in launch.arguments),
        }
        for feature in filter(needs.get, needs):
            _beyond(feature)
        program = self._program(launch.source, launch.kernel)
        values = convert(launch.kernel, program.parameters, launch.arguments)
        regions = [*_tensor_regions(launch.arguments), *program.shared_regions(launch.shared_bytes)]
        regions += [_region("a", tensor) for tensor in list(self.addressed.values())]
        contents = [value for value in values if isinstance(value, bytes)]
        report, doubt, self.steps = program.run(
            launch.grid, launch.block, contents, regions, self.harsh, self.shared_byte, self.steps
        )
        # Leaving by a return before a barrier is common, and works.
        if doubt.why and not (doubt.why == StopCode.SKIPPED_BARRIER and has_early_return(launch.source.text)):
            self.doubts.append(_finding(doubt, launch, program, regions).words)
        if report.why:
            raise Stopped(_finding(report, launch, program, regions))

    def reload(self) -> None:
        for program in self._programs.values():
            program.load()

    def _program(self, source: Source, kernel: str) -> HostProgram:
        if source in self._unbuilt:
            _beyond(self._unbuilt[source])
        if (source, kernel) not in self._programs:
            if len(self._programs) == MAX_PROGRAMS:
                _beyond(f"more than {MAX_PROGRAMS} different kernels")
            try:
                with channel.building():
                    self._programs[source, kernel] = HostProgram(source, kernel, self._facts)
            except NotEmulated as lacking:
                self._unbuilt[source] = str(lacking)
                _beyond(str(lacking))
        return self._programs[source, kernel]


def _beyond(feature: str) -> NoReturn:
    raise Stopped(Finding(kind="beyond", words=f"the emulator does not cover {feature}"))


def _tensor_regions(arguments: Iterable[object]) -> list[Region]:
    tensors = ((place, value) for place, value in enumerate(arguments, start=1) if isinstance(value, torch.Tensor))
    return [_region(f"argument {place}, a", tensor) for place, tensor in tensors]


def _region(introduction: str, tensor: torch.Tensor) -> Region:
    return Region(f"{introduction} {dtype_name(tensor.dtype)}{list(tensor.shape)}", redzones.allocation_of(tensor))


def _finding(report: Report, launch: Launch, program: HostProgram, regions: list[Region]) -> Finding:
    why, words = StopCode(report.why), (report.words or b"").decode()
    if why is StopCode.OUT_OF_WORK:
        return OUT_OF_WORK
    line = report.line or (program.line_of(report.place) if report.place else None)
    place = f"{launch.source.name}, line {line}" if line else launch.source.name
    if why is StopCode.BEYOND:
        return Finding(kind="beyond", words=f"the emulator does not cover {words} ({place})")
    thread, other = (f"thread {_index(flat, launch)}" for flat in (report.thread, report.other_thread))
    verb, opposite = ("writes", "read") if report.writes else ("reads", "wrote")
    status = STATUSES.get(why)
    match why:
        case StopCode.OUT_OF_BOUNDS:
            where = _whereabouts(report.address, regions)
            words = f"out of bounds: {thread} {verb} {report.size} bytes at {where or 'a null or stray address'}"
            status = status if where else "crashed"
        case StopCode.MISALIGNED:
            where = _whereabouts(report.address, regions) or "an address"
            words = f"misaligned access: {thread} needs an alignment of {report.size} bytes at {where}"
        case StopCode.RACE:
            words = (
                f"a race: {thread} {verb} {_whereabouts(report.address, regions)}, which {other} {opposite} "
                f"at line {program.line_of(report.other_place)} with no barrier between"
            )
        case StopCode.DIVERGENT_BARRIER:
            words = f"a divergent barrier: {thread} waits here while {other} waits at line {report.other_line}"
        case StopCode.SKIPPED_BARRIER:
            words = f"a divergent barrier: {thread} waits here, and {other} of its warp never comes"
        case StopCode.GLOBAL_RACE:
            words = (
                f"a race: {thread} reads {_whereabouts(report.address, regions)}, which another thread wrote "
                f"at line {program.line_of(report.other_place)} with no barrier or fence; an update needs an atomic"
            )
        case StopCode.DEADLOCK:
            words = f"a divergent barrier: {thread} waits for a lane in its mask that waits at line {report.other_line}"
    words = f"{place}: {words} (in {launch.kernel}, block {_trimmed(list(report.block), launch.grid)})."
    quoted = launch.source.text.split("\n")[line - 1 : line] if line else []
    return Finding(kind=status or "doubt", words="\n    ".join([words, *map(str.strip, quoted)]))


def _whereabouts(address: int, regions: list[Region]) -> str | None:
    def distance(region: Region) -> int:
        return max(region.span.start - address, address - region.span.stop + 1, 0)

    nearest = min(regions, key=distance)
    if distance(nearest) > NEAR_BYTES or address < NULL_PAGE_BYTES:
        return None
    return f"byte {address - nearest.span.start} of {nearest.name} ({len(nearest.span)} bytes)"


def _index(flat: int, launch: Launch) -> str:
    x, y, _ = launch.block
    return _trimmed([flat % x, flat // x % y, flat // x // y], launch.block)


def _trimmed(index: list[int], sides: tuple[int, int, int]) -> str:
    used = 3 if sides[2] > 1 else 2 if sides[1] > 1 else 1
    return str(index[0]) if used == 1 else str(tuple(index[:used]))
