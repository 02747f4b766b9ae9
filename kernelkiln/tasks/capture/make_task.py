"""Makes a task folder from a function or a module, and checks that the task computes what the original does."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from kernelkiln.errors import InputError
from kernelkiln.records import MAX_SHAPES, Shape, SizeRange, Task
from kernelkiln.runtime.call_structure import StructureError
from kernelkiln.tasks.capture import nested
from kernelkiln.tasks.capture.checks import Outcome, first_line, outcome, running
from kernelkiln.tasks.capture.drafts import Draft, Drafter
from kernelkiln.tasks.capture.experiments import Experiments
from kernelkiln.tasks.capture.inputs import InputWriter
from kernelkiln.tasks.capture.observation import Coverage, InputUses
from kernelkiln.tasks.capture.original import (
    Arguments,
    FunctionModule,
    Original,
    as_module,
    copy_arguments,
    copy_module,
    named_examples,
)
from kernelkiln.tasks.capture.ranges import (
    Bounds,
    by_size,
    checked_ranges,
    corners,
    parse_ranges,
    spanned,
    unranged_twins,
)
from kernelkiln.tasks.capture.sizes import Sizes
from kernelkiln.tasks.capture.weights import BufferPolicy
from kernelkiln.tasks.formats.folder import SETTINGS_FILE, TASK_FILE, settings_text
from kernelkiln.tasks.task_writer import refuse_to_overwrite, write_task
from kernelkiln.tasks.text import MAX_TEXT_BYTES

AUTOCAST_TYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}

Example = torch.Tensor | Sequence[Any] | Mapping[str, Any]
"""One call's arguments: a tensor, a list of them in order, or a dict of them by name."""


def make_task(
    reference: Callable[..., Any],
    example_inputs: Example,
    out: str | Path,
    *,
    kwargs: Mapping[str, Any] | None = None,
    more_examples: Sequence[Example] = (),
    ranges: Mapping[str, Bounds] | None = None,
    autocast: torch.dtype | str | bool | None = None,
    backward: bool = False,
    fixed_buffers: Collection[str] = (),
    init_inputs: Sequence[Any] | None = None,
    description: str = "",
) -> Path:
    """Writes a function or an nn.Module as a task folder, and gives its path. docs/make-task.md has the details.

    The task draws random inputs like the examples, and has a shape for each. `kwargs` are further arguments of each
    example. `ranges` gives the least and greatest value of a size, such as `x_dim1`. The task has the module's mode,
    and the autocast that is on now unless `autocast` is a dtype or False. `fixed_buffers` names buffers of the
    state_dict whose values the task may hold. `init_inputs` are literal arguments for the module's own constructor.
    """
    refuse_to_overwrite(folder := Path(out))
    module, stated = as_module(reference), parse_ranges({} if ranges is None else ranges)
    _check_arguments(module, kwargs, more_examples, backward, fixed_buffers, init_inputs)
    examples, positional = named_examples(module, [example_inputs, *more_examples], kwargs or {})
    original = Original(module, examples, positional, _autocast_type(autocast), backward)
    with original.isolated():
        maker = _TaskMaker(original, stated, BufferPolicy(module, fixed_buffers))
        draft, task = maker.make(init_inputs)
    if len(draft.source.encode()) > MAX_TEXT_BYTES:
        raise InputError(f"The task's source would be larger than the limit of {MAX_TEXT_BYTES // 2**20} MB.")
    settings = settings_text(task.model_copy(update={"description": " ".join(description.split())}))
    write_task(folder, {TASK_FILE: draft.source, SETTINGS_FILE: settings, **draft.files})
    for note in maker.notes:
        warnings.warn(f"make_task: {note}", stacklevel=2)
    return folder


def _check_arguments(
    module: torch.nn.Module, kwargs: object, more: object, backward: object, fixed: object, init_inputs: object
) -> None:
    if not isinstance(kwargs, Mapping | None):
        raise InputError("kwargs must be a dict of arguments by name.")
    if not isinstance(more, list | tuple) or len(more) >= MAX_SHAPES:
        raise InputError(f"more_examples must be a list of up to {MAX_SHAPES - 1} examples, each like example_inputs.")
    if not isinstance(backward, bool):
        raise InputError("backward must be True or False.")
    if not isinstance(fixed, list | tuple | set) or not all(isinstance(name, str) for name in fixed):
        raise InputError("fixed_buffers must be a list of names, as named_buffers() gives them.")
    if init_inputs is not None and isinstance(module, FunctionModule):
        raise InputError("init_inputs are for a module's constructor, and this is a function.")
    if not isinstance(init_inputs, list | tuple | None):
        kind = type(init_inputs).__name__
        raise InputError(f"init_inputs must be a list of the constructor's arguments in their order, not a {kind}.")


def _autocast_type(given: object) -> torch.dtype | None:
    if given is None:
        given = next(
            (torch.get_autocast_dtype(kind) for kind in ("cuda", "cpu") if torch.is_autocast_enabled(kind)), False
        )
    if given is not False and str(given).removeprefix("torch.") not in AUTOCAST_TYPES:
        raise InputError(f"autocast must be torch.bfloat16, torch.float16 or False, not {given!r}.")
    return AUTOCAST_TYPES.get(str(given).removeprefix("torch."))


def _check_grad_is_not_read(example: Arguments, coverage: Coverage) -> None:
    has_grad = any(tensor.is_leaf and tensor.grad is not None for tensor in nested.tensors_in(example).values())
    if has_grad and any("grad" in code.co_names for code in coverage.codes):
        raise InputError("The reference reads a tensor's .grad, which no call gets. Pass gradients as arguments.")


class _TaskMaker:
    """Studies the original, then drafts tasks until one passes its checks. `notes` are what the user must be told."""

    def __init__(self, original: Original, stated: Mapping[str, SizeRange], policy: BufferPolicy) -> None:
        self._original, self.notes, coverage = original, list[str](), Coverage()
        self._expected = [self._run(number, coverage) for number in range(len(original.examples))]
        module, arguments = copy_module(original.module), copy_arguments(original.examples[original.main])
        with InputUses(nested.tensors_in(arguments)) as uses:
            original.call(module, arguments)
        self._operations = uses.operations
        for name in sorted(uses.draws):
            remedy = "Give the random values as an input, or use eval()"
            self.notes.append(
                f"The reference draws with {name}. Only dropout can be judged, so it may be refused. {remedy}."
            )
        self._experiments = Experiments(original)
        self._sizes = Sizes(original, uses.read, self._experiments)
        if self._experiments.is_exhausted:
            self.notes.append("Not every tie between sizes could be tested. Check the sizes at the top of task.py.")
        self._stated = by_size(stated, self._sizes)
        self.notes += unranged_twins(self._stated, self._sizes)
        for sizes in corners(spanned(self._sizes) | self._stated):  # other sizes may take other paths
            self._experiments.record(self._sizes.changes(sizes), coverage)
        self._inputs = InputWriter(original, self._sizes, uses, self._experiments)
        self._drafter = Drafter(original, self._sizes, self._inputs, coverage, policy)

    def _run(self, number: int, coverage: Coverage) -> Outcome:
        module, arguments = copy_module(self._original.module), copy_arguments(self._original.examples[number])
        try:
            with coverage.recording():
                found = outcome(self._original, module, arguments)
        except StructureError as error:
            raise InputError(f"The reference's {error}") from None
        except Exception as error:
            _check_grad_is_not_read(self._original.examples[number], coverage)
            which = f" of example {number + 1}" if number else ""
            raise InputError(f"The reference fails on the example inputs{which}: {first_line(error)}") from error
        _check_grad_is_not_read(self._original.examples[number], coverage)
        if self._original.backward and not any(name.startswith("the gradient") for name in found):
            raise InputError("backward=True, but the reference's output has no gradient for any input or weight.")
        return found

    def make(self, init_inputs: Sequence[Any] | None) -> tuple[Draft, Task]:
        failures = []
        for number, write in enumerate(self._drafter.from_source(init_inputs)):
            try:
                return self._checked(write)
            except InputError:
                raise
            except Exception as error:
                failures.append(first_line(error))
            if init_inputs is not None and not number:
                self.notes.append(f"init_inputs were not used, since {failures[0]}.")
        reason = f"The reference could not be made a task from its source ({failures[-2]})"
        if self._stated or len(self._original.examples) > 1:
            raise InputError(f"{reason}, and a trace would hold for one example only.")
        try:
            for name in list(self._sizes.values):
                self._sizes.fix(name)
            made = self._checked(self._drafter.from_trace)
        except InputError:
            raise
        except Exception as error:
            template = "`kernelkiln tasks --new DIR` writes a template to fill in."
            raise InputError(f"{reason}, or by tracing ({first_line(error)}). {template}") from error
        self.notes.append(f"{reason}, so one call was traced. The task holds at the example's shapes only.")
        return made

    def _checked(self, write: Callable[[], Draft]) -> tuple[Draft, Task]:
        original, sizes, device = self._original, self._sizes, self._experiments.device
        with running(draft := write(), original) as runner:
            for number, example in enumerate(original.examples):
                runner.compare(sizes.of_example(number), example, self._expected[number])
            if draft.lacks_decorators or (original.has_hooks and not draft.is_traced):
                runner.compare_operations(
                    sizes.of_example(original.main), original.examples[original.main], self._operations
                )
            if stuck := [
                name for name in sizes.tied_to_weights if runner.error_at({name: 2 * sizes.values[name][0]}, device)
            ]:
                for name in stuck:
                    sizes.fix(name)
                return self._checked(write)
            for number in range(len(original.examples)):
                if error := runner.error_at(sizes.of_example(number), device):
                    self.notes.append(f"The inputs that the task draws make it fail ({error}). Edit its get_inputs.")
                    break
            ranges, notes = checked_ranges(self._stated, sizes, lambda changed: runner.error_at(changed, device))
        self.notes += notes
        self.notes += (f"The task draws {name} with other strides than an example's." for name in runner.other_layouts)
        distinct = {repr(own): own for own in map(sizes.of_example, range(len(original.examples)))}.values()
        names = ["example"] if len(distinct) == 1 else [f"example_{number + 1}" for number in range(len(distinct))]
        settings = {
            "shapes": tuple(Shape(name=name, sizes=own) for name, own in zip(names, distinct, strict=True)),
            "dtype": draft.dtype and str(draft.dtype).removeprefix("torch."),
            "autocast": original.autocast and str(original.autocast).removeprefix("torch."),
            "training": original.module.training,
        }
        task = Task.model_validate(
            {"name": "", "source": "", "ranges": ranges, "domains": self._inputs.domains()} | settings
        )
        return draft, task.with_backward(original.backward)
