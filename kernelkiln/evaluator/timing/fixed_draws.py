"""Keeps lengths, indices and masks the same in every timed call, while the other inputs stay fresh.

It fixes the draws inside `get_inputs`, and no finished input, so what a task derives from a length stays consistent.
"""

import contextlib
import itertools
import random
import secrets
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any
from unittest import mock

import numpy as np
import torch

from kernelkiln.evaluator import task_source
from kernelkiln.evaluator.correctness.redzones import bits
from kernelkiln.evaluator.timing.data_flow import DataFlow
from kernelkiln.evaluator.timing.timing_plan import FIXED_SEED, FixedDraws
from kernelkiln.runtime.strides import distinct
from kernelkiln.runtime.torch_compat import TorchDispatchMode, named_arguments

# At most this share of the random inputs' bits is fixed. Past it they are the data, on which an answer could be cached.
MAX_FIXED_SHARE = 0.25
# A draw with few outcomes may repeat under one other seed.
HOST_SEEDS = 3
EVERY_DRAW = range(2**63)
HOST = 1
"""The origin of values from Python's and NumPy's generators. Torch's draws are the bits above it."""

Inputs = Mapping[str, torch.Tensor]


@contextlib.contextmanager
def fixing(module: ModuleType, device: torch.device, fixed: FixedDraws) -> Iterator[None]:
    """Has a task's `get_inputs` repeat these draws."""
    host_seed = FIXED_SEED if fixed.host else None
    with _seeding(module, device, fixed.numbers, host_seed) if fixed != FixedDraws() else contextlib.nullcontext():
        yield


def fixing_all(module: ModuleType, device: torch.device) -> contextlib.AbstractContextManager[None]:
    """Has `get_inputs` repeat all of its draws. Each gives the values that it gives under `fixing`."""
    return _seeding(module, device, EVERY_DRAW, FIXED_SEED)


def choose_draws(
    module: ModuleType, device: torch.device, draw: Callable[[], Inputs], wanted: Collection[str], masks: Container[str]
) -> FixedDraws:
    """Chooses the draws that reach the `wanted` inputs, the smallest first, while most of the data stays fresh."""
    tracer = _DrawTracer()
    with fixing_all(module, device), tracer.following():
        inputs = draw()
    origins = {name: tracer.origins(tensor) for name, tensor in inputs.items()}
    for name in _reached_from_host(module, device, draw, inputs):
        origins[name] |= HOST
    sizes = {
        name: distinct(tensor).numel() * (1 if name in masks else 8 * tensor.dtype.itemsize)
        for name, tensor in inputs.items()
        if origins[name]
    }
    chosen = 0
    for more in (
        tracer.read_on_host,
        *(origins[name] for name in sorted(sizes, key=sizes.__getitem__) if name in wanted),
    ):
        fixed_bits = sum(size for name, size in sizes.items() if not origins[name] & ~(chosen | more))
        if fixed_bits <= MAX_FIXED_SHARE * sum(sizes.values()) and sizes:
            chosen |= more
    numbers = (number for number in range(chosen.bit_length()) if chosen & _origin(number))
    return FixedDraws(numbers=tuple(numbers), host=bool(chosen & HOST))


def _reached_from_host(module: ModuleType, device: torch.device, draw: Callable[[], Inputs], first: Inputs) -> set[str]:
    """Finds the inputs that change with the seed of Python's and NumPy's generators, which no operator shows."""
    found = set()
    for seed in range(HOST_SEEDS):
        with _seeding(module, device, EVERY_DRAW, seed):
            other = draw()
        found |= {name for name, tensor in first.items() if not torch.equal(bits(tensor), bits(other[name]))}
    return found


@contextlib.contextmanager
def _seeding(
    module: ModuleType, device: torch.device, numbers: Container[int], host_seed: int | None
) -> Iterator[None]:
    get_inputs = module.get_inputs

    def seeded() -> Any:
        with _SeededDraws(numbers, device), contextlib.ExitStack() as stack:
            if host_seed is not None:
                stack.callback(random.setstate, random.getstate())
                stack.callback(np.random.set_state, np.random.get_state())
                random.seed(host_seed)
                np.random.seed(host_seed)
            return get_inputs()

    with mock.patch.object(module, "get_inputs", seeded):
        yield


def _is_draw(func: Any, arguments: Mapping[str, Any]) -> bool:
    """A draw from a generator of the task's own does not count, since the task decides whether it repeats."""
    return torch.Tag.nondeterministic_seeded in func.tags and arguments.get("generator") is None


def _origin(number: int) -> int:
    return HOST << (1 + number)


class _SeededDraws(TorchDispatchMode):
    """Gives each of the numbered draws a seed of its own."""

    def __init__(self, numbers: Container[int], device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._numbers, self._device, self._count = numbers, device, itertools.count()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if (
            not _is_draw(func, named_arguments(func, args, kwargs))
            or (number := next(self._count)) not in self._numbers
        ):
            return func(*args, **(kwargs or {}))
        task_source.seed(FIXED_SEED + number, self._device)
        try:
            return func(*args, **(kwargs or {}))
        finally:
            task_source.seed(secrets.randbits(63), self._device)


class _DrawTracer(DataFlow):
    def __init__(self) -> None:
        super().__init__()
        self._count = itertools.count()
        self.read_on_host = 0
        """The draws behind integers that `get_inputs` reads in Python, which may then shape any input."""

    def _note_host_read(self, tensor: torch.Tensor) -> None:
        if not tensor.is_floating_point():
            self.read_on_host |= self.origins(tensor)

    def _note_operator(self, func: Any, arguments: Mapping[str, Any], results: list[torch.Tensor]) -> int:
        return _origin(next(self._count)) if _is_draw(func, arguments) else 0
