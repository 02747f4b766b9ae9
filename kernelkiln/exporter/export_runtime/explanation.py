"""Records whether each call of an exported operation ran a kernel or PyTorch, and why."""

import collections
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from kernelkiln.runtime.torch_compat import constant_when_traced

Direction = Literal["forward", "backward"]
Implementation = Literal["kernel", "PyTorch"]
NONE_SEEN = "No exported operation was called, other than in a CUDA graph's replay or inlined in compiled code."


class Decision(NamedTuple):
    operation: str
    direction: Direction
    ran: Implementation
    reason: str
    calls: int

    def __str__(self) -> str:
        ran = "its kernel" if self.ran == "kernel" else "PyTorch"
        calls = "1 call" if self.calls == 1 else f"{self.calls} calls"
        return f"{self.operation}, {self.direction}, ran {ran} in {calls}: {self.reason}."


class Explanation(NamedTuple):
    result: Any
    decisions: list[Decision]

    def __repr__(self) -> str:
        return "\n".join(map(str, self.decisions)) or NONE_SEEN


Counts = collections.Counter[tuple[str, Direction, Implementation, str]]
recordings: list[Counts] = []
"""One count of calls for each `explain` in progress. They are not per thread, since autograd has threads of its own."""


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Calls a model or a function once, and says what each of this package's operations ran meanwhile, and why."""
    recordings.append(seen := Counts())
    try:
        result = function(*args, **kwargs)
    finally:
        recordings[:] = [other for other in recordings if other is not seen]
    return Explanation(result, [Decision(*entry, calls) for entry, calls in seen.items()])


@constant_when_traced
def record(operation: str, direction: Direction, ran: Implementation, reason: str) -> None:
    for seen in recordings:
        seen[operation, direction, ran, reason] += 1
