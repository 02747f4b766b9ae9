"""Gives a kernel's module the task's randomised weights, however it names and keeps them."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.nn.modules import module as hooks

from kernelkiln.evaluator.correctness import quantised_weights
from kernelkiln.evaluator.correctness.redzones import bits
from kernelkiln.numerics.storage_types import SIGNED_TYPES, is_quantised_float, is_wide_float
from kernelkiln.records import ShapeFacts, Weights
from kernelkiln.runtime.module_tensors import named_tensors
from kernelkiln.runtime.torch_compat import set_deterministic

# A constant weight, such as a norm's gain of 1 or running mean of 0, would let a kernel ignore it.
NOISE = 0.25

Constructor = Callable[[], torch.nn.Module]
"""Constructs a module, under the same seed each time."""


def randomise(model: torch.nn.Module, kept: set[str]) -> None:
    """Adds noise to a model's weights. Buffers with a pattern, such as masks, are part of the operation and stay."""
    state = model.state_dict(keep_vars=True)
    kept_ids = {id(state[name]) for name in kept if name in state}
    quantised = [name for name, tensor in state.items() if quantised_weights.is_weight(name, tensor)]
    for name, tensor in state.items():
        if id(tensor) in kept_ids:
            continue
        if name in quantised:
            quantised_weights.vary(name, tensor.detach(), _add_noise)
        elif is_wide_float(tensor.dtype) and tensor.numel():
            low, high = map(float, tensor.aminmax())
            is_statistic = low == high and low in (0, 1) and (tensor.numel() > 1 or "running_" in name)
            if isinstance(tensor, torch.nn.Parameter) or is_statistic or quantised_weights.is_scale(name, quantised):
                _add_noise(tensor)


def _add_noise(tensor: torch.Tensor) -> None:
    noise, (low, high) = NOISE * torch.randn_like(tensor), map(float, tensor.aminmax())
    if low > 0 or high < 0:  # a variance, say, which must keep its sign
        tensor.mul_(noise.exp())
    else:
        tensor.add_(noise * (float(tensor.float().square().mean().sqrt()) or 1))


def prepare(model: torch.nn.Module) -> None:
    if method := getattr(model, "prepare", None):
        method()


class WeightMapper:
    """Pairs the task's weights with a module's tensors: by name, else by equal values under the same seed."""

    def __init__(self, build: Constructor, build_original: Constructor, facts: ShapeFacts) -> None:
        has_float4 = any("float4" in tensor.dtype for tensor in facts.state.values())  # deterministic mode refuses it
        self._build = build if has_float4 else functools.partial(_build_deterministically, build)
        self._registered: list[torch.Tensor] = []
        self.pairs: dict[str, str] = {}
        """For each of the task's weights, the path of the module's tensor."""
        self.kept: list[str] = []
        """The weights that the module may hold in another form. They keep the values that the seed gives."""
        if not facts.state:
            self._model = build()
            return
        with _on_registration(self._registered.append, lambda _: None):
            self._model = self._build()
        tensors = named_tensors(self._model)
        for name, expected in facts.state.items():
            if name in tensors and tensors[name].shape == expected.shape:
                self.pairs[name] = name
        unnamed = [name for name in facts.state if name not in self.pairs]
        if unnamed := [name for name in unnamed if _may_be_weight(getattr(torch, facts.state[name].dtype))]:
            original = build_original().state_dict(keep_vars=True)
            quantised = {name for name in unnamed if quantised_weights.is_weight(name, original[name])}
            missing = [name for name in unnamed if name in quantised or original[name].is_floating_point()]
            self._pair_by_value(missing, original)
            others = self._unpaired(self._model).values()
            # A quantised weight may have been repacked into any type.
            if any(tensor.is_floating_point() or quantised - self.pairs.keys() for tensor in others):
                self.kept = [name for name in missing if name not in self.pairs]

    def fit(self, state: Mapping[str, torch.Tensor]) -> tuple[torch.nn.Module, Weights]:
        """Builds the module with the weights in `state`, and says how they were matched."""
        model, packs = self._model, False
        if self.pairs:
            model = self._build_with(state)
            packs = not _same(self._derived(self._model), self._derived(model))
            tensors = named_tensors(model)
            for name, path in self.pairs.items():
                _fill(tensors[path], state[name])
        prepare(model)
        if self.kept:
            return model, "same_seed"
        if packs:
            return model, "packed"
        return model, "by_name" if all(name == path for name, path in self.pairs.items()) else "by_value"

    def _pair_by_value(self, missing: list[str], original: Mapping[str, torch.Tensor]) -> None:
        unpaired = self._unpaired(self._model)

        def similarity(name: str, path: str) -> tuple[bool, bool]:
            same_kind = isinstance(original[name], torch.nn.Parameter) == isinstance(unpaired[path], torch.nn.Parameter)
            return same_kind, path.endswith(name.rpartition(".")[2])

        for name in missing:
            values = original[name].flatten()
            equal = [path for path, tensor in unpaired.items() if _holds(tensor.flatten(), values)]
            if equal:  # several constants can be equal, so take the first of the most similar
                self.pairs[name] = max(equal, key=lambda path: similarity(name, path))
                unpaired = self._unpaired(self._model)

    def _unpaired(self, model: torch.nn.Module) -> dict[str, torch.Tensor]:
        tensors = named_tensors(model)
        taken = {tensors[path].untyped_storage().data_ptr() for path in self.pairs.values()}
        return {path: tensor for path, tensor in tensors.items() if tensor.untyped_storage().data_ptr() not in taken}

    def _derived(self, model: torch.nn.Module) -> list[Any]:
        """Returns everything that the constructor may have computed from the weights."""
        numbers = [value for inner in model.modules() for value in vars(inner).values() if type(value) is float]
        return [*self._unpaired(model).values(), torch.tensor(numbers, dtype=torch.float64)]

    def _build_with(self, state: Mapping[str, torch.Tensor]) -> torch.nn.Module:
        """Fills each weight as soon as the constructor has made it, so that what is packed there is right too."""
        tensors = named_tensors(self._model)
        values = {id(tensors[path]): state[name] for name, path in self.pairs.items()}
        in_order = iter(self._registered)
        pending: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

        def on_tensor(tensor: torch.Tensor) -> None:
            value = values.get(id(next(in_order, None)))
            if value is not None and value.numel() == tensor.numel():
                pending[id(tensor)] = (tensor, value)
                _fill(tensor, value)

        def on_module(inner: torch.nn.Module) -> None:
            for tensor in (*inner.parameters(), *inner.buffers()):  # its own initialisation has overwritten them
                if id(tensor) in pending:
                    _fill(*pending[id(tensor)])

        with _on_registration(on_tensor, on_module):
            return self._build()


def _may_be_weight(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype in quantised_weights.PACKED_TYPES


def _share_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether one holds the other's values by holding its bits, as uint8 does for float8, or int32 for uint32."""
    types = {first.dtype, second.dtype}
    has_storage_type = any(is_quantised_float(dtype) or dtype in SIGNED_TYPES for dtype in types)
    floats = {dtype for dtype in types if dtype.is_floating_point}
    is_same_size = first.dtype.itemsize == second.dtype.itemsize
    return has_storage_type and is_same_size and len(floats) < 2 and not any(map(is_wide_float, floats))


def _fill(tensor: torch.Tensor, value: torch.Tensor) -> None:
    target, value = tensor.detach(), value.detach()
    if _share_bits(target, value):
        target, value = bits(target), bits(value)
    target.copy_(value.reshape(tensor.shape))


def _holds(tensor: torch.Tensor, value: torch.Tensor) -> bool:
    if _share_bits(tensor, value):
        return torch.equal(bits(tensor.detach()), bits(value.detach()).to(tensor.device))
    is_alike, value = (tensor.shape, tensor.dtype) == (value.shape, value.dtype), value.to(tensor.device)
    return is_alike and bool(((tensor == value) | (tensor.isnan() & value.isnan())).all())


def _same(first: list[torch.Tensor], second: list[torch.Tensor]) -> bool:
    return len(first) == len(second) and all(map(_holds, first, second))


def _build_deterministically(build: Constructor) -> torch.nn.Module:
    """Builds in deterministic mode, where torch.empty gives NaN, so that two constructions can be compared."""
    set_deterministic(True, warn_only=True)
    try:
        return build()
    finally:
        set_deterministic(False)


@contextlib.contextmanager
def _on_registration(
    on_tensor: Callable[[torch.Tensor], None], on_module: Callable[[torch.nn.Module], None]
) -> Iterator[None]:
    def hook(_: object, __: str, value: object) -> None:
        if isinstance(value, torch.Tensor):
            on_tensor(value)
        elif isinstance(value, torch.nn.Module):
            on_module(value)

    with (
        hooks.register_module_parameter_registration_hook(hook),
        hooks.register_module_buffer_registration_hook(hook),
        hooks.register_module_module_registration_hook(hook),
    ):
        yield
