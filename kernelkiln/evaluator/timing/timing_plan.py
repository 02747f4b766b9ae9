"""Defines what the referee finds out about a shape's timed calls, and the caller keeps."""

from kernelkiln.records import Record, Work

# Any number would do. Every process uses this one, so that all timed calls at a shape do the same work.
FIXED_SEED = 20011


class FixedDraws(Record):
    """The random draws inside `get_inputs` that give the same values in every timed call."""

    numbers: tuple[int, ...] = ()
    """Their places among the draws from torch's generator."""
    host: bool = False
    """Whether all draws from the generators of Python and NumPy are among them."""


class TimingPlan(Record):
    work: Work
    fixed: FixedDraws = FixedDraws()
    carried: tuple[str, ...] = ()
    """The tensors that a call both reads and writes, so that the next call depends on it."""
    steering: tuple[str, ...] = ()
    """Those of them that decide where a call reads or writes, as the position in a cache does."""
    problem: str | None = None
    """Why the reference could not be traced, if so. All of its elements then count, and no draw is fixed."""
