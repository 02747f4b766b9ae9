"""What is learnt about a kernel that passed, beside its times."""

from pydantic import Field

from kernelkiln.records.base import Record

MAX_KERNEL_NAME = 120


class LaunchFacts(Record):
    """Of the launches of one kernel, with one grid and block, in one call."""

    kernel: str = Field(max_length=MAX_KERNEL_NAME)
    count: int = Field(ge=1)
    blocks: int = Field(ge=1)
    threads: int | None = Field(ge=1)
    """None for a Tile kernel: its compiler chooses, and the driver does not say."""
    registers: int = Field(ge=0)
    local_bytes: int = Field(ge=0)
    shared_bytes: int = Field(ge=0)
    blocks_per_sm: int | None = Field(ge=1)


class Tuning(Record):
    tried: int
    """Settings, summed over the shapes."""
    chosen: dict[str, str] = {}
    """For each shape where some setting beat the first values, the words for it."""
    failures: tuple[str, ...] = ()

    def __str__(self) -> str:
        chosen = "; ".join(f"{words} at shape {shape}" for shape, words in self.chosen.items())
        outcome = f"and chose {chosen}" if chosen else "and none beat the first values"
        return " ".join([f"timed {self.tried} settings, {outcome}.", *(f"One failed: {why}" for why in self.failures)])


class Profile(Record):
    """What Nsight Compute's counters say."""

    findings: dict[str, tuple[str, ...]] = {}
    """By shape."""
    problem: str | None = None
