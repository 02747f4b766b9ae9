"""Traces a task's reference with one symbolic size, to find the values for which torch runs the same operators."""

from collections.abc import Callable
from typing import Any

import torch

from kernelkiln.evaluator import loading
from kernelkiln.evaluator.building.fake_cuda import META
from kernelkiln.evaluator.task_source import load_task
from kernelkiln.records import Case, Task, TensorFacts
from kernelkiln.runtime.torch_compat import symbolic_size

# torch assumes that a symbolic size is above 1, and so is any that derives from it, as by pooling. Those guards say
# nothing of the reference, so sizes up to this one are decided by running it.
MAX_UNGUARDED = 32


def size_guards(task: Task, base: Case, other: Case, sizes: tuple[int, int]) -> Callable[[int], bool]:
    """Gives a test of a size against the trace's guards. The two cases differ in that size, which has these `sizes`.

    Where the reference cannot be traced so, the test always passes.
    """
    try:
        symbol, guards = _trace(task, base, other, sizes)
    except Exception:
        return lambda _: True
    # An inequality with one value comes from broadcasting or strides, and not from the reference's own branches.
    own = [guard for guard in guards if guard.free_symbols == {symbol} and getattr(guard, "rel_op", "") != "!="]
    # `len()` and some operators take the size as a plain integer, and the trace then says nothing of other sizes.
    if any(getattr(guard, "rel_op", "") == "==" and guard.lhs == symbol for guard in own):
        return lambda _: True
    return lambda size: size <= MAX_UNGUARDED or all(guard.subs(symbol, size) for guard in own)


def _trace(task: Task, base: Case, other: Case, sizes: tuple[int, int]) -> tuple[Any, list[Any]]:
    module = load_task(task, base.shape, META)
    model = loading.construct(module.Model, module, task, META)
    mode, size = symbolic_size(sizes[0])
    symbol = size.node.expr
    others = {given.name: given.tensor for given in other.facts.inputs}

    def symbolic(name: str, tensor: TensorFacts) -> torch.Tensor:
        shape, second = [], others[name]
        assert second
        for first_length, second_length in zip(tensor.shape, second.shape, strict=True):
            factor, rest = divmod(second_length - first_length, sizes[1] - sizes[0])
            if rest:
                raise ValueError(f"A dimension of {name} is no whole multiple of the size.")
            shape.append(factor * size + (first_length - factor * sizes[0]) if factor else first_length)
        return torch.empty(shape, dtype=getattr(torch, tensor.dtype), device=META)

    with mode, torch.no_grad():
        loading.flat_forward(model, base.facts, META, with_autocast=False)(*loading.arguments(base.facts, symbolic))
    return symbol, [guard.expr for guard in mode.shape_env.guards]
