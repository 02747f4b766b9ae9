"""The methods of the workers that emulate a kernel, and the records that they return."""

from typing import Literal, Protocol

from kernelkiln.evaluator.interfaces import CandidateApi, RefereeApi
from kernelkiln.records import Gpu, Record, Refused

COMPILER = "g++"
TOOLS = (COMPILER, "readelf", "addr2line")

FindingKind = Literal[Refused, "undefined", "unsupported", "out_of_steps"]


class Finding(Record):
    """Why the emulator stopped. "undefined" is behaviour that CUDA leaves undefined, and a GPU may well tolerate."""

    kind: FindingKind
    text: str
    feature: str | None = None
    """What the emulator does not cover, where `text` also gives the source line."""


class EmulationOutcome(Record):
    finding: Finding | None
    """What first stopped the emulator."""
    warnings: list[str]
    """Undefined behaviour that did not stop the emulator."""
    calls: int
    """The number of calls that ran to their end."""
    steps: int
    """The steps that are left of the budget."""

    @property
    def kind(self) -> FindingKind | None:
        return self.finding.kind if self.finding else None

    @property
    def gave_up(self) -> bool:
        return self.kind in ("unsupported", "out_of_steps")


class EmulationApi(CandidateApi, Protocol):
    def emulate(self, gpu: Gpu) -> None: ...
    def begin(self, reverse: bool, steps: int) -> None: ...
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
