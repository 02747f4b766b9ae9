"""Checks each kernel on this GPU against the reference, by the judge's rules for a task's own inputs."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kernelkiln.exporter.export_runtime import fallback
from kernelkiln.exporter.export_runtime.examples import BuiltCase, sized_cases
from kernelkiln.numerics.comparison import widen
from kernelkiln.numerics.decision import OutputComparison, WrongOutput
from kernelkiln.numerics.tolerance import ErrorLimit
from kernelkiln.runtime.gradients import as_outputs, by_autograd
from kernelkiln.runtime.torch_compat import spin_cycles

# A spin of this many cycles outlasts the queueing of a call, so a launch on the wrong stream reads stale inputs.
LATE_CYCLES = 10**7


@dataclass
class _ExampleReference:
    """Runs one pass of an example's reference, as OutputComparison asks for it."""

    example: BuiltCase
    step: Callable[[Any, list[Any]], list[Any]]

    def native(self, inputs: list[Any]) -> list[Any]:
        return self.step(self.example.reference, inputs)

    def exact(self, inputs: list[Any], jitter: float = 0) -> list[Any]:
        for dtype in (torch.float64, torch.float32):
            try:
                wide = copy.deepcopy(self.example.reference).to(dtype)
                return self.step(wide, [widen(value, dtype, jitter) for value in inputs])
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:  # the reference does not run in this dtype
                continue
        return self.native(inputs)

    def allowance(self, output: torch.Tensor) -> ErrorLimit:
        return ErrorLimit(output.dtype, self.example.case.tf32, self.example.operation.spec.tolerance)

    def check(self, inputs: list[Any], results: list[Any], what: str) -> None:
        try:
            for result, native in zip(results, self.native(inputs), strict=True):
                if (result.shape, result.dtype) != (native.shape, native.dtype):
                    got, expected = (f"{tensor.dtype}{list(tensor.shape)}" for tensor in (result, native))
                    raise WrongOutput(f"A result is {got}, not {expected}.")
            OutputComparison(self, inputs, results, is_backward=self.step is not _forward).errors()
        except WrongOutput as error:
            raise WrongOutput(f"{what}: {error}") from None


def run(models: Sequence[Any]) -> bool:
    """Prints a line for each case, and gives whether all passed. A call that would fall back fails."""
    passed = True
    fallback.set_strict()
    for model in models:
        for name, case, sizes in sized_cases(model._kiln):
            try:
                outcome = "ok: " + ", ".join(_check(BuiltCase(model, case, sizes)))
            except torch.OutOfMemoryError:
                outcome = "skipped: too little memory is free"
            except Exception as error:
                passed, outcome = False, f"FAILED: {type(error).__name__}: {error}"
            print(f"{model._kiln.spec.name}, {name}: {outcome}", flush=True)
    return passed


def _check(example: BuiltCase) -> list[str]:
    case, checked, forward = example.case, [], _ExampleReference(example, _forward)
    if case.forward is not None:
        with torch.no_grad():
            inputs = example.inputs()
            forward.check(inputs, _forward(example.model, inputs), "forward")
            forward.check(*_on_another_stream(example), "on another stream")
            checked += ["forward", "another stream"]
            if (kernel := example.operation.spec.kernels[case.forward]).follows_the_stream and kernel.capturable:
                forward.check(*_from_a_graph(example), "in a CUDA graph")
                checked.append("graph replay")
    if case.backward is not None:
        inputs, seed = example.inputs(), torch.seed()

        def gradients(model: Any, given: list[Any]) -> list[Any]:
            given, leaves = example.with_gradients(model, given)
            outputs = as_outputs(model(*given))
            # Every run gets the same values, which each dtype holds exactly. The jitter needs the global generator.
            generator = torch.Generator(outputs[0].device).manual_seed(seed)
            drawn = (torch.randn(output.shape, generator=generator, device=output.device) for output in outputs)
            return by_autograd(outputs, [x.bfloat16().to(y.dtype) for x, y in zip(drawn, outputs, strict=True)], leaves)

        _ExampleReference(example, gradients).check(inputs, gradients(example.model, inputs), "backward")
        checked.append("backward")
    return checked


def _forward(model: Any, inputs: list[Any]) -> list[Any]:
    return as_outputs(model(*inputs))


def _refill(inputs: list[Any], fresh: list[Any]) -> None:
    for held, value in zip(inputs, fresh, strict=True):
        if isinstance(held, torch.Tensor):
            held.copy_(value)


def _on_another_stream(example: BuiltCase) -> tuple[list[Any], list[Any]]:
    inputs, fresh = example.inputs(), example.inputs()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        spin_cycles(LATE_CYCLES)
        _refill(inputs, fresh)
        outputs = _forward(example.model, inputs)
    torch.cuda.synchronize()
    return inputs, outputs


def _from_a_graph(example: BuiltCase) -> tuple[list[Any], list[Any]]:
    inputs, graph = example.inputs(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = _forward(example.model, inputs)
    for _ in range(2):
        _refill(inputs, example.inputs())
        graph.replay()
    return inputs, [output.clone() for output in outputs]
