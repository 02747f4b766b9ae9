"""The methods of the processes that emulate a kernel, and what they report."""

from typing import Literal, Protocol

from kernelkiln.evaluator.interfaces import CandidateApi, RefereeApi
from kernelkiln.records import Gpu, Record, Refused

COMPILER = "g++"
TOOLS = (COMPILER, "readelf", "addr2line")

FindingKind = Literal[Refused, "doubt", "beyond", "out_of_work"]


class Finding(Record):
    """A doubt is behaviour that CUDA leaves undefined, and that a GPU may well put up with."""

    kind: FindingKind
    words: str


class EmulationOutcome(Record):
    finding: Finding | None
    """What first stopped the emulator."""
    doubts: list[str]
    """Those that did not stop it."""
    calls: int
    """Those that ran to their end."""
    steps: int
    """Those that are left."""

    @property
    def kind(self) -> FindingKind | None:
        return self.finding.kind if self.finding else None


class EmulationApi(CandidateApi, Protocol):
    def emulate(self, gpu: Gpu) -> None: ...
    def begin(self, harsh: bool, steps: int) -> None: ...
    def outcome(self) -> EmulationOutcome: ...


def new_emulated_candidate() -> EmulationApi:
    from kernelkiln.evaluator.emulation.workers import EmulatedCandidateWorker

    return EmulatedCandidateWorker()


def new_host_referee() -> RefereeApi:
    from kernelkiln.evaluator.emulation.workers import HostReferee

    return HostReferee()


def new_host_hardware() -> object:
    from kernelkiln.evaluator.emulation.workers import HostHardware

    return HostHardware()
