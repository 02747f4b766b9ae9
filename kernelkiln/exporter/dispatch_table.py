"""Turns the facts and verdicts of a task's selected kernels into the table that its export dispatches by."""

import dataclasses
import hashlib
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

from kernelkiln.exporter import source_analysis
from kernelkiln.exporter.export_runtime import spec
from kernelkiln.exporter.selection import CannotExport, SelectedKernel, Selection
from kernelkiln.records import LAUNCHER_FILE, OWN_WEIGHT, Argument, Case, ShapeFacts, Task, TaskFacts, TensorFacts

MAX_FACTORS = 3
# Only these divisors are tried, since the samples lie around powers of two and would not tell 48 from 49.
DIVISORS = (2, 3, 4, 8, 16, 32, 64, 128, 256)

SizeSample = tuple[Mapping[str, int], Any]
"""A sample's ranged sizes, and its arguments: numbers in tuples, lists and tensors' shapes."""


class _Name(str):
    """A name such as `torch.float32`, kept as text because the exporter does not import torch."""

    def __repr__(self) -> str:
        return str(self)


def make_spec(name: str, selections: Sequence[Selection], fresh: TaskFacts) -> spec.OperationSpec:
    """Builds the table. `fresh` holds the task's facts as this version inspects them. Raises CannotExport."""
    task = selections[0].task
    main = selections[0].facts.shapes[task.main_shape.name]
    shapes = fresh.shapes.values()
    has_modes = any(shape.has_modes for shape in shapes)
    has_statistics = task.training and any("running_" in weight for weight in main.state)
    if has_statistics or any(shape.has_side_effects for shape in shapes):
        raise CannotExport("its reference changes an input, a buffer or a parameter, which an export cannot do.")
    if not (main.state or any(given.tensor for given in main.inputs)):
        raise CannotExport("it takes no tensor, so nothing says on which device to run.")
    kernels: list[spec.KernelSpec] = []
    cases: list[spec.VerifiedCase] = []
    for run, selection in enumerate(selections):
        cases += _cases(selection, main, len(kernels))
        for selected in selection.kernels:
            folder = (f"run_{run + 1}_" if run else "") + f"attempt_{selected.attempt.id}"
            # The first run's winner lies at the top of the task's folder.
            kernels.append(_kernel(selection.task, selected, folder if kernels else ""))
    digests = [selected.kernel.digest for selection in selections for selected in selection.kernels]
    return spec.OperationSpec(
        name=name,
        fingerprint=hashlib.sha256(repr((name, task.source, digests, cases)).encode()).hexdigest()[:12],
        inputs=tuple(given.name for given in main.inputs),
        kinds=tuple(map(_kind, main.inputs)),
        weights=tuple(main.state),
        container=None if main.returns_tensor else fresh.shapes[task.main_shape.name].container,
        state_changes=source_analysis.state_changes(task.source, tf32=task.tf32),
        training=task.training,
        has_modes=has_modes,
        tolerance=spec.ToleranceSpec(**dict(task.tolerance)) if task.tolerance else None,
        kernels=tuple(kernels),
        cases=tuple(cases),
        load_sizes=task.shapes[0].sizes,
    )


def _kernel(task: Task, selected: SelectedKernel, folder: str) -> spec.KernelSpec:
    kernel, verdict = selected.kernel, selected.verdict
    launcher = kernel.files.get(LAUNCHER_FILE, "")
    has_extension = kernel.form == "pybind" or (kernel.form == "module" and "cpp_extension" in launcher)
    return spec.KernelSpec(
        folder=folder,
        form=kernel.form,
        alignment=verdict.alignment_bytes,
        state_changes=source_analysis.state_changes(task.source, launcher, tf32=task.tf32),
        keeps_state=source_analysis.keeps_state(kernel),
        keeps_globals=source_analysis.keeps_globals(kernel),
        follows_the_stream=verdict.follows_the_stream or not has_extension,
        capturable=verdict.not_capturable is None,
        backward=kernel.backward,
        backward_needs=source_analysis.backward_needs(kernel),
        renamed=dict(verdict.renamed),
    )


def _cases(selection: Selection, main: ShapeFacts, first_kernel: int) -> Iterator[spec.VerifiedCase]:
    """Yields the named shapes before the ranges, since a named shape may have a specialist."""
    task, facts = selection.task, selection.facts
    backward = {case.name: case for case in (*facts.declared(task), *facts.in_range) if case.shape.backward}

    def verified(cases: Sequence[Case]) -> list[spec.VerifiedCase]:
        alike = (case for case in cases if not case.shape.backward and _outline(case.facts) == _outline(main))
        # A Model that reads its file's sizes is another operation at other sizes.
        alike = (case for case in alike if not source_analysis.sizes_read_by_the_model(task.source, case.shape.sizes))
        return [_case(selection, case, backward.get(case.shape.for_backward.name), first_kernel) for case in alike]

    yield from verified(sorted(facts.declared(task), key=lambda case: case.shape != task.main_shape))
    groups = defaultdict(list)
    for case in verified(facts.in_range):
        groups[repr({name: size for name, size in case.sizes.items() if name not in task.ranges})].append(case)
    for samples in groups.values():
        yield from _ranged(selection, samples)


def _ranged(selection: Selection, samples: list[spec.VerifiedCase]) -> list[spec.VerifiedCase]:
    """Gives one case for the whole range if its shapes follow a formula, or else only the sampled cases."""
    ranges = selection.task.ranges
    if source_analysis.sizes_read_by_the_model(selection.task.source, dict.fromkeys(ranges, "any")):
        return samples
    points = [({name: cast(int, case.sizes[name]) for name in ranges}, (case.init, case.values)) for case in samples]
    try:
        (init, values), used = generalise(points)
    except NoPattern:
        return samples
    limits = {name: (r.min, r.max, r.multiple_of) for name, r in ranges.items() if name in used}
    label = ", ".join(
        f"{name} from {low} to {high}" + (f" in steps of {step}" if step > 1 else "")
        for name, (low, high, step) in limits.items()
    )
    last = max(samples, key=lambda case: sum(case.sizes[name] for name in ranges))
    return [dataclasses.replace(last, name=label or last.name, init=init, values=values, ranges=limits)]


def _case(selection: Selection, case: Case, backward: Case | None, first_kernel: int) -> spec.VerifiedCase:
    facts, wanted = case.facts, backward.facts.backward if backward else None
    try:
        init = spec.read_literal(facts.constructor_arguments, _Name)
    except ValueError:
        raise CannotExport("its constructor takes something other than literals.") from None
    names = [*(given.name for given in facts.inputs), *(OWN_WEIGHT + name for name in facts.state)]

    def kernel_for(case: Case) -> int | None:
        index = next((i for i, selected in enumerate(selection.kernels) if case.shape.name in selected.shapes), 0)
        return first_kernel + index if selection.kernels[index].kernel.works_at(case.shape) else None

    return spec.VerifiedCase(
        name=case.name,
        capability=selection.environment.gpu.capability,
        sizes=case.shape.sizes,
        init=init,
        values=(*map(_value, facts.inputs), *map(_tensor, facts.state.values())),
        output_orders=tuple(_tensor(output).order for output in facts.outputs),
        forward=kernel_for(case),
        backward=kernel_for(backward) if backward else None,
        gradients=tuple(map(names.index, wanted.of)) if wanted else (),
        unused=tuple(map(names.index, wanted.unused)) if wanted else (),
        through=wanted.through if wanted else (),
        cast=selection.task.dtype,
        tf32=facts.precision == "tf32",
    )


def _outline(facts: ShapeFacts) -> object:
    """Gives what an operator's schema fixes: the inputs' names and kinds, the weights and the number of outputs."""
    return [(given.name, _kind(given)) for given in facts.inputs], list(facts.state), len(facts.outputs)


def _kind(given: Argument) -> spec.ArgumentKind:
    return "tensor" if given.tensor else "number" if isinstance(_value(given), int | float) else "text"


def _value(given: Argument) -> Any:
    try:
        return _tensor(given.tensor) if given.tensor else spec.read_literal(str(given.literal), _Name)
    except ValueError:
        raise CannotExport(f"its input {given.name} is neither a tensor nor a literal.") from None


def _tensor(facts: TensorFacts) -> spec.TensorSpec:
    order = sorted(range(len(facts.shape)), key=lambda index: -facts.strides[index])
    dims = [index for index in order if facts.shape[index] > 1]
    is_row_major = dims == sorted(dims)
    return spec.TensorSpec(facts.dtype, facts.shape, tuple(sorted(order) if is_row_major else order))


class NoPattern(Exception):
    """The sampled shapes follow no formula in the ranged sizes from which those sizes can be read back."""


def generalise(samples: Sequence[SizeSample]) -> tuple[Any, set[str]]:
    """Finds the pattern of which all the samples are instances, and the sizes that it uses. Raises NoPattern."""
    found: list[spec.SizeFormula] = []

    def merged(values: Sequence[Any]) -> Any:
        first = values[0]
        if all(repr(value) == repr(first) for value in values):
            return first
        if any(type(value) is not type(first) for value in values):
            raise NoPattern
        if isinstance(first, spec.TensorSpec) and all(value.dtype == first.dtype for value in values):
            # Any order describes a dimension of size 0 or 1, so the order comes from the sample with the fewest.
            largest = max(values, key=lambda value: sum(n > 1 for n in value.shape))
            return spec.TensorSpec(first.dtype, merged([value.shape for value in values]), largest.order)
        if isinstance(first, tuple | list) and all(len(value) == len(first) for value in values):
            return type(first)(map(merged, zip(*values, strict=True)))
        if type(first) is int:
            points = [(sizes, value) for (sizes, _), value in zip(samples, values, strict=True)]
            for size in _guesses(points):
                if all(size.at(sizes) == value for sizes, value in points):
                    found.append(size)
                    return size
        raise NoPattern

    pattern = merged([value for _, value in samples])
    used = {name for size in found for name in size.names}
    if used != {size.names[0] for size in found if size.is_invertible}:
        raise NoPattern
    return pattern, used


def _guesses(points: Sequence[tuple[Mapping[str, int], int]]) -> Iterator[spec.SizeFormula]:
    for count in range(1, MAX_FACTORS + 1):
        for names in itertools.combinations_with_replacement(points[0][0], count):
            products = sorted((math.prod(sizes[name] for name in names), value) for sizes, value in points)
            (low, at_low), (high, at_high) = products[0], products[-1]
            if high > low and (factor := (at_high - at_low) // (high - low)):
                yield spec.SizeFormula(names, factor, at_low - factor * low)
            for divisor in DIVISORS:
                yield from (spec.SizeFormula(names, 1, offset, divisor) for offset in (0, divisor - 1))
