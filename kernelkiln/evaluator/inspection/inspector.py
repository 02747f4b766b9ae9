"""The worker that inspects a task, on meta tensors wherever the task does not read their values."""

import ast
import contextlib
import itertools
import random
import resource
import sys
from collections.abc import Callable, Iterable, Iterator

import psutil
import torch

from kernelkiln.evaluator.building import fake_cuda
from kernelkiln.evaluator.building.fake_cuda import CPU, META
from kernelkiln.evaluator.correctness.rules import at_shape
from kernelkiln.evaluator.faults import Fault, blame
from kernelkiln.evaluator.inspection.facts import shape_facts
from kernelkiln.evaluator.inspection.range_inference import RangeInference, epsilon_ranges
from kernelkiln.evaluator.inspection.range_samples import RangeSampler
from kernelkiln.evaluator.inspection.shapes import neighbours, shrink
from kernelkiln.evaluator.inspection.size_guards import size_guards
from kernelkiln.evaluator.loading import make_inputs
from kernelkiln.evaluator.task_source import load_task
from kernelkiln.records import Case, Gpu, Shape, ShapeFacts, Size, Task, TaskFacts, Unscaled
from kernelkiln.tasks.source import free_size_names, size_names

# The devices on which the module is built and run. Each pair is tried when the task reads values under the last.
DEVICE_PAIRS = ((META, META), (CPU, META), (CPU, CPU))
MAX_CPU_BYTES = 2**31
TOO_LARGE_FOR_CPU = (
    "The task reads a tensor's values in Python, as .item() does, so it has to be inspected on the CPU, "
    f"and there it needs more than the limit of {MAX_CPU_BYTES // 2**30} GB."
)
RUNS_TRITON = "The reference runs a Triton kernel, and must be plain PyTorch."
# Weights that do not shrink with the batch leave a scaled task a little above its share.
SCALE_MARGIN = 1.1
# Below this size, a kernel's loops and tails would go untested.
MIN_SHRUNK_SIZE = 4


class Inspector:
    _task: Task

    def open(self, task: Task, gpu: Gpu) -> None:
        fake_cuda.fake_device_queries(gpu)
        self._task, self._devices, self._mode = task, list(DEVICE_PAIRS), fake_cuda.FakeCudaTensors(META)
        self._mode.hold()

    def inspect(self, with_neighbours: bool) -> TaskFacts:
        declared = [self._case(shape) for shape in self._task.shapes]
        sampler = RangeSampler(self._task, self._values, self._case, random.SystemRandom())
        in_range = sampler.size_samples()
        return TaskFacts(
            shapes={case.name: case.facts for case in declared},
            in_range=tuple(map(self._case, in_range)),
            with_floats=tuple(map(self._case, sampler.float_samples(in_range))),
            timed_sizes=tuple(map(self._case, sampler.timed_sizes())),
            neighbours=tuple(self._neighbours()) if with_neighbours else (),
        )

    def with_inferred_ranges(self, memory_bytes: int) -> Task:
        """Infers the kinds of range that the task declares none of, and keeps those at whose samples it runs."""
        task, main = self._task, self._case(self._task.main_shape)
        if not task.ranges:
            sizes = {name: size for name, size in self._free_sizes(main.shape).items() if type(size) is int}
            ranges = RangeInference(task, main, self._try, self._guards).ranges(sizes, memory_bytes)
            choices = (dict(itertools.islice(ranges.items(), count)) for count in range(len(ranges), 0, -1))
            task = self._first_that_runs(task, "ranges", choices)
        if not task.float_ranges:
            self._mode.device = self._devices[0][0]
            found = epsilon_ranges(load_task(task, main.shape, self._mode.device), self._mode.device)
            task = self._first_that_runs(task, "float_ranges", [found] if found else [])
        return task

    def _first_that_runs(self, task: Task, field: str, choices: Iterable[object]) -> Task:
        for choice in choices:
            tried = task.model_copy(update={field: choice, "inferred": (*task.inferred, field)})
            with contextlib.suppress(Fault):
                sampler = RangeSampler(tried, self._values, self._case, random.Random(0))
                if all(map(self._try, sampler.size_samples() if field == "ranges" else sampler.float_samples([]))):
                    return tried
        return task

    def _guards(self, base: Case, other: Case, sizes: tuple[int, int]) -> Callable[[int], bool]:
        self._mode.device = META
        return size_guards(self._task, base, other, sizes)

    def scale(self) -> Task:
        """Shrinks every shape to need at most the task's `scale` times the memory that its largest shape needs."""
        task = self._task
        # Both passes get the sizes at which the backward pass, which is the larger, fits.
        cases = [self._case(shape.model_copy(update={"backward": task.backward})) for shape in task.forward_shapes]
        assert task.scale
        budget = SCALE_MARGIN * task.scale * max(case.facts.judging_bytes for case in cases)
        shapes, ranges = [], dict(task.ranges)
        for case in cases:
            sizes = self._free_sizes(case.shape)
            smaller = shrink(case, sizes, self._try, lambda facts: facts.judging_bytes / budget, 1, batch_first=True)
            if smaller.facts.judging_bytes > budget:
                reason = f"Halving the sizes at the top of the task's file does not bring shape {case.name} down"
                raise Fault("bad_task", f"{reason} to a scale of {task.scale:g}. Name smaller sizes in a task.toml.")
            shapes.append(smaller.shape.model_copy(update={"weight": case.shape.weight, "backward": False}))
            for name, size in smaller.shape.sizes.items():
                if (allowed := ranges.get(name)) and type(size) is int and size != case.shape.sizes.get(name):
                    ranges[name] = allowed.model_copy(update={"max": allowed.nearest(size)})
        unscaled = Unscaled(shapes=task.shapes, ranges=task.ranges)
        scaled = task.model_copy(update={"shapes": tuple(shapes), "ranges": ranges, "unscaled": unscaled})
        return scaled.with_backward(task.backward)

    def shrink(self, case: Case, max_bytes: int, max_flops: int) -> Case:
        """Shrinks a case for the emulator: the batch first, as kernels suit a row's width, or all sides of a matmul."""

        def excess(facts: ShapeFacts) -> float:
            return max(facts.bytes_moved / max_bytes, facts.all_flops / max_flops)

        return shrink(case, self._free_sizes(case.shape), self._try, excess, MIN_SHRUNK_SIZE, not case.facts.flops)

    def _case(self, shape: Shape) -> Case:
        with at_shape(shape.name):
            while True:
                try:
                    with blame("bad_task"), torch.no_grad():
                        return Case(shape=shape, facts=shape_facts(self._task, shape, self._mode, *self._devices[0]))
                except Fault as fault:
                    if "can't allocate memory" in str(fault.error):  # torch's CPU allocator raises a plain RuntimeError
                        raise Fault("bad_task", TOO_LARGE_FOR_CPU) from None
                    if any("triton.jit" in text for text in (self._task.source, *self._task.files.values())):
                        raise Fault("bad_task", RUNS_TRITON) from None
                    if len(self._devices) == 1 or not fake_cuda.needs_real_gpu(fault.error):
                        raise
                if self._devices.pop(0) == DEVICE_PAIRS[0]:
                    _limit_memory()

    def _try(self, shape: Shape) -> Case | None:
        with contextlib.suppress(Fault):
            return self._case(shape)
        return None

    def _values(self, shape: Shape) -> dict[str, object]:
        self._mode.device = self._devices[0][0]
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
        """Returns the shapes near the main one at which the task itself runs."""
        task, values = self._task, self._values(base := self._task.main_shape)
        sizes = {name: values.get(name) for name in sorted(size_names(ast.parse(task.source)) - task.ranges.keys())}
        integers = {name: size for name, size in sizes.items() if type(size) is int}
        usual = self._input_shapes(base.sizes)
        input_sizes = {
            name: size
            for name, size in integers.items()
            if self._input_shapes(base.sizes | {name: size + 1}) not in (usual, None)
        }
        return filter(None, map(self._try, neighbours(base, input_sizes)))

    def _input_shapes(self, sizes: dict[str, Size]) -> list[object] | None:
        self._mode.device = META
        with contextlib.suppress(Exception):
            inputs = make_inputs(load_task(self._task, Shape(name="", sizes=sizes), META), self._task, META)
            return [getattr(value, "shape", None) for value in inputs]
        return None


def _limit_memory() -> None:
    if sys.platform == "linux":
        torch.set_num_threads(1)  # each thread's stack would count against the limit
        with contextlib.suppress(ValueError):  # the limit is already lower
            limit = psutil.Process().memory_info().data + MAX_CPU_BYTES
            resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
