"""Narrows a task's inferred ranges, for when its reference runs on meta tensors there and is unsound on real ones."""

from collections.abc import Iterator

from kernelkiln.records import Task

# A reference fails most often at the smallest sizes, as the variance of one element does.
SAFER_MIN = 4


def narrower_tasks(task: Task) -> Iterator[Task]:
    """Yields the task with less and less inferred. The last has only the ranges that it declared."""
    if "ranges" in task.inferred:
        raised = {
            name: allowed.model_copy(update={"min": allowed.nearest(max(allowed.min, SAFER_MIN))})
            for name, allowed in task.ranges.items()
        }
        if raised != task.ranges:
            yield (task := task.model_copy(update={"ranges": raised}))
    for field in reversed(task.inferred):
        yield (task := task.model_copy(update={field: {}, "inferred": task.inferred[:-1]}))
