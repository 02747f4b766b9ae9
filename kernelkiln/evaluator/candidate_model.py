"""Builds a kernel's or a baseline's module in a candidate worker, and moves its tensors through the shared buffer."""

import contextlib
import copy
import functools
import gc
import math
import pkgutil
import sys
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from kernelkiln.evaluator import backward, loading, task_source
from kernelkiln.evaluator.backends import backend_of
from kernelkiln.evaluator.backends.base import MODULE_NAME, FormBackend
from kernelkiln.evaluator.confinement import sandbox
from kernelkiln.evaluator.correctness.results import EarlierResults, check_aliases
from kernelkiln.evaluator.correctness.weights import WeightMapper
from kernelkiln.evaluator.faults import Fault, blame
from kernelkiln.evaluator.gpu import tf32_flags
from kernelkiln.evaluator.gpu.cuda_graphs import Graph
from kernelkiln.evaluator.gpu.hardware import GpuHardware
from kernelkiln.evaluator.gpu.launch_counter import LaunchCounter
from kernelkiln.evaluator.gpu.shared_buffer import SharedBuffer
from kernelkiln.evaluator.pytorch_baselines import BASELINES
from kernelkiln.evaluator.timing.state_keeper import StateKeeper
from kernelkiln.evaluator.timing.timer import Timer
from kernelkiln.records import LAUNCHER_FILE, OWN_WEIGHT, Case, Kernel, Task, Weights
from kernelkiln.runtime.dropout import DropoutMode
from kernelkiln.runtime.kernels import replace_backend
from kernelkiln.runtime.launch import Backend
from kernelkiln.runtime.module_tensors import named_tensors
from kernelkiln.runtime.torch_compat import keep_compiled_backward_buffers, reuse_compiled_backward_buffers


class CandidateModel:
    """The loading half of `CandidateWorker`. `_loaded` is the kernel, or None in a worker for baselines."""

    _hardware: GpuHardware
    _timer: Timer
    _model: Callable[..., Any]
    """What a call runs, on flat inputs: the module, its compiled form or its backward pass."""
    _captured: tuple[Graph, object] | None = None
    _original: Callable[[], torch.nn.Module]
    _held: list[torch.Tensor]
    """The last result. A baseline keeps it too, so that its memory is used as a kernel's is."""
    _queued: tuple[Callable[[], object], StateKeeper] | None = None
    _first_inputs: list[Any] | None = None
    _loaded: FormBackend | None = None
    _baseline: str | None = None
    _task_module: ModuleType

    def attach(self, hardware: str, timer_kind: str) -> None:
        """Starts CUDA and the timer before any kernel code loads."""
        torch.set_grad_enabled(False)
        self._hardware = pkgutil.resolve_name(hardware)()
        self._timer = self._hardware.timer(timer_kind)
        self._send_launches_to(self._hardware.backend)
        self._renamed: set[tuple[str, str]] = set()

    def load_task_state(self, task: Task, shared: str) -> None:
        self._task, self._window = task, self._hardware.open_shared(shared)
        tf32_flags.reset_defaults()

    def unload_task(self) -> None:
        """Drops every reference to the task's tensors, so that the baselines' worker can serve another task."""
        modules = "_module", "_model", "_original", "_weight_mapper", "_task_module"
        for held in (*modules, "_buffer", "_earlier", "_held", "_queued"):
            vars(self).pop(held, None)
        torch.compiler.reset()
        gc.collect()
        self._hardware.close_shared()

    def load_kernel(self, kernel: Kernel, prebuilt: Path) -> None:
        assert sandbox.current
        sandbox.current.narrow()  # the shared buffer is open, so /dev/shm can close
        self._memory_bytes = self._hardware.limit_memory()
        self._loaded = backend_of(kernel)
        with self._running():
            self._loaded.load(task_source.load_task(self._task, self._task.shapes[0], self._hardware.device), prebuilt)

    def choose_baseline(self, name: str) -> None:
        """Has this worker run one of BASELINES, or one of the task's own."""
        self._baseline = name

    def load_case(self, case: Case) -> list[str]:
        """Builds the module for one shape. Returns the weights that must not be randomised."""
        device, self._captured, self._queued, self._first_inputs = self._hardware.device, None, None, None
        self._case, self._buffer, self._earlier = case, SharedBuffer(case.facts, self._window, device), EarlierResults()
        with self._running():
            self._task_module = task_source.load_task(self._task, case.shape, device)
            self._original = self._constructor(self._task_module.Model)
            self._weight_mapper = WeightMapper(self._constructor(self._own_class()), self._original, case.facts)
            self._hardware.synchronize()
        return self._weight_mapper.kept

    def load_weights(self) -> Weights:
        with self._running():
            matched = self._fit(self._weight_mapper)
            self._renamed |= {(name, path) for name, path in self._weight_mapper.pairs.items() if name != path}
            self._hardware.synchronize()
        return matched

    def switch_to_eval_mode(self) -> None:
        with self._running():
            self._module.eval()

    def renamed_weights(self) -> tuple[tuple[str, str], ...]:
        return tuple(sorted(self._renamed))

    def _constructor(self, model_class: Any) -> Callable[[], torch.nn.Module]:
        return functools.partial(loading.construct, model_class, self._task_module, self._task, self._hardware.device)

    def _own_class(self) -> Any:
        if self._loaded:
            return self._loaded.model_class(self._task_module)
        if self._baseline not in self._task.baselines:
            return self._task_module.Model
        torch.compiler.reset()  # Dynamo would find the last copy's compiled code, which needs that copy's globals
        with self._hardware.device:
            names = vars(task_source.load_baseline(self._task, self._baseline))
        found = names.get("ModelNew", names.get("Model"))
        if not (isinstance(found, type) and issubclass(found, torch.nn.Module)) or found is self._task_module.Model:
            raise Fault("rejected", "It must define Model or ModelNew, a subclass of torch.nn.Module.")
        return found

    def _reloaded_class(self) -> Any:
        """Runs a launcher's file again, so that the class has none of the scratch space that the file's names hold.

        A file that registers operators is not run again, since that would replace those of the loaded class.
        """
        if not self._loaded or "library" in self._loaded.kernel.files.get(LAUNCHER_FILE, "library"):
            return self._own_class()
        fresh, loaded = copy.copy(self._loaded), sys.modules[MODULE_NAME]
        try:
            fresh.load(self._task_module)
            return fresh.model_class(self._task_module)
        except Exception:  # nothing requires that a file can run twice
            return self._own_class()
        finally:
            sys.modules[MODULE_NAME] = loaded

    def _fit(self, mapper: WeightMapper, repeats_backward: bool = True) -> Weights:
        model, matched = mapper.fit(self._buffer.state)
        self._module, self._paths = model, mapper.pairs
        if self._baseline:  # the baselines' worker has run other tasks
            tf32_flags.set_tf32(self._case.facts.tf32)
        self._model = self._baseline_call(model, repeats_backward) if self._baseline else self._kernel_call(model)
        return matched

    def _baseline_call(self, model: torch.nn.Module, repeats_backward: bool) -> Callable[..., Any]:
        """The wall clock repeats a backward pass on one forward pass, so that must not free or reuse what was saved."""
        facts = self._case.facts
        run: Callable[..., Any] = model
        if (options := BASELINES.get(str(self._baseline))) is not None:
            torch.compiler.reset()
            run = torch.compile(model, dynamic=False, options=options)
        forward = loading.flat_forward(run, facts, self._hardware.device)
        if not facts.backward:
            return forward
        (keep_compiled_backward_buffers if repeats_backward else reuse_compiled_backward_buffers)()
        return backward.Autograd(model, forward, facts.backward, self._paths, retain_graph=repeats_backward)

    def _kernel_call(self, model: torch.nn.Module) -> Callable[..., Any]:
        assert self._loaded
        facts, device = self._case.facts, self._hardware.device
        if self._loaded.kernel.backward or not facts.backward:
            return backward.own_call(model, self._loaded.kernel, facts, device, self._paths)
        (original := self._original()).load_state_dict(self._buffer.state, strict=False)
        self._module, self._paths = original, {}
        gradients = backward.Autograd(original, loading.flat_forward(original, facts, device), facts.backward)

        def with_the_references_masks(*inputs: Any) -> Any:
            with DropoutMode().active():
                return gradients(*inputs)

        return with_the_references_masks if facts.dropouts else gradients

    @property
    def _runs_forward_first(self) -> bool:
        is_baselines = isinstance(self._model, backward.Autograd) and not self._loaded
        return is_baselines or isinstance(self._model, backward.OwnBackward)

    def _pending(self, inputs: list[Any]) -> backward.PendingCall:
        """Runs what is not timed: the forward pass before a baseline's backward, or before a backward method."""
        model = self._model
        if self._runs_forward_first and isinstance(model, backward.GradientFunction):
            return model.after_forward(inputs)
        return backward.PendingCall(functools.partial(model, *inputs))

    def _send_launches_to(self, backend: Backend) -> None:
        self._counter = LaunchCounter(backend)
        replace_backend(self._counter)

    def _updated_state(self) -> list[torch.Tensor]:
        """Returns the module's counterparts of the tensors that the reference updates."""
        held, found = named_tensors(self._module) if self._buffer.updated_state else {}, []
        for name, wanted in self._case.facts.updated_state.items():
            tensor = held.get(self._paths.get(name, name))
            if tensor is None or tensor.numel() != math.prod(wanted.shape):
                reason = f"The reference updates self.{name}, a {wanted}, and ModelNew has no such tensor."
                raise Fault("incorrect", reason)
            found.append(tensor)
        return found

    def _written(self, inputs: list[Any]) -> dict[str, torch.Tensor]:
        facts = self._case.facts
        given = [value for arg, value in zip(facts.inputs, inputs, strict=True) if arg.name in facts.writes]
        return dict(zip(facts.writes, (*given, *self._updated_state()), strict=True))

    def _keep(self, names: Collection[str]) -> StateKeeper:
        """Keeps the present values of some of the tensors that a call writes."""
        return StateKeeper(
            lambda: [found for name, found in self._written(self._buffer.inputs).items() if name in names]
        )

    def _load_state(self) -> None:
        for name, tensor in zip(self._buffer.updated_state, self._updated_state(), strict=True):
            tensor.copy_(self._buffer.state[name].reshape(tensor.shape))
        if self._buffer.generator_seed is not None:
            task_source.seed(int(self._buffer.generator_seed), self._hardware.device)

    def _tensors_among(self, inputs: list[Any]) -> list[torch.Tensor]:
        """Returns all that an output may be a view of: inputs, updated state, and weights as the reference's is."""
        names = (alias.of for alias in self._case.facts.aliases.values())
        viewed = [name.removeprefix(OWN_WEIGHT) for name in names if name.startswith(OWN_WEIGHT)]
        held = named_tensors(self._module) if viewed else {}
        weights = (held.get(self._paths.get(name, name)) for name in viewed)
        return [value for value in (*inputs, *self._updated_state(), *weights) if isinstance(value, torch.Tensor)]

    def _outputs_of(self, returned: object) -> list[torch.Tensor]:
        loose_scalars = bool(self._loaded and self._loaded.accepts_loose_scalars)
        outputs = loading.check_output_shapes(returned, self._case.facts, loose_scalars)
        if any(output.device != self._hardware.device for output in outputs):
            raise Fault("incorrect", "It returned a tensor that is not on the GPU.")
        return outputs

    def _return_outputs(self, returned: object, inputs: list[Any]) -> bool:
        outputs = self._held = self._outputs_of(returned)
        if self._loaded:
            check_aliases(self._case.facts, outputs, self._written(inputs))
            self._earlier.check_not_overwritten(outputs, self._tensors_among(inputs))
        self._copy_out(outputs)
        return any(shared.shape != output.shape for shared, output in zip(self._buffer.outputs, outputs, strict=True))

    def _copy_out(self, outputs: list[torch.Tensor]) -> None:
        places = (*self._buffer.outputs, *self._buffer.updated_state.values())
        for shared, result in zip(places, (*outputs, *self._updated_state()), strict=True):
            shared.copy_(result.reshape(shared.shape))
        self._hardware.synchronize()

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        """Blames the kernel for any exception inside. A failed build is reported in place of whatever it led to."""
        try:
            with blame("crashed"):
                yield
        except Fault:
            if self._loaded and self._loaded.failed_build:
                raise self._loaded.failed_build from None
            raise
