"""Defines dropout's mask by a seed and an offset, so that a kernel and its reference drop the same values.

include/kernelkiln_dropout.h is the same function for device code. Philox4x32-10 (Salmon et al., 2011) is keyed by the
seed. Its counter is the element's row-major index over 8, then the offset plus the number of the dropout within the
call. Each of its four words gives two elements 16 bits, the low half first.
"""

import contextlib
import contextvars
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from .torch_compat import TorchDispatchMode, named_arguments

ROUNDS, MULTIPLIERS, KEY_STEPS = 10, (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
WORD, HALF_WORD = 0xFFFFFFFF, 0xFFFF
ELEMENTS_PER_COUNTER = 8
# This leaves room to add a dropout's number to the offset.
STATE_LIMIT = 2**62

aten = torch.ops.aten
_supplied = contextvars.ContextVar[torch.Tensor | None]("philox_state", default=None)


def philox_state(device: torch.device | str = "cuda") -> torch.Tensor:
    """Draws a call's seed and offset from torch's generator, as two int64 values on the GPU.

    Since a kernel reads them from memory, each replay of a CUDA graph gets new ones.
    """
    state = _supplied.get()
    return torch.randint(STATE_LIMIT, (2,), dtype=torch.int64, device=device) if state is None else state


def call_with_state(state: torch.Tensor | None, function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a function in which `philox_state` gives `state`, if there is one, and draws nothing."""
    before = _supplied.set(state)
    try:
        return function(*arguments)
    finally:
        _supplied.reset(before)


def dropout_mask(state: torch.Tensor, shape: Sequence[int], p: float, draw: int = 0) -> torch.Tensor:
    """Marks the elements that dropout number `draw` of a call keeps, with torch's own operators."""
    count = math.prod(shape)
    groups = torch.arange(-(-count // ELEMENTS_PER_COUNTER), device=state.device)
    seed, offset = state[0], state[1] + draw
    words = philox((groups & WORD, groups >> 32, offset & WORD, offset >> 32), (seed & WORD, seed >> 32))
    (single,) = struct.unpack("f", struct.pack("f", p))  # device code takes p as a float
    threshold = round(single * (HALF_WORD + 1))
    kept = [half >= threshold for word in words for half in (word & HALF_WORD, word >> 16)]
    return torch.stack(kept, 1).flatten()[:count].reshape(tuple(shape))


def philox(counter: Sequence[torch.Tensor], key: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    """Runs Philox4x32-10 on 32-bit words that are held as int64. A product wraps, and keeps the right bits."""
    (c0, c1, c2, c3), (k0, k1) = counter, key
    for _ in range(ROUNDS):
        first, second = c0 * MULTIPLIERS[0], c2 * MULTIPLIERS[1]
        c0, c1, c2, c3 = (second >> 32) & WORD ^ c1 ^ k0, second & WORD, (first >> 32) & WORD ^ c3 ^ k1, first & WORD
        k0, k1 = (k0 + KEY_STEPS[0]) & WORD, (k1 + KEY_STEPS[1]) & WORD
    return c0, c1, c2, c3


class DropoutMode(TorchDispatchMode):
    """Takes the mask of each dropout from `keep`, and lists the shapes and rates in `draws`.

    Dropout by channel and stochastic depth count too, since they draw with `bernoulli_` as a CPU's dropout does.
    """

    def __init__(self, state: torch.Tensor | None = None) -> None:
        """With no `state`, one is drawn from torch's generator at the first dropout."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.state, self.draws = state, list[tuple[tuple[int, ...], float]]()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Enters this mode, with attention unfused, since the fused kernels draw their own masks."""
        with sdpa_kernel(SDPBackend.MATH), self:
            yield

    def keep(self, like: torch.Tensor, p: float, draw: int) -> torch.Tensor:
        self.state = philox_state(like.device) if self.state is None else self.state
        return dropout_mask(self.state, like.shape, p, draw)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func not in (aten.native_dropout.default, aten.bernoulli_.float, aten.bernoulli.p):
            return func(*args, **(kwargs or {}))
        given, values, is_dropout = named_arguments(func, args, kwargs), args[0], func is aten.native_dropout.default
        p = given["p"] if is_dropout else 1 - given["p"]
        if given.get("train") is False or not 0 < p < 1:
            return func(*args, **(kwargs or {}))
        self.draws.append((tuple(values.shape), p))
        kept = self.keep(values, p, len(self.draws) - 1)
        if is_dropout:
            return values * kept * (1 / (1 - p)), kept
        return (values if func is aten.bernoulli_.float else torch.empty_like(values)).copy_(kept)
