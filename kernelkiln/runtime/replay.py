"""Replaces a launcher's Python by a generated function that only allocates, fills in addresses and launches.

For fixed layouts, most launchers compute the same grids and parameters at every call, which costs more host time than
the launch. Dry runs at unlike addresses show which bytes of the parameters are addresses, and that the rest stay.
"""

import contextlib
import functools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from . import hardware
from .dry_run import Allocation, DryRun, NotRepeatable, Place, ResultView, WorkspaceRequest

# A replay is for arguments whose addresses leave the recorded remainders. CUDA aligns every allocation to this.
PERIOD = 256
# A made-up address has this tag in its top bytes, then the tensor's number, then an offset of up to 32 GB.
TAG, NUMBER_SHIFT, MAX_TENSORS = 0xA5 << 48, 35, 2**13
ADDRESS = struct.Struct("<Q")

Replay = Callable[..., Any]
"""Takes the recorded call's arguments. Gives its result, or MISALIGNED without having done anything."""
MISALIGNED = object()


def record(function: Callable[..., Any], arguments: Sequence[Any], device: torch.device) -> Replay | None:
    """Gives None unless all that `function` does follows from the layouts and addresses of its arguments."""
    with contextlib.suppress(NotRepeatable, Exception):
        runs = [DryRun(device, address).run(function, arguments) for address in (_aligned, _unaligned, _real)]
        first, second, _ = runs
        if len(first.addresses) > MAX_TENSORS or any(run.result != first.result for run in runs):
            return None
        writer = _ReplayWriter(arguments)
        for steps in zip(*(run.steps for run in runs), strict=True):
            if isinstance(step := steps[0], Allocation | WorkspaceRequest):
                if len(set(steps)) > 1:
                    return None
                writer.allocate(step)
                continue
            slots = dict(_slots(step.parameters, first.addresses, steps[1].parameters, second.addresses))
            for run, other in zip(runs, steps, strict=True):
                if other != (step.ready, _filled(step.parameters, slots, run.addresses)):
                    return None
            writer.launch(step.ready.submit, step.parameters, slots)
        return writer.finish(first.result)
    return None


def _aligned(number: int, real: int) -> int:
    return TAG + (number << NUMBER_SHIFT) + real % PERIOD


def _unaligned(number: int, real: int) -> int:
    """Differs from `_aligned` in each bit that a test of alignment could read, and in the order of the tensors."""
    return TAG + ((MAX_TENSORS - 2 * number) << NUMBER_SHIFT) - PERIOD + real % PERIOD


def _real(number: int, real: int) -> int:
    return real


def _slots(
    content: bytes, addresses: Sequence[int], other: bytes, others: Sequence[int]
) -> Iterator[tuple[int, Place]]:
    """Finds the addresses in a launch's parameters: the words that moved with a tensor between two dry runs."""
    top = ADDRESS.pack(TAG)[6:]
    start = 0
    while (position := content.find(top, start + 6) - 6) >= 0:
        (word,), (moved,) = (ADDRESS.unpack_from(parameters, position) for parameters in (content, other))
        number, start = (word - TAG) >> NUMBER_SHIFT, position + 1
        if number < len(addresses) and word != moved and word - addresses[number] == moved - others[number]:
            yield position, Place(number, word - addresses[number])
            start = position + ADDRESS.size


def _filled(content: bytes, slots: dict[int, Place], addresses: Sequence[int]) -> bytes:
    filled = bytearray(content)
    for position, place in slots.items():
        ADDRESS.pack_into(filled, position, addresses[place.tensor] + place.offset)
    return bytes(filled)


class _ReplayWriter:
    """Writes a replay's source, in which tensor N is `tN` and its address `aN`. It holds none of a launcher's text."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self._names: dict[str, object] = {"empty": hardware.empty_strided, "MISALIGNED": MISALIGNED}
        self._count = len(arguments)
        self._lines = [f"def replay({', '.join(f't{number}' for number in range(self._count))}):"]
        for number, value in enumerate(arguments):
            if isinstance(value, torch.Tensor):
                remainder = f"(a{number} := t{number}.data_ptr()) & {PERIOD - 1}"
                self._lines.append(f"if {remainder} != {value.data_ptr() % PERIOD}: return MISALIGNED")

    def allocate(self, step: Allocation | WorkspaceRequest) -> None:
        number, given = self._count, ", ".join(map(self._constant, step[:3]))
        if isinstance(step, Allocation):
            self._lines.append(f"t{number} = empty({given}){'.zero_()' * step.is_zeroed}")
        else:
            self._lines.append(f"t{number} = {self._constant(hardware.workspace)}({given})")
        self._lines.append(f"a{number} = t{number}.data_ptr()")
        self._count += 1

    def launch(self, submit: Callable[[bytes], None], content: bytes, slots: dict[int, Place]) -> None:
        formats, fields, start = "<", [], 0
        for position, place in (*slots.items(), (len(content), None)):
            if between := content[start:position]:
                formats += f"{len(between)}s"
                fields.append(self._constant(between))
            if place:
                formats += "Q"
                fields.append(f"a{place.tensor}{f' + {place.offset}' * bool(place.offset)}")
            start = position + ADDRESS.size
        pack = self._constant(struct.Struct(formats).pack)
        self._lines.append(f"{self._constant(submit)}({pack}({', '.join(fields)}))")

    def finish(self, result: object) -> Replay:
        source = "\n    ".join([*self._lines, f"return {self._expression(result)}"])
        exec(_compiled(source), self._names)
        return self._names.pop("replay")  # type: ignore[return-value]

    def _constant(self, value: object) -> str:
        self._names[name := f"c{len(self._names)}"] = value
        return name

    def _expression(self, result: object) -> str:
        if isinstance(result, Place):
            return f"t{result.tensor}"
        if isinstance(result, ResultView):
            tensor, layout = f"t{result.tensor}", ", ".join(map(self._constant, (result.shape, result.strides)))
            return f"{tensor}.as_strided({layout}, {tensor}.storage_offset() + {result.offset})"
        if isinstance(result, list):
            return f"[{', '.join(map(self._expression, result))}]"
        if isinstance(result, dict):
            return f"{{{', '.join(f'{self._constant(key)}: {self._expression(x)}' for key, x in result.items())}}}"
        return "None"


@functools.lru_cache(256)
def _compiled(source: str) -> Any:
    """One source serves all shapes, since their numbers are constants outside it."""
    return compile(source, "<replay>", "exec")
