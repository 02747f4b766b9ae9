"""Turns a task's entries into the table that its exported operation dispatches by."""

import dataclasses
import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, cast

from kernelkiln.exporter import sources
from kernelkiln.exporter.export_runtime import spec
from kernelkiln.exporter.ranges import NoPattern, generalise
from kernelkiln.exporter.selection import Entry, Shipped
from kernelkiln.exporter.state_changes import state_changes
from kernelkiln.records import LAUNCHER_FILE, OWN_WEIGHT, Argument, Case, ShapeFacts, Task, TaskFacts, TensorFacts


class CannotExport(Exception):
    pass


class _Name(str):
    """Stands for a value that takes torch to make."""

    def __repr__(self) -> str:
        return str(self)


def folder_of(entries: Sequence[Entry], entry: Entry, shipped: Shipped) -> str:
    """Within the task's own. The first run's winner is at its top."""
    run = next(place for place, own in enumerate(entries) if own is entry)
    if run == 0 and shipped is entry.kernels[0]:
        return ""
    return f"run_{run + 1}_" * bool(run) + f"attempt_{shipped.attempt.id}"


def make_spec(name: str, entries: Sequence[Entry], fresh: TaskFacts) -> spec.Spec:
    """`fresh` are the task's facts as this version finds them. Raises CannotExport."""
    task = entries[0].task
    main = entries[0].facts.shapes[task.main_shape.name]
    shapes = fresh.shapes.values()
    has_modes = any(shape.has_modes for shape in shapes)
    has_statistics = task.training and any("running_" in weight for weight in main.state)
    if has_statistics or any(shape.has_side_effects for shape in shapes):
        raise CannotExport("its reference changes an input, a buffer or a parameter, which an export cannot do.")
    if not (main.state or any(given.tensor for given in main.inputs)):
        raise CannotExport("it takes no tensor, so nothing says on which device to run.")
    kernels: list[spec.Kernel] = []
    cases: list[spec.Case] = []
    for entry in entries:
        cases += _cases(entry, main, len(kernels))
        kernels += [_kernel(entry.task, shipped, folder_of(entries, entry, shipped)) for shipped in entry.kernels]
    digests = [shipped.kernel.digest for entry in entries for shipped in entry.kernels]
    return spec.Spec(
        name=name,
        fingerprint=hashlib.sha256(repr((name, task.source, digests, cases)).encode()).hexdigest()[:12],
        inputs=tuple(given.name for given in main.inputs),
        kinds=tuple(map(_kind, main.inputs)),
        weights=tuple(main.state),
        container=None if main.returns_tensor else fresh.shapes[task.main_shape.name].container,
        state_changes=state_changes(task.source, tf32=task.tf32),
        training=task.training,
        has_modes=has_modes,
        tolerance=spec.Tolerance(**dict(task.tolerance)) if task.tolerance else None,
        kernels=tuple(kernels),
        cases=tuple(cases),
        load_sizes=task.shapes[0].sizes,
    )


def _kernel(task: Task, shipped: Shipped, folder: str) -> spec.Kernel:
    kernel, verdict = shipped.kernel, shipped.verdict
    has_extension = kernel.form == "pybind" or (
        kernel.form == "module" and "cpp_extension" in kernel.files[LAUNCHER_FILE]
    )
    return spec.Kernel(
        folder=folder,
        form=kernel.form,
        alignment=verdict.alignment_bytes,
        state_changes=state_changes(task.source, kernel.files.get(LAUNCHER_FILE, ""), tf32=task.tf32),
        keeps_state=sources.keeps_state(kernel),
        keeps_globals=sources.keeps_globals(kernel),
        follows_the_stream=verdict.follows_the_stream or not has_extension,
        capturable=verdict.not_capturable is None,
        backward=kernel.backward,
        backward_needs=sources.backward_needs(kernel),
        renamed=dict(verdict.renamed),
    )


def _cases(entry: Entry, main: ShapeFacts, first_kernel: int) -> Iterator[spec.Case]:
    """Named shapes before ranges, since they may have a kernel of their own."""
    task, facts = entry.task, entry.facts
    backward = {case.name: case for case in (*facts.declared(task), *facts.in_range) if case.shape.backward}

    def made(cases: Sequence[Case]) -> list[spec.Case]:
        own = (case for case in cases if not case.shape.backward and entry.covers(case.shape))
        alike = (case for case in own if _outline(case.facts) == _outline(main))
        return [_case(entry, case, backward.get(case.shape.for_backward.name), first_kernel) for case in alike]

    yield from made(sorted(facts.declared(task), key=lambda case: case.shape != task.main_shape))
    groups = defaultdict(list)
    for case in made(facts.in_range):
        groups[repr({name: size for name, size in case.sizes.items() if name not in task.ranges})].append(case)
    for samples in groups.values():
        yield from _ranged(entry, samples)


def _ranged(entry: Entry, samples: list[spec.Case]) -> list[spec.Case]:
    """One case for the whole range, or else only the samples."""
    ranges = entry.task.ranges
    if sources.sizes_read_by_the_model(entry.task.source, dict.fromkeys(ranges, "any")):
        return samples
    points = [({name: cast(int, case.sizes[name]) for name in ranges}, (case.init, case.values)) for case in samples]
    try:
        (init, values), used = generalise(points)
    except NoPattern:
        return samples
    limits = {name: (own.min, own.max, own.multiple_of) for name, own in ranges.items() if name in used}
    words = ", ".join(
        f"{name} from {low} to {high}" + f" in steps of {step}" * (step > 1)
        for name, (low, high, step) in limits.items()
    )
    last = max(samples, key=lambda case: sum(case.sizes[name] for name in ranges))
    return [dataclasses.replace(last, name=words or last.name, init=init, values=values, ranges=limits)]


def _case(entry: Entry, case: Case, backward: Case | None, first_kernel: int) -> spec.Case:
    facts, wanted = case.facts, backward.facts.backward if backward else None
    try:
        init = spec.read_literal(facts.constructor_arguments, _Name)
    except ValueError:
        raise CannotExport("its constructor takes something other than literals.") from None
    names = [*(given.name for given in facts.inputs), *(OWN_WEIGHT + name for name in facts.state)]
    places = [entry.place_for(own.shape) if own else None for own in (case, backward)]
    forward_kernel, backward_kernel = (None if place is None else first_kernel + place for place in places)
    return spec.Case(
        name=case.name,
        capability=entry.environment.gpu.capability,
        sizes=case.shape.sizes,
        init=init,
        values=(*map(_value, facts.inputs), *map(_tensor, facts.state.values())),
        output_orders=tuple(_tensor(output).order for output in facts.outputs),
        forward=forward_kernel,
        backward=backward_kernel,
        gradients=tuple(map(names.index, wanted.of)) if wanted else (),
        unused=tuple(map(names.index, wanted.unused)) if wanted else (),
        through=wanted.through if wanted else (),
        cast=entry.task.dtype,
        tf32=facts.precision == "tf32",
    )


def _outline(facts: ShapeFacts) -> object:
    """What one operator's schema fixes."""
    return [(given.name, _kind(given)) for given in facts.inputs], list(facts.state), len(facts.outputs)


def _kind(given: Argument) -> spec.Kind:
    return "tensor" if given.tensor else "number" if isinstance(_value(given), int | float) else "text"


def _value(given: Argument) -> Any:
    try:
        return _tensor(given.tensor) if given.tensor else spec.read_literal(str(given.literal), _Name)
    except ValueError:
        raise CannotExport(f"its input {given.name} is neither a tensor nor a literal.") from None


def _tensor(facts: TensorFacts) -> spec.Tensor:
    order = sorted(range(len(facts.shape)), key=lambda place: -facts.strides[place])
    sides = [place for place in order if facts.shape[place] > 1]
    is_row_major = sides == sorted(sides)
    return spec.Tensor(facts.dtype, facts.shape, tuple(sorted(order) if is_row_major else order))
