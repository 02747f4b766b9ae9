"""Finds a launcher that compiles a new kernel for each value of a size that changes from call to call."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from kernelkiln.evaluator.faults import Fault
from kernelkiln.records import Shape, Task

# One instantiation for each power of two gives each of them three samples, and a few special sizes stay under this.
MAX_SINGLE_USE = 8


def check_not_compiled_per_size(task: Task, samples: Sequence[Shape], launched_at: Mapping[str, set[str]]) -> None:
    """`launched_at` gives, for each instantiation, the names of the shapes that launched it. Raises Fault."""
    per_call = [name for name, allowed in task.ranges.items() if not allowed.compile_time]
    groups = defaultdict(set)
    for shape in (shape for shape in samples if not shape.floats):
        others = frozenset(item for item in shape.sizes.items() if item[0] not in per_call)
        groups[shape.backward, others].add(shape.name)
    for names in groups.values():
        alone = {min(own): kernel for kernel, shapes in launched_at.items() if len(own := shapes & names) == 1}
        if len(alone) > max(MAX_SINGLE_USE, len(names) / 2):
            first, *_, last = alone.values()
            raise Fault(
                "rejected",
                f"It compiles a new kernel for each value of {' or '.join(per_call)}, such as {first} and {last}, "
                "so a caller would wait for the compiler at each new size. Pass that size, and all that follows from "
                "it, as an argument of the kernel.",
            )
