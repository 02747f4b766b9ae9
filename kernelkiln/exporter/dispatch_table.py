"""Turns the facts and verdicts of a task's selected kernels into the table that its export dispatches by."""

import dataclasses
import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, cast

from kernelkiln.exporter import source_analysis
from kernelkiln.exporter.export_runtime import spec
from kernelkiln.exporter.selection import CannotExport, SelectedKernel, Selection
from kernelkiln.exporter.size_patterns import NoPattern, generalise, generalise_results
from kernelkiln.exporter.speed_table import SpeedTable
from kernelkiln.records import (
    LAUNCHER_FILE,
    OWN_WEIGHT,
    Argument,
    Case,
    ShapeFacts,
    Task,
    TaskFacts,
    TensorFacts,
)
from kernelkiln.tasks import model_sizes
from kernelkiln.tasks.neighbours import neighbour_names

# These are the parameters of a backward method that name neither an argument nor a saved tensor.
OUTPUT_NAMES = ("output", "result")


class _Name(str):
    """A name such as `torch.float32`, kept as text because the exporter does not import torch."""

    def __repr__(self) -> str:
        return str(self)


def make_spec(name: str, selections: Sequence[Selection], fresh: TaskFacts) -> spec.OperationSpec:
    """Builds the table. `fresh` holds the task's facts as this version inspects them. Raises CannotExport."""
    task = selections[0].task
    main = selections[0].facts.shapes[task.main_shape.name]
    for selection in selections:
        _check_writes_were_judged(selection, fresh)
    kernels: list[spec.KernelSpec] = []
    for run, selection in enumerate(selections):
        for selected in selection.kernels:
            folder = (f"run_{run + 1}_" if run else "") + f"attempt_{selected.attempt.id}"
            # The first run's winner lies at the top of the task's folder.
            kernels.append(_kernel(selection.task, selected, folder if kernels else ""))
    table = _Table(selections, main, kernels)
    digests = [selected.kernel.digest for selection in selections for selected in selection.kernels]
    identity = (name, task.source, task.files, task.data, digests, table.forms, table.configs, table.cases)
    return spec.OperationSpec(
        name=name,
        fingerprint=hashlib.sha256(repr(identity).encode()).hexdigest()[:12],
        inputs=_arguments(main),
        weights=tuple(_weights(main)),
        container=None if main.returns_tensor else fresh.shapes[task.main_shape.name].container,
        state_changes=source_analysis.task_state_changes(task),
        training=task.training,
        has_modes=any(shape.has_modes for shape in fresh.shapes.values()),
        tolerance=spec.ToleranceSpec(**dict(task.tolerance)) if task.tolerance else None,
        kernels=tuple(kernels),
        cases=tuple(table.cases),
        load_sizes=task.shapes[0].sizes,
        kinds=() if table.forms else tuple(map(_kind, main.inputs)),
        forms=tuple(table.forms),
        updated=tuple(table.updated),
        outside_state_dict=tuple(name for name in main.updated_state if name not in main.state),
        configs=tuple(table.configs),
        floats=_floats(selections),
        neighbours=neighbour_names(task),
    )


def _floats(selections: Sequence[Selection]) -> dict[str, spec.FloatBounds]:
    """Gives the ranges of float parameters that every run verified."""
    first, *others = (selection.task.float_ranges for selection in selections)
    shared = {name: own for name, own in first.items() if all(other.get(name) == own for other in others)}
    return {name: spec.FloatBounds(own.min, own.max) for name, own in shared.items()}


def _check_writes_were_judged(selection: Selection, fresh: TaskFacts) -> None:
    """Refuses a run from before all that a call writes, and the views that it returns, were recorded."""
    stored = selection.facts.shapes
    is_old = any("aliases" not in facts.model_fields_set for facts in stored.values())
    statistics = selection.task.training and any(
        "running_" in name for facts in stored.values() for name in facts.state
    )
    writes = statistics or any(facts.has_side_effects for facts in (*stored.values(), *fresh.shapes.values()))
    if is_old and writes:
        raise CannotExport(
            "its reference changes an input, a buffer or a parameter, and the run is older than the checks of that. "
            "Start a new run with the winner as --seed."
        )


def _kernel(task: Task, selected: SelectedKernel, folder: str) -> spec.KernelSpec:
    kernel, verdict = selected.kernel, selected.verdict
    launcher = kernel.files.get(LAUNCHER_FILE, "")
    has_extension = kernel.form == "pybind" or (kernel.form == "module" and "cpp_extension" in launcher)
    return spec.KernelSpec(
        folder=folder,
        form=kernel.form,
        alignment=verdict.alignment_bytes,
        state_changes=source_analysis.task_state_changes(task, launcher),
        keeps_state=source_analysis.keeps_state(kernel),
        keeps_globals=source_analysis.keeps_globals(kernel),
        recordable=source_analysis.is_recordable(kernel),
        follows_the_stream=verdict.follows_the_stream or not has_extension,
        capturable=verdict.not_capturable is None,
        backward=kernel.backward,
        backward_needs=source_analysis.backward_needs(kernel),
        renamed=dict(verdict.renamed),
    )


class _Table:
    """Collects the verified cases of all the runs, with the forms and the configs that they refer to by index."""

    def __init__(self, selections: Sequence[Selection], main: ShapeFacts, kernels: Sequence[spec.KernelSpec]) -> None:
        self._main, self._kernels = main, kernels
        self.cases: list[spec.VerifiedCase] = []
        self.forms: list[spec.FormSpec] = []
        self.configs: list[str] = []
        self.updated: dict[str, None] = {}
        shapes = [case for each in selections for case in (*each.facts.declared(each.task), *each.facts.in_range)]
        saves = any({*kernel.backward_needs} - {*_arguments(main), *OUTPUT_NAMES} for kernel in kernels)
        self._is_structured = saves or any(_is_structured(case.facts) for case in shapes if not case.shape.backward)
        first_kernel = 0
        for selection in selections:
            self.cases += self._cases(selection, first_kernel)
            first_kernel += len(selection.kernels)

    def _cases(self, selection: Selection, first_kernel: int) -> Iterator[spec.VerifiedCase]:
        """Yields the named shapes before the ranges, since a named shape may have a specialist."""
        task, facts = selection.task, selection.facts
        backward = {case.name: case for case in (*facts.declared(task), *facts.in_range) if case.shape.backward}

        indices = range(first_kernel, first_kernel + len(selection.kernels))
        speeds = SpeedTable(selection, {index: self._kernels[index] for index in indices})

        def one(case: Case) -> spec.VerifiedCase:
            found = self._case(selection, case, backward.get(case.shape.for_backward.name), first_kernel)
            return dataclasses.replace(found, timed=speeds.at_shape(case, found.forward, found.backward))

        def verified(cases: Sequence[Case]) -> list[spec.VerifiedCase]:
            alike = (case for case in cases if self._fits(case.facts))
            return [one(case) for case in alike if not model_sizes.is_another_operation(task, case.shape)]

        declared = (case for case in facts.declared(task) if not case.shape.backward)
        yield from (named := verified(sorted(declared, key=lambda case: case.shape != task.main_shape)))
        groups = defaultdict(list)
        for case in (case for case in facts.in_range if not case.shape.backward):
            groups[task.unranged_sizes(case.shape)].append(case)
        for sampled in groups.values():
            samples = verified(sampled)
            is_uniform = len(samples) == len(sampled) and len({case.form for case in samples}) == 1
            for found in _ranged(task, samples) if is_uniform else samples:
                # A structured call's two passes go together, so its ranges have the winner alone.
                timed = speeds.over_ranges(found, named, not self._is_structured) if found.ranges else found.timed
                yield dataclasses.replace(found, timed=timed)

    def _fits(self, facts: ShapeFacts) -> bool:
        """Whether a shape can share the main one's module and, if there are no forms, its operator."""
        if self._is_structured:
            return list(_weights(facts)) == list(_weights(self._main))
        return _outline(facts) == _outline(self._main)

    def _case(self, selection: Selection, case: Case, backward: Case | None, first_kernel: int) -> spec.VerifiedCase:
        facts, wanted = case.facts, backward.facts.backward if backward else None
        names = [*(given.name for given in facts.inputs), *(OWN_WEIGHT + name for name in _weights(facts))]

        def kernel_for(case: Case) -> int | None:
            index = next((i for i, selected in enumerate(selection.kernels) if case.shape.name in selected.shapes), 0)
            # An autograd.Function gives its gradients only by running the forward again, with its writes.
            repeats = (
                case.shape.backward and facts.writes and self._kernels[first_kernel + index].backward == "autograd"
            )
            return (
                first_kernel + index if selection.kernels[index].kernel.works_at(case.shape) and not repeats else None
            )

        verified = spec.VerifiedCase(
            name=case.name,
            capability=selection.environment.gpu.capability,
            sizes=case.shape.sizes,
            init=self._init(facts),
            values=(*map(_value, facts.inputs), *map(_tensor, _weights(facts).values())),
            output_orders=tuple(_tensor(output).order for output in facts.outputs),
            forward=kernel_for(case),
            backward=kernel_for(backward) if backward else None,
            gradients=tuple(map(names.index, wanted.of)) if wanted else (),
            unused=tuple(map(names.index, wanted.unused)) if wanted else (),
            through=wanted.through if wanted else (),
            cast=selection.task.dtype,
            tf32=facts.precision == "tf32",
        )
        return self._with_form(verified, facts, names) if self._is_structured else verified

    def _with_form(self, verified: spec.VerifiedCase, facts: ShapeFacts, names: list[str]) -> spec.VerifiedCase:
        # A view of a module's constant counts as a new tensor, since the launcher holds a constant of its own.
        aliases = {place: alias for place, alias in facts.aliases.items() if alias.of in names}
        outputs = list(map(_tensor, facts.outputs))
        for place, alias in aliases.items():
            strides = None if _is_dense_in(outputs[place], alias.strides) else alias.strides
            outputs[place] = dataclasses.replace(outputs[place], strides=strides, offset=alias.offset)
        form = spec.FormSpec(
            arguments=_arguments(facts),
            structure=facts.structure,
            inputs=tuple(given.name for given in facts.inputs),
            kinds=tuple(map(_kind, facts.inputs)),
            written=tuple(map(names.index, facts.writes)),
            views=tuple(names.index(aliases[i].of) if i in aliases else None for i in range(len(outputs))),
        )
        self.updated |= dict.fromkeys(facts.updated_state)
        return dataclasses.replace(
            verified,
            form=_index_in(self.forms, form),
            outputs=tuple(outputs),
            autocast=facts.autocast,
            has_matmuls=bool(facts.flops),
            has_dropout=bool(facts.dropouts),
        )

    def _init(self, facts: ShapeFacts) -> list[Any]:
        """Gives the constructor's arguments, with a placeholder for each that is no literal."""
        try:
            return list(spec.read_literal(facts.constructor_arguments, _Name))
        except ValueError:
            if facts.constructor_structure is None:
                raise CannotExport(
                    "the run did not record its constructor's arguments, which are no literals."
                ) from None
        init = []
        for node in json.loads(facts.constructor_structure)[1]:
            try:
                init.append(spec.read_literal(node[1] if node[0] == "literal" else "?", _Name))
            except ValueError:
                config = json.dumps([["config"], [node], 1, ["leaf", "", [], [], None], []], separators=(",", ":"))
                init.append(spec.CONFIG_PLACEHOLDER.format(_index_in(self.configs, config)))
        return init


def _index_in(items: list[Any], item: object) -> int:
    """Appends the item if it is new."""
    if item not in items:
        items.append(item)
    return items.index(item)


def _ranged(task: Task, samples: list[spec.VerifiedCase]) -> list[spec.VerifiedCase]:
    """Gives one case for the whole range if its shapes follow a formula, or else only the sampled cases."""
    ranges = task.ranges
    if model_sizes.read_by_the_model(task) & ranges.keys():
        return samples
    points = [({name: cast(int, case.sizes[name]) for name in ranges}, case) for case in samples]
    try:
        (init, values), used = generalise([(sizes, (case.init, case.values)) for sizes, case in points])
        outputs = generalise_results([(sizes, case.outputs) for sizes, case in points], used)
    except NoPattern:
        return samples
    limits = {name: (r.min, r.max, r.multiple_of) for name, r in ranges.items() if name in used}
    label = ", ".join(f"{name} {ranges[name]}" for name in limits)
    last = max(samples, key=lambda case: sum(case.sizes[name] for name in ranges))
    whole = dataclasses.replace(last, name=label or last.name, init=init, values=values, outputs=outputs, ranges=limits)
    return [dataclasses.replace(whole, has_dropout=any(case.has_dropout for case in samples))]


def _is_structured(facts: ShapeFacts) -> bool:
    """Whether a call is more than a pure function of a few flat, dense arguments."""
    has_strides = any(given.tensor and not given.tensor.is_dense for given in facts.inputs)
    is_long = len(facts.inputs) + len(facts.state) > spec.MAX_OPERATOR_VALUES
    effects = facts.writes or facts.aliases or facts.dropouts or facts.autocast
    return bool(facts.structure or effects or has_strides or is_long)


def _arguments(facts: ShapeFacts) -> tuple[str, ...]:
    return tuple(json.loads(facts.structure)[0] if facts.structure else (given.name for given in facts.inputs))


def _weights(facts: ShapeFacts) -> dict[str, TensorFacts]:
    return facts.state | facts.updated_state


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
    dims = [index for index in order if facts.shape[index] > 1 and facts.strides[index]]
    is_row_major = dims == sorted(dims)
    strides = None if facts.is_dense else facts.strides
    return spec.TensorSpec(facts.dtype, facts.shape, tuple(sorted(order) if is_row_major else order), strides)


def _is_dense_in(dense: spec.TensorSpec, strides: Sequence[int]) -> bool:
    return all(size == 1 or a == b for size, a, b in zip(dense.shape, strides, dense.strides_at({}), strict=True))
