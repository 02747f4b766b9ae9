"""Builds the cubins and libraries that an export carries: for the GPU that was measured, and for any that are named."""

import textwrap
from collections.abc import Sequence

from kernelkiln.errors import SetupError
from kernelkiln.evaluator import Evaluator, Fault
from kernelkiln.evaluator.building.build_queue import CUBINS
from kernelkiln.exporter.contents import TaskExport
from kernelkiln.exporter.selection import SelectedKernel, Selection
from kernelkiln.records import DEFAULT_TIMEOUT, Gpu

MAX_REASON = 300
TILE_NOTE = (
    "is CUDA Tile C++, and carries its cubins. Where a call needs another, as on another architecture, "
    "that takes nvcc 13.3 or newer; without it the reference runs."
)


def add_measured(evaluator: Evaluator | None, operation: TaskExport, selection: Selection) -> None:
    note = operation.notes.append
    for selected in selection.kernels:
        who = _subject(selection, selected)
        try:
            files, nvrtc = _build(evaluator, selection, selected, selection.environment.gpu)
        except (Fault, SetupError) as error:
            stored = (cubins.files for cubins in selection.cubins if cubins.source == selected.kernel.cuda_digest)
            if files := next(stored, {}):  # without a dry run to pick from them, all the run's cubins go in
                operation.binaries |= {f"{CUBINS}/{path}": content for path, content in files.items()}
            else:
                note(f"{who} carries no binaries, and compiles at its first call: {error}")
            continue
        operation.binaries |= files
        if selected.kernel.form != "native" and not files:
            note(f"{who} is built at its first call, with nvcc for an extension or a C compiler for Triton.")
        elif selected.kernel.language == "tile":
            note(f"{who} {TILE_NOTE}")
        elif selected.kernel.form == "native" and nvrtc != selection.environment.nvrtc:
            note(f"{who} has cubins from NVRTC {nvrtc}, and was measured with {selection.environment.nvrtc}.")


def add_others(evaluator: Evaluator | None, operation: TaskExport, selection: Selection, gpus: Sequence[Gpu]) -> None:
    """Skips a GPU of an architecture on which another of the runs measured the task in this dtype."""
    alike = (other for other in operation.selections if other.task.dtype == selection.task.dtype)
    measured = {other.environment.gpu.capability for other in alike}
    for gpu in (gpu for gpu in gpus if gpu.capability not in measured):
        for selected in selection.kernels:
            who = _subject(selection, selected)
            try:
                files, _ = _build(evaluator, selection, selected, gpu)
            except (Fault, SetupError) as error:
                reason = textwrap.shorten(str(error), MAX_REASON)
                operation.notes.append(f"{who} has no binaries for {gpu.name}: {reason}")
                continue
            operation.binaries |= files
            if files:
                operation.notes.append(f"{who} carries binaries for {gpu.name}, but was not judged there.")


def _subject(selection: Selection, selected: SelectedKernel) -> str:
    return f"Attempt {selected.attempt.id}" if selection.kernels[1:] else "It"


def _build(
    evaluator: Evaluator | None, selection: Selection, selected: SelectedKernel, gpu: Gpu
) -> tuple[dict[str, bytes], str]:
    if not evaluator or evaluator.missing_compiler:
        raise SetupError("this machine has no NVRTC.")
    evaluator.builds.cubin_store.put(selection.cubins)
    is_new = gpu != selection.environment.gpu
    return evaluator.binaries(selection.task, selection.facts, selected.kernel, DEFAULT_TIMEOUT, gpu, is_new)
