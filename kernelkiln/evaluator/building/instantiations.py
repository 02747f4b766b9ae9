"""Finds a launcher that compiles a new kernel for each value of a size that changes from call to call."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from kernelkiln.evaluator.faults import Fault
from kernelkiln.records import Shape, Task

# One instantiation for each power of two gives each of them three samples, and a few special sizes stay under this.
MAX_SINGLE_USE = 8


def check_not_compiled_per_size(task: Task, samples: Sequence[Shape], single_use: Mapping[str, str]) -> None:
    """`single_use` gives, by a sample's name, an instantiation that no other size launched. Raises Fault."""
    per_call = [name for name, allowed in task.ranges.items() if not allowed.compile_time]
    groups = defaultdict(list)
    for shape in (shape for shape in samples if not shape.floats):
        groups[shape.backward, frozenset(item for item in shape.sizes.items() if item[0] not in per_call)].append(shape)
    for shapes in groups.values():
        own = [single_use[shape.name] for shape in shapes if shape.name in single_use]
        if len(own) > max(MAX_SINGLE_USE, len(shapes) / 2):
            raise Fault(
                "rejected",
                f"It compiles a new kernel for each value of {' or '.join(per_call)}, such as {own[0]} and {own[-1]}, "
                "so a caller would wait for the compiler at each new size. Pass that size, and all that follows from "
                "it, as an argument of the kernel.",
            )
