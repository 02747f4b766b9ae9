"""The worker that inspects a task, on tensors without storage wherever that will do."""

import ast
import contextlib
import random
import resource
import sys
from collections.abc import Iterator

import psutil
import torch

from kernelkiln.evaluator.building import fake_cuda
from kernelkiln.evaluator.building.fake_cuda import CPU, META
from kernelkiln.evaluator.correctness.extra_shapes import neighbours, shapes_in_range
from kernelkiln.evaluator.correctness.rules import at_shape
from kernelkiln.evaluator.faults import Fault, blame
from kernelkiln.evaluator.inspection.facts import shape_facts
from kernelkiln.evaluator.inspection.shrinking import shrink
from kernelkiln.evaluator.loading import load_task, make_inputs
from kernelkiln.records import Case, Gpu, Shape, ShapeFacts, Size, Task, TaskFacts, Unscaled
from kernelkiln.tasks.source import free_size_names, size_names

# Where the module is built and where it runs. Each is tried when the one before it reads a tensor's values.
WAYS = ((META, META), (CPU, META), (CPU, CPU))
MAX_CPU_BYTES = 2**31
TOO_LARGE_FOR_VALUES = (
    "It reads a tensor's values in Python, as .item() does, so it has to be inspected on the CPU, "
    f"and there it needs more than the limit of {MAX_CPU_BYTES // 2**30} GB."
)
# Weights that do not shrink with the batch leave a scaled task a little above its share.
SCALE_MARGIN = 1.1
# Less, and tails and loops would go untried.
LEAST_SHRUNK_SIZE = 4


class Inspector:
    _task: Task

    def open(self, task: Task, gpu: Gpu) -> None:
        fake_cuda.answer_for(gpu)
        self._task, self._ways, self._mode = task, list(WAYS), fake_cuda.FakeCudaTensors(META)
        self._mode.hold()

    def inspect(self, with_neighbours: bool) -> TaskFacts:
        declared = [self._case(shape) for shape in self._task.shapes]
        return TaskFacts(
            shapes={case.name: case.facts for case in declared},
            in_range=tuple(map(self._case, shapes_in_range(self._task, random.SystemRandom()))),
            neighbours=tuple(self._neighbours()) if with_neighbours else (),
        )

    def scale(self) -> Task:
        """The task with each shape within its share of the memory that the largest needs."""
        task = self._task
        # Both passes get the sizes that the backward one, which is the larger, comes down to.
        cases = [self._case(shape.model_copy(update={"backward": task.backward})) for shape in task.forward_shapes]
        assert task.scale
        room = SCALE_MARGIN * task.scale * max(case.facts.judging_bytes for case in cases)
        shapes, ranges = [], dict(task.ranges)
        for case in cases:
            smaller = shrink(
                case, self._free_sizes(case.shape), self._try, lambda facts: facts.judging_bytes / room, 1, True
            )
            if smaller.facts.judging_bytes > room:
                reason = f"Halving the sizes at the top of its file does not bring shape {case.name} down"
                raise Fault("bad_task", f"{reason} to a scale of {task.scale:g}. Name smaller sizes in a task.toml.")
            shapes.append(smaller.shape.model_copy(update={"weight": case.shape.weight, "backward": False}))
            for name, size in smaller.shape.sizes.items():
                if (allowed := ranges.get(name)) and type(size) is int and size != case.shape.sizes.get(name):
                    top = max(allowed.min, min(allowed.max, size // allowed.multiple_of * allowed.multiple_of))
                    ranges[name] = allowed.model_copy(update={"max": top})
        unscaled = Unscaled(shapes=task.shapes, ranges=task.ranges)
        scaled = task.model_copy(update={"shapes": tuple(shapes), "ranges": ranges, "unscaled": unscaled})
        return scaled.with_backward(task.backward)

    def shrink(self, case: Case, max_bytes: int, max_flops: int) -> Case:
        """Rows keep their width where they can, since kernels are written for it. A product shrinks on every side."""

        def excess(facts: ShapeFacts) -> float:
            return max(facts.bytes_moved / max_bytes, facts.all_flops / max_flops)

        return shrink(case, self._free_sizes(case.shape), self._try, excess, LEAST_SHRUNK_SIZE, not case.facts.flops)

    def _case(self, shape: Shape) -> Case:
        with at_shape(shape.name):
            while True:
                try:
                    with blame("bad_task"), torch.no_grad():
                        return Case(shape=shape, facts=shape_facts(self._task, shape, self._mode, *self._ways[0]))
                except Fault as fault:
                    if "can't allocate memory" in str(fault.error):  # torch's CPU allocator raises a plain RuntimeError
                        raise Fault("bad_task", TOO_LARGE_FOR_VALUES) from None
                    if "triton.jit" in self._task.source:
                        raise Fault(
                            "bad_task", "Its reference runs a Triton kernel, and must be plain PyTorch."
                        ) from None
                    if len(self._ways) == 1 or not fake_cuda.needs_real_gpu(fault.error):
                        raise
                if self._ways.pop(0) == WAYS[0]:
                    _limit_memory()

    def _try(self, shape: Shape) -> Case | None:
        with contextlib.suppress(Fault):
            return self._case(shape)
        return None

    def _values(self, shape: Shape) -> dict[str, object]:
        self._mode.device = self._ways[0][0]
        return vars(load_task(self._task, shape, self._mode.device))

    def _free_sizes(self, shape: Shape) -> dict[str, Size]:
        values, names = self._values(shape), free_size_names(ast.parse(self._task.source)) | shape.sizes.keys()
        found: dict[str, Size] = {}
        for name in sorted(names):
            if type(value := values.get(name)) is int:
                found[name] = value
            elif isinstance(value, list | tuple) and all(type(number) is int for number in value):
                found[name] = tuple(value)
        return found

    def _neighbours(self) -> Iterator[Case]:
        """Those at which the task itself runs."""
        task, values = self._task, self._values(base := self._task.main_shape)
        sizes = {name: values.get(name) for name in sorted(size_names(ast.parse(task.source)) - task.ranges.keys())}
        whole = {name: size for name, size in sizes.items() if type(size) is int}
        usual = self._input_shapes(base.sizes)
        shaping = {
            name: size
            for name, size in whole.items()
            if self._input_shapes(base.sizes | {name: size + 1}) not in (usual, None)
        }
        return filter(None, map(self._try, neighbours(base, shaping)))

    def _input_shapes(self, sizes: dict[str, Size]) -> list[object] | None:
        self._mode.device = META
        with contextlib.suppress(Exception):
            inputs = make_inputs(load_task(self._task, Shape(name="", sizes=sizes), META), self._task, META)
            return [getattr(value, "shape", None) for value in inputs]
        return None


def _limit_memory() -> None:
    if sys.platform == "linux":
        torch.set_num_threads(1)  # each thread's stack would count
        with contextlib.suppress(ValueError):  # it is lower already
            limit = psutil.Process().memory_info().data + MAX_CPU_BYTES
            resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
