"""Defines what is learnt about a passing kernel beside its times: launch resources, tuning and profile."""

from pydantic import Field

from kernelkiln.records.base import Record

MAX_KERNEL_NAME = 120


class LaunchFacts(Record):
    """The resources used by one call's launches of one kernel with one grid and block."""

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
    """How many settings were timed, summed over the shapes."""
    chosen: dict[str, str] = {}
    """The chosen setting as text, for each shape where one beat the first values."""
    failures: tuple[str, ...] = ()
    knobs: tuple[str, ...] = ()
    """The names of the `tune()` settings that had values to choose from. Runs before format 9 did not store them."""

    def __str__(self) -> str:
        chosen = "; ".join(f"{setting} at shape {shape}" for shape, setting in self.chosen.items())
        outcome = f"and chose {chosen}" if chosen else "and none beat the first values"
        return " ".join([f"timed {self.tried} settings, {outcome}.", *(f"One failed: {why}" for why in self.failures)])


class Profile(Record):
    """What Nsight Compute's counters say about a kernel: `findings` by shape, or the `problem` that gave none."""

    findings: dict[str, tuple[str, ...]] = {}
    problem: str | None = None
