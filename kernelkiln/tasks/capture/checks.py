"""Runs a drafted task in this process: against the original on the examples, and alone at other sizes."""

import contextlib
import enum
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from kernelkiln.tasks.capture import nested
from kernelkiln.tasks.capture.drafts import Draft
from kernelkiln.tasks.capture.experiments import CPU, META, CheckedStores
from kernelkiln.tasks.capture.functions import NoSource
from kernelkiln.tasks.capture.observation import InputUses
from kernelkiln.tasks.capture.original import Arguments, Original, copy_arguments, parameters_of
from kernelkiln.tasks.capture.tensors import readable
from kernelkiln.tasks.formats.folder import TASK_FILE
from kernelkiln.tasks.sizing import with_sizes

DRAFT_MODULE = "kernelkiln_draft"
# Integers can be out of bounds only with real values, so a task is also run on the CPU if its tensors are this small.
MAX_CPU_VALUES = 2**22

Outcome = dict[str, Any]
"""All that a call leaves, by name: its results, its arguments, the module's buffers, and any gradients."""


class Mismatch(Exception):
    """A draft does not do what the original does."""


def outcome(original: Original, module: torch.nn.Module, arguments: Arguments) -> Outcome:
    given = {"".join(at): tensor for at, tensor in nested.tensors_in(arguments).items() if tensor.is_floating_point()}
    sources = given | {f"self.{path}": weight for path, weight in module.named_parameters() if weight.requires_grad}
    for tensor in given.values() if original.backward else ():
        tensor.requires_grad_(tensor.element_size() > 1)
    results = nested.leaves({"output": original.call(module, arguments)})
    found = {"".join(at): leaf for at, leaf in (nested.leaves(arguments) | results).items()}
    found |= {f"self.{path}": tensor for path, tensor in module.state_dict().items()}
    outputs = [leaf for leaf in results.values() if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
    sources = {name: tensor for name, tensor in sources.items() if tensor.requires_grad}
    if original.backward and outputs and sources:
        gradients = torch.autograd.grad(
            outputs, [*sources.values()], [*map(torch.randn_like, outputs)], allow_unused=True
        )
        found |= {f"the gradient of {name}": gradient for name, gradient in zip(sources, gradients, strict=True)}
    return found


class DraftRunner:
    def __init__(self, draft: Draft, original: Original, folder: Path) -> None:
        self._draft, self._original, self._file = draft, original, str(folder / TASK_FILE)
        self.other_layouts: set[str] = set()
        """The inputs that the task draws with other strides than an example has."""

    def _build(self, sizes: Mapping[str, object], device: torch.device) -> tuple[torch.nn.Module, Arguments]:
        module = sys.modules[DRAFT_MODULE] = ModuleType(DRAFT_MODULE)  # a dataclass looks its module up there
        module.__file__ = self._file
        with device:
            exec(compile(with_sizes(self._draft.source, sizes), self._file, "exec"), vars(module))
            model = module.Model(*module.get_init_inputs()).to(device, self._draft.dtype)
            drawn = module.get_inputs()
        names = list(self._original.examples[0])
        if not isinstance(drawn, dict):
            drawn = dict(zip(names, drawn, strict=True))
        for star in (found.name for found in parameters_of(model) if found.kind == found.VAR_POSITIONAL):
            drawn |= dict(zip([name for name in names if name not in drawn], drawn.pop(star, []), strict=False))
        return model.train(self._original.module.training), {name: drawn[name] for name in names}

    def compare(self, sizes: Mapping[str, object], example: Arguments, expected: Outcome) -> None:
        """Raises Mismatch unless the task, with the original's weights and an example's values, does the same."""
        model, arguments = self._build(sizes, self._original.device)
        model.load_state_dict({**self._original.module.state_dict(), **self._draft.further_weights})
        drawn, given = nested.tensors_in(arguments), nested.tensors_in(example)
        for location, tensor in given.items():
            if (drawn[location].shape, drawn[location].dtype) != (tensor.shape, tensor.dtype):
                raise Mismatch(f"it draws {''.join(location)} with another shape or dtype")
            if _layout(drawn[location]) != _layout(tensor):
                self.other_layouts.add("".join(location))
        copies = nested.tensors_in(copy_arguments(example))
        found = outcome(self._original, model, nested.replaced(arguments, copies))
        for name, wanted in expected.items():
            if name not in found or not _is_same(found[name], wanted):
                raise Mismatch(f"it differs from the original in {name}")

    def compare_operations(self, sizes: Mapping[str, object], example: Arguments, expected: Counter[str]) -> None:
        """Raises Mismatch if the original runs more operators, since they may matter for other inputs."""
        model, arguments = self._build(sizes, self._original.device)
        model.load_state_dict(self._original.module.state_dict())
        arguments = nested.replaced(arguments, nested.tensors_in(copy_arguments(example)))
        with InputUses({}) as uses:
            self._original.call(model, arguments)
        if missing := expected - uses.operations:
            raise Mismatch(f"a decorator or a hook that it lacks runs {min(missing)}")

    def error_at(self, sizes: Mapping[str, object], device: torch.device | None) -> str | None:
        """Runs the task on its own inputs, and gives the error if there is one. `device` is where the original runs."""
        is_small, has_integers = True, True
        try:
            model, arguments = self._build(sizes, META)
            given = list(nested.tensors_in(arguments).values())
            is_small = sum(tensor.numel() for tensor in (*given, *model.parameters())) <= MAX_CPU_VALUES
            if device == META:
                self._call(model, arguments, META)
                has_integers = not all(tensor.is_floating_point() for tensor in given)
        except Exception as error:
            if device == META:
                return first_line(error)
        try:
            if device and is_small and has_integers:
                self._call(*self._build(sizes, CPU), CPU)
        except Exception as error:
            needs_gpu = device == META and self._original.device != CPU and isinstance(error, NotImplementedError)
            return None if needs_gpu else first_line(error)
        return None

    def _call(self, model: torch.nn.Module, arguments: Arguments, device: torch.device) -> None:
        if device == META and self._original.autocast:  # which does not apply to meta tensors
            floating = {at: own for at, own in nested.tensors_in(arguments).items() if own.is_floating_point()}
            model, arguments = model.float(), nested.replaced(arguments, {at: floating[at].float() for at in floating})
        with device, CheckedStores():
            self._original.call(model, arguments, device)


@contextlib.contextmanager
def running(draft: Draft, original: Original) -> Iterator[DraftRunner]:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in {TASK_FILE: draft.source.encode(), **draft.files}.items():
            Path(folder, name).write_bytes(content)
        try:
            yield DraftRunner(draft, original, Path(folder))
        finally:
            sys.modules.pop(DRAFT_MODULE, None)


def first_line(error: Exception) -> str:
    text = str(error).strip().partition("\n")[0].removesuffix(".")
    return text if isinstance(error, Mismatch | NoSource) else f"{type(error).__name__}: {text}"


def _layout(tensor: torch.Tensor) -> list[int]:
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1 and tensor.numel()]


def _is_same(found: object, wanted: object) -> bool:
    if not isinstance(wanted, torch.Tensor):
        is_named = isinstance(wanted, type | enum.Enum) or callable(wanted)  # the task has its own copy of these
        return is_named or isinstance(wanted, torch.device) or repr(found) == repr(wanted)
    if not isinstance(found, torch.Tensor) or (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
        return False
    try:
        torch.testing.assert_close(readable(found), readable(wanted), equal_nan=True, check_device=False)
    except AssertionError:
        return False
    return True
