"""A task at one shape, in its own precision and in float64, and the ruling on an output."""

import copy
import functools
import secrets
from typing import Any

import torch

from kernelkiln.evaluator import loading
from kernelkiln.evaluator.correctness import compare
from kernelkiln.evaluator.correctness.distributions import OWN, vary
from kernelkiln.evaluator.faults import Refusal
from kernelkiln.records import Shape, ShapeFacts, Task

FLOAT32_ROUNDING = 2**-23
# A constant parameter, such as a norm's weight of 1 or bias of 0, would let a kernel ignore it.
PARAMETER_NOISE = 0.25


class Reference:
    def __init__(self, task: Task, shape: Shape, facts: ShapeFacts, device: torch.device) -> None:
        self.facts, self._domains, self._device = facts, task.domains, device
        with device:
            self._module = loading.load_task(task, shape)
        self.model = loading.construct(self._module.Model, self._module, device)
        torch.manual_seed(secrets.randbits(63))
        for parameter in self.model.parameters():
            if parameter.is_floating_point() and parameter.numel():
                scale = float(parameter.float().square().mean().sqrt()) or 1
                parameter.add_(torch.randn_like(parameter), alpha=PARAMETER_NOISE * scale)
        self._exact_model: torch.nn.Module | None = copy.deepcopy(self.model).double()

    @property
    def has_float64(self) -> bool:
        return self._exact_model is not None

    def draw(self, distribution: str) -> list[Any]:
        """Fresh inputs. The seed is secret, since the kernel's process has the task's source too."""
        torch.manual_seed(secrets.randbits(63))
        drawn = dict(
            zip(
                (given.name for given in self.facts.inputs),
                loading.make_inputs(self._module, self._device),
                strict=True,
            )
        )
        return loading.arguments(
            self.facts, lambda name, _: vary(drawn[name], distribution, self._domains.get(name, "real"))
        )

    def native(self, inputs: list[Any]) -> list[torch.Tensor]:
        return loading.as_outputs(self.model(*map(_copy, inputs)))

    def exact(self, inputs: list[Any], jitter: float = 0) -> list[torch.Tensor]:
        """With `jitter`, each input value is first moved up or down by that share."""
        if self._exact_model is not None:
            try:
                return loading.as_outputs(self._exact_model(*(_widen(value, jitter) for value in inputs)))
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:  # it fixes a type of its own, or an operation has no float64 form
                self._exact_model = None
        return self.native(inputs)

    def check_itself(self) -> None:
        """Refuses a task on which no comparison could tell a right kernel from a wrong one."""
        inputs = self.draw(OWN)
        first, exact = self.native(inputs), self.exact(inputs)
        loading.outputs_match_the_task(first[0] if self.facts.returns_tensor else first, self.facts)
        if any(bool(output.isnan().any()) for output in first):
            raise Refusal("bad_task", "The reference gives NaN on the task's own inputs.")
        for output, other in zip(first * 2, exact + self.native(inputs), strict=True):
            if output.is_floating_point() and compare.largest_error(output, other) > compare.MAX_REFERENCE_ERROR:
                raise Refusal("bad_task", "The reference disagrees with itself: it is random, or unstable.")

    def depends_on_inputs(self) -> bool:
        first = self.native(self.draw(OWN))
        others = (self.native(self.draw(distribution)) for distribution in (OWN, "signed", "large"))
        return any(not all(map(torch.equal, first, other)) for other in others)

    def rule(self, inputs: list[Any], outputs: list[torch.Tensor], distribution: str) -> float | None:
        """The largest error, or None where the reference has no dependable answer on these inputs."""
        exacts = self.exact(inputs)
        # Most outputs pass the minimum limit, and then these two are never computed.
        natives = functools.cache(lambda: self.native(inputs))
        jittered = functools.cache(lambda: self.exact(inputs, FLOAT32_ROUNDING))
        errors = []
        for number, (output, exact) in enumerate(zip(outputs, exacts, strict=True)):
            error = compare.largest_error(output, exact)
            if error > compare.minimum_limit(output.dtype):
                native = natives()[number]
                if torch.equal(output, native):
                    continue  # an index that float64 would choose otherwise, say
                own_error = compare.largest_error(native, exact)
                condition = compare.largest_error(jittered()[number], exact)
                unsound = own_error > compare.MAX_REFERENCE_ERROR or condition > compare.MAX_CONDITION
                if distribution != OWN and (unsound or bool(exact.isnan().any())):
                    return None
                limit = compare.error_limit(output.dtype, min(own_error, compare.MAX_REFERENCE_ERROR), condition)
                if error > limit:
                    which = f"Output {number}" if len(outputs) > 1 else "The output"
                    raise Refusal("incorrect", f"{which} {compare.describe_mismatch(output, exact, limit)}")
            errors.append(error)
        return max(errors, default=0.0)


def _copy(value: Any) -> Any:
    """The reference may work in place."""
    return value.clone() if isinstance(value, torch.Tensor) else value


def _widen(value: Any, jitter: float) -> Any:
    if not (isinstance(value, torch.Tensor) and value.is_floating_point()):
        return _copy(value)
    wide = value.to(torch.float64, copy=True)
    return wide.mul_(torch.empty_like(wide).bernoulli_().mul_(2 * jitter).add_(1 - jitter)) if jitter else wide
