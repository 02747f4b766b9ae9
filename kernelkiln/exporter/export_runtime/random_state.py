"""Saves and restores the random generators of torch, CUDA, NumPy and `random`, for global_state.py."""

import contextlib
import functools
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from kernelkiln.runtime.torch_compat import snapshot_queued_seeds

_TORCH_SEEDERS = ("manual_seed", "seed", "set_rng_state")
# For each library, the functions that seed its generators.
SEEDERS = {
    "torch": [f"{module}.{name}" for module in ("torch", "torch.random") for name in _TORCH_SEEDERS],
    "cuda": [f"torch.cuda.{name}{suffix}" for name in _TORCH_SEEDERS for suffix in ("", "_all")],
    "random": ["random.seed", "random.setstate"],
    "numpy": ["numpy.random.seed", "numpy.random.set_state"],
}
_seedings = dict.fromkeys(SEEDERS, 0)


@contextlib.contextmanager
def patched(path: str, replace: Callable[[Any], Any]) -> Iterator[None]:
    owner_path, _, name = path.rpartition(".")
    original = getattr(owner := sys.modules[owner_path], name)
    setattr(owner, name, replacement := replace(original))
    try:
        yield
    finally:
        if getattr(owner, name) is replacement:  # importing torch's compiler wraps some for good
            setattr(owner, name, original)


def _snapshot_cuda() -> Callable[[], None]:
    """Gives a function that restores CUDA's generators. Until CUDA starts, torch only queues changes to them."""
    cuda = torch.cuda
    if cuda.is_initialized():
        generators = () if cuda.is_current_stream_capturing() else cuda.default_generators
        return functools.partial(_set_states, [(generator, generator.get_state()) for generator in generators])
    return snapshot_queued_seeds()


def _set_states(states: Sequence[tuple[torch.Generator, torch.Tensor]]) -> None:
    for generator, state in states:
        generator.set_state(state)


def snapshot_generators() -> dict[str, Callable[[], object]]:
    """Gives, for each library, a function that puts its generators back as they are now."""
    restorers: dict[str, Callable[[], object]] = {
        "torch": functools.partial(torch.default_generator.set_state, torch.default_generator.get_state()),
        "cuda": _snapshot_cuda(),
        "random": functools.partial(random.setstate, random.getstate()),
    }
    if numpy := sys.modules.get("numpy"):
        restorers["numpy"] = functools.partial(numpy.random.set_state, numpy.random.get_state(legacy=False))
    return restorers


def _counted(library: str, seeder: Callable[..., Any]) -> Callable[..., Any]:
    def counted(*arguments: Any, **named: Any) -> Any:
        _seedings[library] += 1
        return seeder(*arguments, **named)

    return counted


@contextlib.contextmanager
def undoing_seeds() -> Iterator[None]:
    """Restores only the generators that are seeded inside. Draws must advance the others, or weights would repeat."""
    restorers, before, seed = snapshot_generators(), dict(_seedings), torch.initial_seed()
    with contextlib.ExitStack() as stack:
        for library in restorers:
            for path in SEEDERS[library]:
                stack.enter_context(patched(path, functools.partial(_counted, library)))
        try:
            yield
        finally:
            _seedings["torch"] += torch.initial_seed() != seed  # the code seeded the generator object directly
            for library, restore in restorers.items():
                if _seedings[library] != before[library]:
                    restore()
