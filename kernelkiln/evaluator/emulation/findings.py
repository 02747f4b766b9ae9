"""What the emulating process tells its caller."""

from typing import Literal

from kernelkiln.records import Record, Refused

COMPILER = "g++"
TOOLS = (COMPILER, "readelf", "addr2line")


class Finding(Record):
    """A doubt is behaviour that CUDA leaves undefined, and that a GPU may well put up with."""

    kind: Literal[Refused, "doubt", "beyond", "out_of_work"]
    words: str


class Outcome(Record):
    finding: Finding | None
    """What first stopped the emulator."""
    doubts: list[str]
    """Those that did not stop it."""
    calls: int
    """Those that ran to their end."""
    steps: int
    """Those that are left."""

    @property
    def status(self) -> Refused | None:
        kind = self.finding.kind if self.finding else None
        return None if kind in ("doubt", "beyond", "out_of_work") else kind
