"""The methods of the process that inspects a task."""

from typing import Protocol

from kernelkiln.records import Case, Gpu, Task, TaskFacts


class InspectorApi(Protocol):
    def open(self, task: Task, gpu: Gpu) -> None: ...
    def inspect(self, with_neighbours: bool) -> TaskFacts: ...
    def scale(self) -> Task: ...
    def shrink(self, case: Case, max_bytes: int, max_flops: int) -> Case: ...


def new_inspector() -> InspectorApi:
    from kernelkiln.evaluator.inspection.inspector import Inspector

    return Inspector()
