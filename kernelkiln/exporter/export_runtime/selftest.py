"""Checks each kernel on this GPU against the reference in float64, with the judge's tolerance."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernelkiln.exporter.export_runtime import fallback
from kernelkiln.exporter.export_runtime.examples import Example, sized_cases
from kernelkiln.numerics import comparison
from kernelkiln.numerics.tolerance import FLOAT32_ROUNDING, Allowance
from kernelkiln.runtime.gradients import as_outputs, by_autograd

# Indices differ where scores tie, which in a 16-bit type is often.
MAX_SHARE_OF_TIES = 0.25
# Longer than a call takes to queue.
LATE_CYCLES = 10**7

Pass = Callable[[Any, list[Any]], list[Any]]


class Mismatch(Exception):
    pass


def run(models: Sequence[Any]) -> bool:
    """Prints a line for each case. A call that would fall back fails."""
    passed = True
    fallback.set_strict()
    for model in models:
        for name, case, sizes in sized_cases(model._kiln):
            try:
                outcome = "ok: " + ", ".join(_check(Example(model, case, sizes)))
            except torch.OutOfMemoryError:
                outcome = "skipped: too little memory is free"
            except Exception as error:
                passed, outcome = False, f"FAILED: {type(error).__name__}: {error}"
            print(f"{model._kiln.spec.name}, {name}: {outcome}", flush=True)
    return passed


def _check(example: Example) -> list[str]:
    case, checked = example.case, []
    if case.forward is not None:
        with torch.no_grad():
            inputs = example.inputs()
            _compare(example, _forward, inputs, _forward(example.model, inputs), "the output")
            _compare(example, _forward, *_on_another_stream(example), "on another stream, the output")
            checked += ["forward", "another stream"]
            if (kernel := example.operation.spec.kernels[case.forward]).follows_the_stream and kernel.capturable:
                _compare(example, _forward, *_from_a_graph(example), "in a CUDA graph, the output")
                checked.append("graph replay")
    if case.backward is not None:
        inputs, seed = example.inputs(), torch.seed()

        def gradients(model: Any, given: list[Any]) -> list[Any]:
            given, leaves = example.with_gradients(model, given)
            outputs = as_outputs(model(*given))
            torch.manual_seed(seed)
            # Values that every type holds exactly, so that all three modules get the same.
            seeds = [torch.randn(output.shape, device=output.device).bfloat16().to(output.dtype) for output in outputs]
            return by_autograd(outputs, seeds, leaves)

        _compare(example, gradients, inputs, gradients(example.model, inputs), "a gradient")
        checked.append("backward")
    return checked


def _forward(model: Any, inputs: list[Any]) -> list[Any]:
    return as_outputs(model(*inputs))


def _refill(inputs: list[Any], fresh: list[Any]) -> None:
    for held, value in zip(inputs, fresh, strict=True):
        if isinstance(held, torch.Tensor):
            held.copy_(value)


def _on_another_stream(example: Example) -> tuple[list[Any], list[Any]]:
    inputs, fresh = example.inputs(), example.inputs()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(LATE_CYCLES)
        _refill(inputs, fresh)
        outputs = _forward(example.model, inputs)
    torch.cuda.synchronize()
    return inputs, outputs


def _from_a_graph(example: Example) -> tuple[list[Any], list[Any]]:
    inputs, graph = example.inputs(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = _forward(example.model, inputs)
    for _ in range(2):
        _refill(inputs, example.inputs())
        graph.replay()
    return inputs, [output.clone() for output in outputs]


def _compare(example: Example, step: Pass, inputs: list[Any], results: list[Any], what: str) -> None:
    natives = step(example.reference, inputs)
    try:
        wide = copy.deepcopy(example.reference).double()
        exacts, jittered = (
            step(wide, [_widened(value, jitter) for value in inputs]) for jitter in (0, FLOAT32_ROUNDING)
        )
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:  # it does not run in float64
        exacts = jittered = natives
    for result, native, exact, moved in zip(results, natives, exacts, jittered, strict=True):
        if (result.shape, result.dtype) != (native.shape, native.dtype):
            raise Mismatch(f"{what} is {result.dtype}{list(result.shape)}, not {native.dtype}{list(native.shape)}")
        if not result.is_floating_point():
            if int(((result != native) & (result != exact)).sum()) > MAX_SHARE_OF_TIES * result.numel():
                raise Mismatch(f"{what} {comparison.describe_mismatch(result, exact, 0)}")
            continue
        allowance = Allowance(result.dtype, example.case.tf32, example.operation.spec.tolerance)
        error, usual, condition = (
            comparison.rounding_error(own, exact, allowance.fixed_scale) for own in (result, native, moved)
        )
        if not error <= (limit := allowance.limit(usual, condition)):
            raise Mismatch(f"{what} {comparison.describe_mismatch(result, exact, limit, allowance.fixed_scale)}")


def _widened(value: Any, jitter: float) -> Any:
    if not (isinstance(value, torch.Tensor) and value.is_floating_point()):
        return value
    wide = value.double()
    return wide * (1 + jitter * torch.randn_like(wide).sign())
