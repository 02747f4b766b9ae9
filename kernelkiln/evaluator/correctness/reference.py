"""Runs a task's reference at one shape, in its own precision and in a wider one, and checks that it is sound."""

import contextlib
import copy
import functools
import math
import random
import secrets
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from kernelkiln.evaluator import backward, loading, task_source
from kernelkiln.evaluator.correctness import special_values, weights
from kernelkiln.evaluator.correctness.dropout import CachedDropout
from kernelkiln.evaluator.correctness.input_variations import INTEGER_ENDS, NON_FINITE, OWN, POSITIONS, Variation
from kernelkiln.evaluator.correctness.random_draws import RandomDraws, check_draws_do_not_matter
from kernelkiln.evaluator.correctness.results import checksum
from kernelkiln.evaluator.correctness.special_values import varied
from kernelkiln.evaluator.faults import Fault
from kernelkiln.evaluator.gpu import tf32_flags
from kernelkiln.numerics import comparison
from kernelkiln.numerics.reference_runs import ReferenceRuns
from kernelkiln.numerics.storage_types import decoded, snapped
from kernelkiln.numerics.tolerance import MAX_REFERENCE_ERROR, ErrorLimit
from kernelkiln.numerics.unspecified_results import PerturbUndefined
from kernelkiln.numerics.wide_run import WideRun, cast_floats
from kernelkiln.records import OWN_WEIGHT, Case, Task, TensorFacts
from kernelkiln.runtime.gradients import as_outputs
from kernelkiln.runtime.module_tensors import named_tensors
from kernelkiln.runtime.strides import copy_into

# Where a mask falls is random, and a mean loss stays finite only if the mask misses the row's target.
MASK_TRIES = 4
# cuDNN compiles its attention for each shape, and a task is checked at dozens.
ATTENTION_BACKENDS = [
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.MATH,
]
DISAGREES = (
    "The reference disagrees with itself: it is random, or unstable. "
    "It may use dropout, and must take any other random numbers as inputs."
)
KEEPS_A_NUMBER = (
    "The reference disagrees with itself, and changes the Python number self.{} from call to call. "
    "Keep that in a buffer, or take it as a tensor."
)
OTHER_INPUTS = "Have get_inputs draw values that the operation can take, such as positive variances and lengths."


class Reference:
    """The task's model at one shape, with random weights, except those named in `kept`.

    A call's inputs are `forward`'s arguments, flattened, then the state that it updates, then with dropout a seed for
    torch, so no call depends on an earlier one. Its results are the outputs, then all that it writes.
    """

    def __init__(
        self, task: Task, case: Case, device: torch.device, kept: Collection[str] = (), seed: int | None = None
    ) -> None:
        self.task, self.facts, self._device = task, case.facts, device
        tf32_flags.reset_defaults()
        self._module = task_source.load_task(task, case.shape, device)
        self.model = loading.construct(self._module.Model, self._module, task, device)
        tf32_flags.set_tf32(case.facts.tf32)
        _seed(seed, device)
        weights.randomise(self.model, set(kept))
        self._initial_state = [tensor.clone() for tensor in self._updated_state(self.model)]
        _run_first_attention(device)
        self._wide_types = [torch.float64, torch.float32]
        self._wide_model: torch.nn.Module | None = None
        self._dropout: CachedDropout | None = None

    @property
    def has_float64(self) -> bool:
        return torch.float64 in self._wide_types

    def allowance(self, output: torch.Tensor) -> ErrorLimit:
        autocast = getattr(torch, name) if (name := self.facts.matmul_autocast) else None
        return ErrorLimit(output.dtype, self.facts.precision == "tf32", self.task.tolerance, autocast)

    def draw(self, variation: Variation, seed: int | None = None) -> list[Any]:
        """Draws a call's inputs. The same `seed` gives the same values."""
        _seed(seed, self._device)
        with self._steering(variation) if variation.change in INTEGER_ENDS else contextlib.nullcontext():
            values, backward_facts = loading.make_inputs(self._module, self.task, self._device), self.facts.backward
        gradients = (arg.tensor for arg in self.facts.drawn_inputs[len(values) :] if arg.tensor)
        values += [loading.allocate(tensor, self._device).normal_() for tensor in gradients]
        drawn = dict(zip((arg.name for arg in self.facts.drawn_inputs), values, strict=True))
        rng = random.Random(random.getrandbits(64))
        drawn |= {
            arg.name: varied(_distinct(drawn[arg.name], arg.tensor), variation, rng).expand(arg.tensor.shape)
            for arg in self.facts.drawn_inputs
            if arg.tensor and arg.name in variation.inputs
        }
        rest = [*self._initial_state, *([rng.getrandbits(63)] if self.facts.dropouts else [])]
        if backward_facts:
            with self._starting_from(self.model, rest):
                forward = loading.flat_forward(self.model, self.facts, self._device)
                outputs = as_outputs(forward(*(drawn[name] for name in backward_facts.inputs)))
            drawn |= zip((arg.name for arg in self.facts.inputs[len(drawn) :]), outputs, strict=True)
        return [*loading.arguments(self.facts, lambda name, _: drawn[name]), *rest]

    def _steering(self, variation: Variation) -> Any:
        has_masks = any(arg.tensor and "float" not in arg.tensor.dtype for arg in self.facts.drawn_inputs)
        return special_values.ExtremeDraws(str(variation.change), uniforms=has_masks)

    def native(self, inputs: list[Any]) -> list[torch.Tensor]:
        """Runs the reference in the task's own precision, on copies of the inputs."""
        return self._run(self.model, self._with_strides(map(_copy, inputs)))

    def written_among(self, inputs: list[Any]) -> list[torch.Tensor]:
        """Returns the inputs that a call writes, in the order of its results."""
        named = zip(self.facts.inputs, inputs, strict=False)
        return [
            *(value for arg, value in named if arg.name in self.facts.writes),
            *inputs[len(self.facts.inputs) :][: len(self._initial_state)],
        ]

    def exact(self, inputs: list[Any], jitter: float = 0) -> list[torch.Tensor]:
        """Runs the reference in the widest type that works. `jitter` first moves each input value by that fraction."""
        while self._wide_types:
            dtype = self._wide_types[0]
            try:
                if self._wide_model is None:
                    self._wide_model = cast_floats(copy.deepcopy(self.model), dtype)
                wide = (comparison.widen(value, dtype, jitter) for value in inputs)
                with tf32_flags.tf32_set_to(False), WideRun(dtype):
                    return self._run(self._wide_model, self._with_strides(wide))
            except RuntimeError:  # the model fixes a dtype, an operator lacks this one, or memory ran out
                self._wide_types, self._wide_model = self._wide_types[1:], None
        return self.native(inputs)

    def _with_strides(self, copies: Iterable[Any]) -> list[Any]:
        """Gives inputs their gaps and repeats back, which decide whether `contiguous` or `reshape` makes a copy."""
        given = enumerate(argument.tensor for argument in self.facts.inputs)
        strides = {place: tensor.strides for place, tensor in given if tensor and not tensor.is_dense}
        return [
            copy_into(value.new_empty_strided(value.shape, strides[place]), value) if place in strides else value
            for place, value in enumerate(copies)
        ]

    def _run(self, model: torch.nn.Module, inputs: list[Any]) -> list[torch.Tensor]:
        arguments, state = inputs[: len(self.facts.inputs)], self._initial_state
        run = loading.flat_forward(model, self.facts, self._device, with_autocast=model is self.model)
        run = backward.Autograd(model, run, self.facts.backward) if self.facts.backward else run
        with self._starting_from(model, inputs[len(arguments) :]):
            outputs = as_outputs(run(*arguments))
        if state:  # an output may be a view of the state
            outputs, state = list(map(_copy, outputs)), list(map(_copy, self._updated_state(model)))
        return [*outputs, *self.written_among([*arguments, *state])]

    def _starting_from(self, model: torch.nn.Module, rest: list[Any]) -> contextlib.AbstractContextManager[None]:
        """Resets the model's state to the one in `rest`, and gives the context that fixes its masks and attention."""
        for tensor, value in zip(self._updated_state(model), rest, strict=False):
            tensor.copy_(value)
        if not self.facts.dropouts:
            return sdpa_kernel(ATTENTION_BACKENDS, set_priority=True)
        if not self._dropout or self._dropout.seed != rest[-1]:
            self._dropout = CachedDropout(rest[-1], self._device)
        self._dropout.draws.clear()
        return self._dropout.active()

    def _updated_state(self, model: torch.nn.Module) -> list[torch.Tensor]:
        tensors = named_tensors(model) if self.facts.writes else {}
        return [tensors[name] for name in self.facts.updated_state]

    @functools.cached_property
    def usual_scales(self) -> list[float]:
        return [comparison.root_mean_square(output) for output in self.native(self.draw(OWN))]

    @functools.cached_property
    def cancelled_gradients(self) -> Collection[int]:
        """The gradients that are zero in theory on the task's own inputs."""
        return ReferenceRuns(self, self.draw(OWN)).cancelled_gradients(len(self.facts.writes)).keys()

    def check_soundness(self) -> None:
        """Refuses a task on which no comparison could tell a right kernel from a wrong one."""
        inputs, numbers = self.draw(OWN), _python_numbers(self.model)
        with RandomDraws() as draws:
            first = self._run_checking_writes(inputs)
        runs = ReferenceRuns(self, inputs)
        returned = first[: len(first) - len(self.facts.writes)]
        loading.check_output_shapes(returned[0] if self.facts.returns_tensor else returned, self.facts)
        if any(bool(decoded(output).isnan().any()) for output in returned):
            raise Fault("bad_task", f"The reference gives NaN on the task's own inputs. {OTHER_INPUTS}")
        for number, before in enumerate(self.written_among(inputs), start=len(returned)):
            if bool(decoded(first[number]).isnan().any()) and not bool(decoded(before).isnan().any()):
                name = self.facts.output_name(number)
                raise Fault("bad_task", f"{name} has NaN on the task's own inputs. {OTHER_INPUTS}")
        cancelled = runs.cancelled_gradients(len(self.facts.writes)) if self.facts.backward else {}
        exacts = runs.exact_on_native_sides if self.facts.backward else runs.exact
        for number, (stored, *others, exact) in enumerate(zip(first, runs.native, runs.rounded, exacts, strict=True)):
            results = [*(snapped(run, exact, stored.dtype) for run in (decoded(stored), *others)), exact]
            if _is_repeatable(results, cancelled.get(number)):
                continue
            undefined = self._undefined_elements(inputs, number)
            if not bool(undefined.any()) or not _is_repeatable([values[~undefined] for values in results]):
                changed = sorted(name for name, _ in _python_numbers(self.model) - numbers)
                raise Fault("bad_task", KEEPS_A_NUMBER.format(changed[0]) if changed else DISAGREES)
        if draws.made:
            # In training, a branch that is dropped at random may start out tiny, as under a layer scale, and grow.
            is_strict = self.task.training and not self.task.tolerance
            allowances = [ErrorLimit(y.dtype) for y in runs.exact] if is_strict else map(self.allowance, first)
            check_draws_do_not_matter(runs.run_exact, [allowance.minimum for allowance in allowances])

    def _undefined_elements(self, inputs: list[Any], number: int) -> torch.Tensor:
        """Finds where torch leaves a result undefined. Both runs share a seed, so randomness is not taken for that."""
        found, perturbed = [], PerturbUndefined()
        for mode in (contextlib.nullcontext(), perturbed):
            _seed(0, self._device)
            with mode:
                found.append(self.exact(inputs)[number])
        if not perturbed.has_changed_values:  # the runs may still differ, by state that Python keeps
            return torch.zeros_like(found[0], dtype=torch.bool)
        return comparison.differs(found[0], found[1], MAX_REFERENCE_ERROR / 10, comparison.root_mean_square(found[0]))

    def _run_checking_writes(self, inputs: list[Any]) -> list[torch.Tensor]:
        """Runs the reference, and refuses a write that inspection missed, which would go unchecked in every kernel."""
        copies = self._with_strides(map(_copy, inputs))
        watched = {arg.name: value for arg, value in zip(self.facts.inputs, copies, strict=False) if arg.tensor}
        tensors = self.model.state_dict(keep_vars=True)
        known = set(map(id, self._updated_state(self.model)))
        watched |= {OWN_WEIGHT + name: tensor for name, tensor in tensors.items() if id(tensor) not in known}
        before = {name: checksum(tensor) for name, tensor in watched.items() if name not in self.facts.writes}
        results = self._run(self.model, copies)
        for name in (name for name, value in before.items() if checksum(watched[name]) != value):
            raise Fault("bad_task", f"The reference writes {name} in a way that no torch operator declares.")
        return results

    def calls_for(self, variation: Variation) -> list[Variation] | None:
        """Chooses the calls that check a variation. None if the reference gives no usable answer on such inputs."""
        if not variation.is_special:
            return [variation] if self._stays_finite(variation) else None
        if variation.change in INTEGER_ENDS:
            with self._steering(variation) as steering:
                loading.make_inputs(self._module, self.task, self._device)
            if not steering.steered:
                return []
        saturates = self._saturates(variation)  # raises if the reference rejects such inputs
        if variation.change not in NON_FINITE:
            return [variation]
        apart = {place: variation.model_copy(update={"position": place}) for place in POSITIONS}
        if not saturates:
            rows: dict[str, int] = {}  # in a list of tensors, the one with most rows shows every position
            for arg in (arg for arg in self.facts.inputs if arg.name in variation.inputs):
                assert arg.tensor
                rows[arg.group] = max(rows.get(arg.group, 0), math.prod(arg.tensor.distinct_shape[:-1]))
            has_few_rows = min(rows.values()) < len(POSITIONS)
            return list(apart.values()) if has_few_rows else [variation]
        if variation.change == "nan":  # a NaN that the kernel keeps would hide one that it drops
            return [apart["start"], apart["end"], apart["inside"]]
        useful = [single for single in apart.values() if not all(self._saturates(single) for _ in range(MASK_TRIES))]
        return useful or [variation]

    def _stays_finite(self, variation: Variation) -> bool:
        """Whether the results are finite. Infinities are allowed if the task has them anyway, as a masked one does."""
        results = self.native(self.draw(variation))
        if all(bool(comparison.is_finite(result).all()) for result in results):
            return True
        # A cache that is written may hold anything where it is unused.
        pairs = zip(map(decoded, results), map(decoded, self.native(self.draw(OWN))), strict=True)
        comparable = [(result, usual) for result, usual in pairs if not bool(usual.float().isnan().any())]
        has_infinities = any(bool(usual.float().isinf().any()) for _, usual in comparable)
        is_fine = (~values.isnan() if has_infinities else comparison.is_finite(values) for values, _ in comparable)
        return all(bool(mask.all()) for mask in is_fine)

    def _saturates(self, variation: Variation) -> bool:
        """Whether some result has no finite value left, as a sum has none after one NaN."""
        results = (result for result in self.native(self.draw(variation)) if result.numel())
        return any(not bool(comparison.is_finite(result).any()) for result in results)

    def depends_on_inputs(self, variations: Collection[Variation]) -> bool:
        """Whether the results vary by more than the least tolerance. If not, a kernel could return a constant."""
        first = self.native(self.draw(OWN))
        return any(
            comparison.largest_error(output, other) > ErrorLimit(output.dtype).minimum
            for variation in variations
            if variation.change in (None, "signed", "large")
            for output, other in zip(first, self.native(self.draw(variation)), strict=True)
        )


@functools.cache
def _run_first_attention(device: torch.device) -> None:
    """A process's first attention on a GPU resets the order of torch's backends, so it must not be the reference's."""
    ones = torch.ones(1, 1, 1, 1, dtype=torch.float32, device=device)
    torch.nn.functional.scaled_dot_product_attention(ones, ones, ones)


def _seed(seed: int | None, device: torch.device) -> None:
    """Seeds every generator, by default with a secret, since the kernel's process has the task's source too."""
    seed = secrets.randbits(63) if seed is None else seed
    task_source.seed(seed, device)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def _distinct(tensor: torch.Tensor, facts: TensorFacts) -> torch.Tensor:
    return tensor[tuple(map(slice, facts.distinct_shape))]


def _python_numbers(model: torch.nn.Module) -> set[tuple[str, str]]:
    """Lists the attributes that hold a number, by path, each with its value as text."""
    return {
        (f"{path}.{name}".lstrip("."), repr(value))
        for path, inner in model.named_modules()
        for name, value in vars(inner).items()
        if type(value) in (int, float)
    }


def _is_repeatable(results: list[torch.Tensor], scale: float | None = None) -> bool:
    """Whether a result repeats, apart from the last bits of atomic sums, and PyTorch's rounding leaves its digits."""
    output, repeated, rounded, exact = results
    repeats = comparison.rounding_error(output, repeated, scale) <= MAX_REFERENCE_ERROR / 10
    return repeats and (
        not output.is_floating_point() or comparison.rounding_error(rounded, exact, scale) <= MAX_REFERENCE_ERROR
    )


def _copy(value: Any) -> Any:
    """Copies a tensor, since the reference may work in place."""
    return value.clone() if isinstance(value, torch.Tensor) else value
