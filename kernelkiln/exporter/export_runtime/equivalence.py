"""Proves that two calls of a reference compute the same values, though their leading dimensions or autocast differ.

Both run on fake tensors. Each ATen operator is listed in a form that a reshape of the leading dimensions does not
change, and the two lists must be equal. So `softmax(x, -1)` is the same on (2, 3, 8) as on (6, 8), and `softmax(x, 1)`
is not. An operator with no rule here must get the very same shapes.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from kernelkiln.exporter.export_runtime.reference import outside_caller_modes, under_autocast
from kernelkiln.runtime.gradients import as_outputs
from kernelkiln.runtime.torch_compat import (
    CAST_NAME,
    PRIVATE_ROW_OPERATORS,
    UNSAFE_VIEW_NAME,
    TorchDispatchMode,
    fake_mode_without_addresses,
    named_arguments,
    tree_leaves,
    tree_map_only,
    written_arguments,
)

# If one of these keeps the number and the type of the elements, it keeps their row-major order too.
KEEP_ORDER = {"view", UNSAFE_VIEW_NAME, "alias", "detach", "clone", "squeeze", "unsqueeze", "expand", "slice", "select"}
# These lack torch's tag `pointwise` in some of its versions. A loss may also sum all its elements.
POINTWISE = {
    *(CAST_NAME, "leaky_relu", "hardtanh", "hardsigmoid", "hardswish", "softplus", "mish", "elu", "celu", "threshold"),
    *("huber_loss", "mse_loss", "smooth_l1_loss"),
}
# These treat every index before their `dim` or `normalized_shape` alike, in all their tensors.
ALONG_DIMENSIONS = {
    *("sum", "mean", "prod", "amax", "amin", "max", "min", "argmax", "argmin", "any", "all", "logsumexp"),
    *("var", "std", "var_mean", "std_mean", "linalg_vector_norm", "cumsum", "cumprod", "topk", "sort", "glu"),
    *PRIVATE_ROW_OPERATORS,
    *("cat", "slice", "select", "split", "split_with_sizes", "native_layer_norm"),
}


class Layout(NamedTuple):
    """A tensor argument of a traced call."""

    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype


class Computation(NamedTuple):
    """A traced call. `outputs` are fake tensors, and `constants` keeps alive what the steps name by its `id`."""

    steps: list[object]
    outputs: list[torch.Tensor]
    constants: list[torch.Tensor]


def trace(
    reference: Callable[[list[Any]], Any], values: Sequence[Any], device: torch.device, autocast: str | None = None
) -> Computation | None:
    """Traces a call whose tensors are given as Layouts. Gives None if it raises, or needs a tensor's values."""
    try:
        with outside_caller_modes(), under_autocast(autocast, device.type):
            # Only what follows from the arguments is fake, since the reference may keep a table that it builds.
            with fake_mode_without_addresses():
                fakes = [_fake(value, device) if isinstance(value, Layout) else value for value in values]
            with _Recorder(fakes) as recorder:
                outputs = as_outputs(reference(fakes))
            return Computation([*recorder.steps, list(map(recorder.name_of, outputs))], outputs, recorder.constants)
    except Exception:
        return None


def are_equivalent(first: Computation | None, second: Computation | None) -> bool:
    """Whether both give the same outputs, apart from their shapes, for inputs that are equal in row-major order."""
    return first is not None and second is not None and first.steps == second.steps


def _fake(layout: Layout, device: torch.device) -> torch.Tensor:
    return torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=device)


class _Recorder(TorchDispatchMode):
    """Names each tensor by the step that computed its elements, so that a reshape of it has the same name."""

    def __init__(self, values: Sequence[Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps: list[object] = []
        self.constants: list[torch.Tensor] = []
        self._names: dict[int, tuple[torch.Tensor, str | None]] = {
            id(value): (value, f"input {index}") for index, value in enumerate(values) if torch.is_tensor(value)
        }

    def name_of(self, tensor: torch.Tensor) -> str:
        if id(tensor) not in self._names:
            self.constants.append(tensor)
            return f"constant {id(tensor)}"
        if (name := self._names[id(tensor)][1]) is None:
            raise ValueError("the reference reads a tensor after a write to another view of it")
        return name

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        given, name = named_arguments(func, args, kwargs), func.overloadpacket.__name__
        if name.startswith("as_strided") or torch.Tag.inplace_view in func.tags:
            raise ValueError("the reference's result depends on strides")
        returned = func(*args, **(kwargs or {}))
        if not (results := list(filter(torch.is_tensor, tree_leaves(returned)))) and func.namespace == "prim":
            return returned  # a fake tensor's device is read by an operator
        if name in KEEP_ORDER and (args[0].numel(), args[0].dtype) == (returned.numel(), returned.dtype):
            self._names[id(returned)] = returned, self.name_of(args[0])
            return returned
        arguments = tree_map_only(torch.Tensor, self.name_of, given)
        self.steps.append(repr((func, arguments | _geometry(func, name, given), [y.dtype for y in results])))
        for written in tree_leaves([given[argument] for argument in written_arguments(func)]):
            self._forget_views_of(written)
        for place, result in enumerate(results):
            self._names[id(result)] = result, f"result {place} of step {len(self.steps)}"
        return returned

    def _forget_views_of(self, written: torch.Tensor) -> None:
        for key, (tensor, _) in self._names.items():
            if tensor.untyped_storage() is written.untyped_storage():
                self._names[key] = tensor, None


def _geometry(func: Any, name: str, given: Mapping[str, Any]) -> dict[str, object]:
    """Says which elements an operator combines. The result replaces any `dim` among its arguments."""
    shapes = [tuple(value.shape) for value in tree_leaves(dict(given)) if torch.is_tensor(value)]
    if torch.Tag.pointwise in func.tags or name in POINTWISE:
        return {"broadcast": _broadcast_runs(shapes)}
    if name not in ALONG_DIMENSIONS or not (rank := len(shapes[0])):
        return {"shapes": shapes}
    named = range(-len(given["normalized_shape"]), 0) if "normalized_shape" in given else given.get("dim")
    from_the_end = range(-rank, 0)  # indexing this refuses a `dim` out of range, which some fake operators allow
    if not (dims := sorted(from_the_end[dim] for dim in ([named] if isinstance(named, int) else named or ()))):
        return {"elements": list(map(math.prod, shapes))}
    return {"dim": dims, "shapes": [(math.prod(shape[: dims[0]]), *shape[dims[0] :]) for shape in shapes]}


def _broadcast_runs(shapes: Sequence[Sequence[int]]) -> list[tuple[tuple[bool, ...], int]]:
    """Merges the adjacent dimensions along which the same operands are broadcast, and gives each run's length."""
    columns = [sizes for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1) if set(sizes) != {1}]
    runs = itertools.groupby(columns, lambda sizes: tuple(size == 1 for size in sizes))
    return [(broadcast, math.prod(sizes[broadcast.index(False)] for sizes in run)) for broadcast, run in runs]
