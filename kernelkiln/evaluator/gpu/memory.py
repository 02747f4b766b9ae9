"""Estimates whether a task fits in a GPU's memory, and the scale at which it would."""

import math
import re

from kernelkiln.evaluator.faults import Fault
from kernelkiln.records import JUDGES_COPIES, Task, TaskFacts

# A factor on the estimate of memory, which leaves out the float64 reference and the kernel's own process.
HEADROOM = 2.5
# Other programs are blamed above this share of the memory. Our own context takes some, and so does a desktop.
CROWDED_SHARE = 0.1
KERNELS_SHARE_OF_MEMORY = 0.5


def asked_too_much(message: str, memory_bytes: int) -> bool:
    """Whether torch's out-of-memory message names one allocation that a kernel could not get on an empty GPU."""
    asked = re.search(r"Tried to allocate (\d+(?:\.\d+)?) GiB", message)
    return bool(asked and float(asked[1]) * 2**30 > KERNELS_SHARE_OF_MEMORY * memory_bytes)


def too_large(task: Task, facts: TaskFacts, memory_bytes: int) -> str | None:
    """Returns a message with the remedy if the task is not likely to fit, and else None."""
    return advice(task, facts, memory_bytes) if _needed_bytes(facts) > memory_bytes else None


def refuse_if_too_large(task: Task, facts: TaskFacts, memory_bytes: int) -> None:
    """Refuses a task only if it is sure not to fit, since a GPU's fused operations need less than the estimate."""
    if JUDGES_COPIES * max(shape.bytes_held for shape in facts.shapes.values()) > memory_bytes:
        raise Fault("bad_task", advice(task, facts, memory_bytes), "out_of_memory")


def advice(task: Task, facts: TaskFacts, memory_bytes: int) -> str:
    needed = _needed_bytes(facts)
    halvings = max(1, math.ceil(math.log2(HEADROOM * needed / memory_bytes)))
    return (
        f"The task is too large for a GPU of {memory_bytes / 2**30:.0f} GB: judging it takes about "
        f"{needed / 2**30:.0f} GB. Run it smaller, with --scale {(task.scale or 1) / 2**halvings:g}."
    )


def _needed_bytes(facts: TaskFacts) -> int:
    shapes = (*facts.shapes.values(), *(case.facts for case in facts.in_range))
    return max(1, *(shape.judging_bytes for shape in shapes))
