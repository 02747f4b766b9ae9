"""A task at one shape, in its own precision and in a wider one."""

import copy
import functools
import secrets
from collections.abc import Collection
from typing import Any

import torch

from kernelkiln.evaluator import backward, loading
from kernelkiln.evaluator.correctness import compare, weights
from kernelkiln.evaluator.correctness.distributions import OWN, Variation, vary
from kernelkiln.evaluator.correctness.tolerance import MAX_REFERENCE_ERROR, Allowance
from kernelkiln.evaluator.faults import Refusal
from kernelkiln.records import Case, Task
from kernelkiln.runtime.gradients import as_outputs


class Reference:
    """The weights named in `kept` are not randomised."""

    def __init__(self, task: Task, case: Case, device: torch.device, kept: Collection[str] = ()) -> None:
        self.task, self.facts, self._device = task, case.facts, device
        loading.set_precision(task)
        self._module = loading.load_task(task, case.shape, device)
        self.model = loading.construct(self._module.Model, self._module, task, device)
        _seed_secretly(device)
        weights.randomise(self.model, set(kept))
        self._wide_types = [torch.float64, torch.float32]
        self._wide_model: torch.nn.Module | None = None

    @property
    def has_float64(self) -> bool:
        return torch.float64 in self._wide_types

    def allowance(self, output: torch.Tensor) -> Allowance:
        return Allowance(output.dtype, self.facts.precision == "tf32", self.task.tolerance)

    def draw(self, variation: Variation) -> list[Any]:
        _seed_secretly(self._device)
        values, wanted = loading.make_inputs(self._module, self.task, self._device), self.facts.backward
        gradients = (given.tensor for given in self.facts.drawn_inputs[len(values) :] if given.tensor)
        values += [loading.allocate(tensor, self._device).normal_() for tensor in gradients]
        drawn = dict(zip((given.name for given in self.facts.drawn_inputs), values, strict=True))
        drawn |= {name: vary(drawn[name], variation.change) for name in variation.inputs}
        if wanted:
            outputs = as_outputs(self.model(*(drawn[name] for name in wanted.inputs)))
            drawn |= zip((given.name for given in self.facts.inputs[len(drawn) :]), outputs, strict=True)
        return loading.arguments(self.facts, lambda name, _: drawn[name])

    def native(self, inputs: list[Any]) -> list[torch.Tensor]:
        return self._run(self.model, list(map(_copy, inputs)))

    def changes_input(self, inputs: list[Any], place: int) -> bool:
        copies = list(map(_copy, inputs))
        version = copies[place]._version
        self._run(self.model, copies)
        return bool(copies[place]._version != version)

    def exact(self, inputs: list[Any], jitter: float = 0) -> list[torch.Tensor]:
        """In the widest type that fits and runs. With `jitter`, each input value first moves by that share."""
        while self._wide_types:
            dtype = self._wide_types[0]
            try:
                if self._wide_model is None:
                    self._wide_model = copy.deepcopy(self.model).to(dtype)
                with loading.tf32_set_to(False):
                    return self._run(self._wide_model, [_widen(value, dtype, jitter) for value in inputs])
            except RuntimeError:  # it fixes a type of its own, an operation lacks this one, or memory ran out
                self._wide_types, self._wide_model = self._wide_types[1:], None
        return self.native(inputs)

    def _run(self, model: torch.nn.Module, inputs: list[Any]) -> list[torch.Tensor]:
        return as_outputs((backward.Autograd(model, self.facts.backward) if self.facts.backward else model)(*inputs))

    @functools.cached_property
    def usual_scales(self) -> list[float]:
        return [compare.root_mean_square(output) for output in self.native(self.draw(OWN))]

    def check_itself(self) -> None:
        """Refuses a task on which no comparison could tell a right kernel from a wrong one."""
        inputs = self.draw(OWN)
        first, exacts, again = self.native(inputs), self.exact(inputs), self.native(inputs)
        loading.outputs_match_the_task(first[0] if self.facts.returns_tensor else first, self.facts)
        if any(bool(output.isnan().any()) for output in first):
            raise Refusal("bad_task", "The reference gives NaN on the task's own inputs.")
        for output, exact, repeated in zip(first, exacts, again, strict=True):
            # Atomic sums vary in their last bits. Indices may differ from float64's at a tie.
            repeats = compare.rounding_error(output, repeated) <= MAX_REFERENCE_ERROR / 10
            stable = not output.is_floating_point() or compare.rounding_error(output, exact) <= MAX_REFERENCE_ERROR
            if not (repeats and stable):
                raise Refusal("bad_task", "The reference disagrees with itself: it is random, or unstable.")

    def stays_finite(self, variation: Variation) -> bool:
        """Infinities are no fault in a task that has them anyway, as a masked one does."""
        outputs = self.native(self.draw(variation))
        if all(bool(output.float().isfinite().all()) for output in outputs):
            return True
        has_infinities = any(bool(output.float().isinf().any()) for output in self.native(self.draw(OWN)))
        return has_infinities and not any(bool(output.isnan().any()) for output in outputs)

    def depends_on_inputs(self, variations: Collection[Variation]) -> bool:
        """By more than the least tolerance, or one constant would pass."""
        first = self.native(self.draw(OWN))
        return any(
            compare.largest_error(output, other) > Allowance(output.dtype).minimum
            for variation in variations
            if variation.change in (None, "signed", "large")
            for output, other in zip(first, self.native(self.draw(variation)), strict=True)
        )


def _seed_secretly(device: torch.device) -> None:
    """The kernel's process has the task's source too."""
    loading.seed(secrets.randbits(63), device)


def _copy(value: Any) -> Any:
    """The reference may work in place."""
    return value.clone() if isinstance(value, torch.Tensor) else value


def _widen(value: Any, dtype: torch.dtype, jitter: float) -> Any:
    if not (isinstance(value, torch.Tensor) and value.is_floating_point()):
        return _copy(value)
    wide = value.to(torch.float64 if value.dtype == torch.float64 else dtype, copy=True)
    return wide.mul_(torch.empty_like(wide).bernoulli_().mul_(2 * jitter).add_(1 - jitter)) if jitter else wide
