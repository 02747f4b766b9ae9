"""Checks each kernel on this GPU against the reference, by the judge's rules for a task's own inputs."""

import contextlib
import copy
import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kernelkiln.exporter.export_runtime import examples, fallback
from kernelkiln.exporter.export_runtime.examples import BuiltCase, sized_cases
from kernelkiln.exporter.export_runtime.launcher_step import CALLS_BEFORE_RECORDING
from kernelkiln.numerics.comparison import widen
from kernelkiln.numerics.decision import OutputComparison, WrongOutput
from kernelkiln.numerics.tolerance import ErrorLimit
from kernelkiln.numerics.wide_run import WideRun, cast_floats
from kernelkiln.runtime.dropout import DropoutMode, philox_state
from kernelkiln.runtime.gradients import by_autograd
from kernelkiln.runtime.strides import copy_into
from kernelkiln.runtime.torch_compat import spin_cycles

# A spin of this many cycles outlasts the queueing of a call, so a launch on the wrong stream reads stale inputs.
LATE_CYCLES = 10**7


Step = Callable[[BuiltCase, Any, list[Any], bool], list[Any]]
"""Runs one pass of a module on inputs, with or without the case's autocast."""


class _TestedCall(NamedTuple):
    """What the exported module was given, as it was before any write, and what came of it."""

    inputs: list[Any]
    state: torch.Tensor | None
    results: list[Any]


@dataclass
class _ExampleReference:
    """Runs one pass of an example's reference, as OutputComparison asks for it, with the kernel's dropout masks."""

    example: BuiltCase
    step: Step
    call: _TestedCall

    def native(self, inputs: list[Any]) -> list[Any]:
        return self._run(self.example.reference, inputs, True)

    def exact(self, inputs: list[Any], jitter: float = 0) -> list[Any]:
        for dtype in (torch.float64, torch.float32):
            try:
                wide = cast_floats(copy.deepcopy(self.example.reference), dtype)
                widened = [widen(value, dtype, jitter) for value in inputs]
                with WideRun(dtype):
                    return self._run(wide, widened, False)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:  # the reference does not run in this dtype
                continue
        return self.native(inputs)

    def allowance(self, output: torch.Tensor) -> ErrorLimit:
        case = self.example.case
        autocast = getattr(torch, case.autocast) if case.autocast and case.has_matmuls else None
        return ErrorLimit(output.dtype, case.tf32, self.example.operation.spec.tolerance, autocast)

    def _run(self, model: Any, inputs: list[Any], with_autocast: bool) -> list[Any]:
        self.example.reset(model)
        with contextlib.nullcontext() if self.call.state is None else DropoutMode(self.call.state).active():
            return self.step(self.example, model, self.example.writable(inputs), with_autocast)

    def check(self, what: str) -> None:
        inputs, _, results = self.call
        try:
            for result, native in zip(results, self.native(inputs), strict=True):
                if (result.shape, result.dtype) != (native.shape, native.dtype):
                    got, expected = (f"{tensor.dtype}{list(tensor.shape)}" for tensor in (result, native))
                    raise WrongOutput(f"A result is {got}, not {expected}.")
            is_backward = self.step is not _forward
            written = [] if is_backward else [f"The updated {name}" for name in self.example.written_names]
            names = [f"Result {number + 1}" for number in range(len(results) - len(written))]
            OutputComparison(self, inputs, results, is_backward, names=[*names, *written]).errors()
        except WrongOutput as error:
            raise WrongOutput(f"{what}: {error}") from None


def run(models: Sequence[Any]) -> bool:
    """Prints a line for each case, and gives whether all passed. A call that would fall back fails."""
    outcomes = list(map(_passed_cases, models))
    return None not in outcomes


def run_for_a_caller(model: Any, device: int, answer: str) -> None:
    """Tests one operation for a process that is about to call it. Writes the file `answer` unless a case fails."""
    with torch.cuda.device(device):
        if (passed := _passed_cases(model)) is not None:
            Path(answer).write_text(json.dumps(passed), encoding="utf-8")


def _passed_cases(model: Any) -> list[int] | None:
    """Gives the indices of the cases that had enough memory, or None if any failed."""
    operation, skipped, has_failed = model._kiln, [], False
    fallback.set_strict()
    operation.table.architectures.is_suspended = True
    for name, case, sizes in sized_cases(operation):
        try:
            outcome = "ok: " + ", ".join(_check(BuiltCase(model, case, sizes)))
        except torch.OutOfMemoryError:
            outcome = "skipped: too little memory is free"
            skipped.append(case)
        except Exception as error:
            has_failed, outcome = True, f"FAILED: {type(error).__name__}: {error}"
        print(f"{operation.spec.name}, {name}: {outcome}", flush=True)
    if has_failed:
        return None
    passed = [index for index, case in enumerate(operation.spec.cases) if case not in skipped]
    operation.table.architectures.remember(passed, examples.DEVICE)
    return passed


def _check(example: BuiltCase) -> list[str]:
    case, checked = example.case, []
    if case.forward is not None:
        with torch.no_grad():
            _ExampleReference(example, _forward, _plain_call(example)).check("forward")
            _ExampleReference(example, _forward, _on_another_stream(example)).check("on another stream")
            checked += ["forward", "another stream"]
            if (kernel := example.operation.spec.kernels[case.forward]).follows_the_stream and kernel.capturable:
                _ExampleReference(example, _forward, _from_a_graph(example)).check("in a CUDA graph")
                checked.append("graph replay")
            _ExampleReference(example, _forward, _after_many_calls(example)).check("forward, after many calls")
    if case.backward is not None:
        gradients = functools.partial(_gradients, torch.seed())
        _ExampleReference(example, gradients, _plain_call(example, gradients)).check("backward")
        _ExampleReference(example, gradients, _after_many_calls(example, gradients)).check("backward, after many calls")
        checked.append("backward")
    return checked


def _forward(example: BuiltCase, model: Any, inputs: list[Any], with_autocast: bool = True) -> list[Any]:
    return _with_writes(example, model, inputs, example.outputs(model, inputs, with_autocast))


def _with_writes(example: BuiltCase, model: Any, inputs: list[Any], outputs: list[Any]) -> list[Any]:
    """Gives a call's outputs and all that it wrote. They are copied if the module's next call could change them."""
    state = example.updated_state(model)
    return [x.detach().clone() if state else x for x in (*outputs, *example.written_inputs(inputs), *state)]


def _gradients(seed: int, example: BuiltCase, model: Any, inputs: list[Any], with_autocast: bool) -> list[Any]:
    inputs, leaves = example.with_gradients(model, inputs)
    outputs = example.outputs(model, inputs, with_autocast)
    # Every run gets the same values, which each dtype holds exactly. The jitter needs the global generator.
    generator = torch.Generator(outputs[0].device).manual_seed(seed)
    drawn = (torch.randn(output.shape, generator=generator, device=output.device) for output in outputs)
    return by_autograd(outputs, [x.bfloat16().to(y.dtype) for x, y in zip(drawn, outputs, strict=True)], leaves)


def _before_a_call(example: BuiltCase) -> torch.Tensor | None:
    """Resets the exported module, and gives the dropout state that its next call has to draw."""
    example.reset(example.model)
    if not example.case.has_dropout:
        return None
    device = examples.DEVICE
    with torch.random.fork_rng([torch.cuda.current_device()] if device.type == "cuda" else []):
        return philox_state(device)


def _plain_call(example: BuiltCase, step: Step = _forward) -> _TestedCall:
    inputs, state = example.inputs(), _before_a_call(example)
    return _TestedCall(inputs, state, step(example, example.model, example.writable(inputs), True))


def _after_many_calls(example: BuiltCase, step: Step = _forward) -> _TestedCall:
    """Makes a call that is replayed, if the launcher can be recorded, on other tensors than were recorded."""
    recorded = example.inputs()
    for _ in range(CALLS_BEFORE_RECORDING):
        example.reset(example.model)
        step(example, example.model, example.writable(recorded), True)
    return _plain_call(example, step)


def _refill(inputs: list[Any], fresh: list[Any]) -> None:
    for held, value in zip(inputs, fresh, strict=True):
        if isinstance(held, torch.Tensor):
            copy_into(held, value)


def _on_another_stream(example: BuiltCase) -> _TestedCall:
    held, fresh, state = example.inputs(), example.inputs(), _before_a_call(example)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        spin_cycles(LATE_CYCLES)
        _refill(held, fresh)
        results = _forward(example, example.model, held)
    torch.cuda.synchronize()
    return _TestedCall(fresh, state, results)


def _from_a_graph(example: BuiltCase) -> _TestedCall:
    held, graph = example.inputs(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = example.outputs(example.model, held)
    for _ in range(2):
        _refill(held, fresh := example.inputs())
        state = _before_a_call(example)
        graph.replay()
    return _TestedCall(fresh, state, [x.clone() for x in _with_writes(example, example.model, held, outputs)])
