"""What the emulating process tells its caller."""

from typing import Literal

from kernelkiln.records import Record, Refused

COMPILER = "g++"
TOOLS = (COMPILER, "readelf", "addr2line")

Kind = Literal[Refused, "doubt", "beyond", "out_of_work"]


class Finding(Record):
    """A doubt is behaviour that CUDA leaves undefined, and that a GPU may well put up with."""

    kind: Kind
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
    def kind(self) -> Kind | None:
        return self.finding.kind if self.finding else None
