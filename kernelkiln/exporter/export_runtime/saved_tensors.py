"""Finds what a launcher's forward saves for its backward, by running it on fake tensors with its launches left out."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from kernelkiln.exporter.export_runtime.operators import allowing_real_tensors
from kernelkiln.exporter.export_runtime.reference import under_autocast
from kernelkiln.exporter.export_runtime.spec import TensorSpec, evaluated
from kernelkiln.exporter.export_runtime.structured_call import CallForm, MatchedCase
from kernelkiln.runtime import tuning
from kernelkiln.runtime.dropout import call_with_state
from kernelkiln.runtime.gradients import call_saving
from kernelkiln.runtime.kernels import Diversion, diverting_launches
from kernelkiln.runtime.torch_compat import FakeTensorMode, detect_fake_mode, without_dispatch_modes

_patching = threading.Lock()


class SavedTensor(NamedTuple):
    fake: torch.Tensor
    source: int | None
    """If the caller has this tensor anyway, its index among the values, then the state, then the new outputs."""


def predict_saved(form: CallForm, match: MatchedCase, values: Sequence[Any], init: str) -> list[SavedTensor] | None:
    """Gives the tensors that the case's backward kernel names, or None if its launcher needs real ones to run.

    Sizes stay symbolic, and whatever the launcher decides by them becomes a guard.
    """
    case, device = match.case, form.device_of(values)
    assert case.backward is not None
    launchers, mode = form.table.launchers[case.backward], detect_fake_mode(values) or FakeTensorMode()

    def fake(verified: Any, value: Any) -> Any:
        if not isinstance(verified, TensorSpec):
            return value
        shape, strides = evaluated(verified.shape, match.sizes), verified.strides_at(match.sizes)
        return torch.empty_strided(shape, strides, dtype=value.dtype, device=device)

    with contextlib.suppress(Exception), launchers.lock, diverting_launches(Diversion(device)), _untuned_if_symbolic():
        launcher = launchers.scratch_launcher(case, init, device)
        with without_dispatch_modes(), mode, allowing_real_tensors(mode), _NoAddresses(), torch.no_grad():
            given = list(map(fake, case.values, values))
            state = torch.empty(2, dtype=torch.int64, device=device) if case.has_dropout else None
            with under_autocast(case.autocast, device.type):
                forward = (form.nesting.outputs_of, launcher.forward, given[: form.count], device)
                outputs, saved = call_with_state(state, call_saving, *forward)
        known = {id(x): index for index, x in enumerate((*given, state, *(outputs[i] for i in form.new_outputs)))}
        return [SavedTensor(saved[name], known.get(id(saved[name]))) for name in form.saved_names(launchers.kernel)]
    return None


class _NoAddresses(TorchFunctionMode):
    """Answers 0 for a tensor's address, which passes any test of alignment."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return 0 if getattr(func, "__name__", "") == "data_ptr" else func(*args, **(kwargs or {}))


@contextlib.contextmanager
def _untuned_if_symbolic() -> Iterator[None]:
    """Tuned values are looked up by shape, and none is for a symbolic one."""
    with _patching:
        shapes_of = tuning.shapes_of

        def fixed_shapes(arguments: Sequence[object]) -> tuning.Shapes:
            shapes = shapes_of(arguments)
            return shapes if all(type(size) is int for shape in shapes for size in shape) else ()

        try:
            tuning.shapes_of = fixed_shapes
            yield
        finally:
            tuning.shapes_of = shapes_of
