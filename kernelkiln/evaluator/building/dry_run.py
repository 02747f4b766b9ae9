"""The worker that finds which kernels to compile, and early faults, by running a launcher on fake CUDA tensors."""

import contextlib
import itertools
import traceback
from collections import defaultdict
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from kernelkiln.evaluator import backward, loading, task_source
from kernelkiln.evaluator.backends import backend_of, triton_hooks
from kernelkiln.evaluator.building.fake_cuda import META, FakeCudaTensors, fake_device_queries, needs_real_gpu
from kernelkiln.evaluator.building.instantiations import check_not_compiled_per_size
from kernelkiln.evaluator.building.interfaces import WantedKernel
from kernelkiln.evaluator.correctness import weights
from kernelkiln.evaluator.correctness.rules import at_a_sample, at_shape, check_kernel_launched
from kernelkiln.evaluator.faults import Fault, blame, format_user_frames
from kernelkiln.evaluator.tuning.launcher import Setting
from kernelkiln.evaluator.tuning.tuner import Knob, nearest_first
from kernelkiln.evaluator.tuning.worker import load_with
from kernelkiln.records import Case, Gpu, Kernel, Task
from kernelkiln.runtime import DeviceFacts, LaunchError
from kernelkiln.runtime.arguments import convert
from kernelkiln.runtime.compiler import compile_kernel
from kernelkiln.runtime.kernels import replace_backend
from kernelkiln.runtime.launch import Launch
from kernelkiln.runtime.sources import Source

# The limit at one shape. Settings that change only a grid ask for no new kernel, and could go on for long.
MAX_DRY_RUN_SETTINGS = 100


@dataclass(frozen=True)
class _RecordedLaunch:
    launch: Launch
    shape: str
    frames: str


class _LaunchRecorder:
    """Records launches and compiles nothing, so that the launcher and the compiler have separate time limits."""

    def __init__(self, facts: DeviceFacts) -> None:
        self.facts, self.shape, self.launches = facts, "", 0
        self.recorded: list[_RecordedLaunch] = []

    def device_facts(self) -> DeviceFacts:
        return self.facts

    def launch(self, launch: Launch) -> None:
        self.recorded.append(_RecordedLaunch(launch, self.shape, format_user_frames(traceback.extract_stack())))
        self.count(0 not in launch.grid)

    def count(self, launched: bool = True) -> None:
        self.launches += launched

    def blocks_per_sm(self, source: Source, kernel: str, threads: int, shared_bytes: int) -> int:
        return 1  # only a driver knows the number, but 1 holds for every kernel that can launch at all

    def workspace(self, source: Source, count: int) -> torch.Tensor:
        return torch.zeros(count, dtype=torch.int32, device=META)


class _CallsExtension(BaseException):
    """Ends a dry run at a call into C++. It is no Exception, so that a launcher's own `except` does not catch it."""


class _ExtensionStub:
    """Takes the place of an extension, whose C++ would need real tensors."""

    def __getattr__(self, name: str) -> Any:
        return mock.Mock(side_effect=_CallsExtension)


class DryRunWorker:
    _has_extension = False

    def dry_run(
        self, task: Task, required: list[Case], optional: list[Case], kernel: Kernel, gpu: Gpu, prebuilt: Path | None
    ) -> str | None:
        """Runs the launcher at each shape. Returns the error that stopped it, if that only means it needs a GPU."""
        fake_device_queries(gpu)
        FakeCudaTensors(META).hold()
        self._recorder = _LaunchRecorder(DeviceFacts(**gpu.model_dump()))
        self._required = self._recorder.recorded
        self._samples = {case.name: case.shape for case in required if case.shape not in task.shapes}
        self._loaded = backend_of(kernel)
        self._loaded.open_library = self._stub_extension
        replace_backend(self._recorder)
        try:
            with blame("crashed"), torch.no_grad():
                if self._loaded.imports_triton:
                    triton_hooks.compile_only(gpu, self._recorder.count)
                self._loaded.load(task_source.load_task(task, required[0].shape, META), prebuilt)
            for case in required:
                with contextlib.nullcontext() if case.shape in task.shapes else at_a_sample():
                    self._run_launcher(task, case)
        except _CallsExtension:
            return None
        except Fault as fault:
            if self._loaded.failed_build:
                raise self._loaded.failed_build from None
            # An extension that was not loaded has not registered its operators either.
            if fault.status == "crashed" and (self._has_extension or needs_real_gpu(fault.error)):
                return fault.reason
            raise
        self._required = list(self._recorder.recorded)
        for case in optional:
            with contextlib.suppress(Fault, _CallsExtension):
                self._run_launcher(task, case)
        return None

    def try_settings(self, task: Task, case: Case, allowance: int) -> None:
        """Runs the launcher under other settings, until they have asked for `allowance` more kernels.

        At a shape that is not timed, it varies only the knobs that have one value for all shapes.
        """

        def knobs_under(setting: Setting) -> list[Knob]:
            with contextlib.suppress(Fault), blame("crashed"):
                recorder = load_with(self._loaded, task_source.load_task(task, case.shape, META), setting)
                self._run_launcher(task, case)
                return [knob for knob in recorder.knobs() if case.shape in task.timed_shapes or not knob.by_shape]
            return []

        most = len(self.wanted(True)) + allowance
        for _ in itertools.islice(nearest_first(knobs_under), MAX_DRY_RUN_SETTINGS):
            if len(self.wanted(True)) >= most:
                break

    def wanted(self, for_every_sample: bool) -> list[WantedKernel]:
        """Lists the instantiations to compile. Unless `for_every_sample`, it skips those of a single sampled size."""
        shapes = self._shapes_by_instantiation()
        self._wanted = {
            key: None for key, names in shapes.items() if for_every_sample or not self._is_of_one_sample(names)
        }
        return [WantedKernel(function=function, source=astuple(source)) for source, function in self._wanted]

    def check_instantiations(self, task: Task) -> None:
        """Refuses a launcher that would compile at each new size of a batch or a sequence."""
        launched_at: dict[str, set[str]] = {}
        for (source, function), shapes in self._shapes_by_instantiation().items():
            launched_at.setdefault(" ".join((function, *source.flags)), set()).update(shapes)
        with at_a_sample():
            check_not_compiled_per_size(task, list(self._samples.values()), launched_at)

    def _shapes_by_instantiation(self) -> dict[tuple[Source, str], set[str]]:
        shapes = defaultdict(set)
        for recorded in self._recorder.recorded:
            shapes[recorded.launch.source, recorded.launch.kernel].add(recorded.shape)
        return shapes

    def _is_of_one_sample(self, names: set[str]) -> bool:
        """Whether the shapes are all one sample. Its two passes, and its copies with other floats, count as one."""
        sizes = {repr(self._samples[name].sizes) if name in self._samples else None for name in names}
        return len(sizes) == 1 and None not in sizes

    def check_launches(self) -> None:
        """Checks each launch of the instantiations that `wanted` last gave against its kernel's signature."""
        facts = self._recorder.facts
        for recorded in self._required:
            if ((launch := recorded.launch).source, launch.kernel) not in self._wanted:
                continue
            with blame("crashed"):
                binary = compile_kernel(launch.source, launch.kernel, facts.arch)
            with at_shape(recorded.shape):
                try:
                    launch.check_limits(facts)
                    convert(launch.kernel, binary.parameters, launch.arguments)
                except LaunchError as error:
                    raise Fault("crashed", f"LaunchError: {error}{recorded.frames}") from None

    def _run_launcher(self, task: Task, case: Case) -> None:
        self._recorder.shape, kernel, wanted = case.name, self._loaded.kernel, case.facts.backward
        if not kernel.works_at(case.shape):
            return
        with at_shape(case.name), blame("crashed"), torch.no_grad():
            module = task_source.load_task(task, case.shape, META)
            model: Any = loading.construct(self._loaded.model_class(module), module, task, META)
            weights.prepare(model)
            run = backward.own_call(model, kernel, case.facts, META)
            inputs = loading.arguments(case.facts, lambda _, tensor: loading.allocate(tensor, META))
            call = run.after_forward(inputs).run if isinstance(run, backward.OwnBackward) else lambda: run(*inputs)
            before = self._recorder.launches
            returned = call()
            if self._recorder.launches == before and self._has_extension:
                raise _CallsExtension  # the extension may be called through torch.ops, or only at another shape
            check_kernel_launched(self._recorder.launches - before, case.shape.backward)
            if not (wanted and kernel.backward == "autograd"):  # autograd needs real weights, to pair them
                loading.check_output_shapes(returned, case.facts, self._loaded.accepts_loose_scalars)

    def _stub_extension(self, *_: object) -> _ExtensionStub:
        self._has_extension = True
        return _ExtensionStub()
