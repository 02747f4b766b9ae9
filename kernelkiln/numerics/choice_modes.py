"""Records, repeats and changes the choices that a run of the reference makes."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..runtime.torch_compat import TorchDispatchMode
from .choices import Choice, ChoiceMode, IndexChoice, Threshold, aten, counterpart

# Jitter moves a score by less than this share. A score that moved further has crossed a step.
MAX_JITTERED_MOVE = 1e-3
# The backward operators of steps, and the position of the argument that only decides where the gradient goes.
DECIDING_ARGUMENTS = {
    aten.threshold_backward.default: 1,
    aten.leaky_relu_backward.default: 1,
    aten.hardtanh_backward.default: 1,
    aten.max_pool2d_with_indices_backward.default: 7,
    aten.max_pool3d_with_indices_backward.default: 7,
}

Compare = Callable[[torch.Tensor], torch.Tensor]


class Steered(ChoiceMode):
    """Records each choice in `made`, after following `steering` as far as a right kernel could.

    A selection's entry holds indices, which are taken in each line where they are valid within its entry in `widths`.
    A threshold's holds a number from -1 to 1 for each line, whose sums move by that many widths of their total.
    """

    def __init__(
        self, steering: Mapping[int, torch.Tensor] | None = None, widths: Mapping[int, float] | None = None
    ) -> None:
        super().__init__()
        self.made: dict[int, Choice] = {}
        self._steering, self._widths = steering or {}, widths or {}

    def select(self, number: int, choice: IndexChoice) -> torch.Tensor | None:
        indices, wanted = choice.indices, self._steering.get(number)
        if wanted is not None and wanted.shape == indices.shape:
            indices = torch.where(choice.is_valid(wanted, self._widths[number])[:, None], wanted, indices)
        self.made[number] = dataclasses.replace(choice, values=choice.values.clone(), indices=indices.clone())
        return None if wanted is None else indices

    def compare(self, number: int, choice: Threshold, compare: Compare) -> torch.Tensor:
        result, sums, shifts = choice.result, choice.values, self._steering.get(number)
        if shifts is not None and shifts.shape == (len(sums),):
            # Sums of 0 and the total stay, so that no value of probability 0 is picked, nor one past the end.
            top = sums.amax(1, keepdim=True)
            moved = (sums + shifts[:, None] * self._widths[number] * top).clamp_(min=torch.finfo(sums.dtype).tiny)
            result = compare(torch.where((sums > 0) & (sums < top), moved.minimum(top).to(sums.dtype), sums))
        self.made[number] = dataclasses.replace(choice, values=sums.clone(), result=result.clone())
        return result


class Replayed(ChoiceMode):
    """Repeats the choices in `made`, so that two runs differ only by rounding. `values` gets this run's own scores."""

    def __init__(self, made: Mapping[int, Choice]) -> None:
        super().__init__()
        self.values: dict[int, torch.Tensor] = {}
        self._made = made

    def select(self, number: int, choice: IndexChoice) -> torch.Tensor | None:
        if (earlier := counterpart(self._made, number, choice)) is None:
            return None
        self.values[number] = choice.values.clone()
        return earlier.indices  # type: ignore[no-any-return]

    def compare(self, number: int, choice: Threshold, compare: Compare) -> torch.Tensor:
        earlier = counterpart(self._made, number, choice)
        if earlier is None or earlier.result.shape != choice.result.shape:
            return choice.result
        self.values[number] = choice.values.clone()
        return earlier.result  # type: ignore[no-any-return]


class OtherTies(Replayed):
    """Repeats the choices in `made`, and breaks all other ties from the last index, except in a stable sort."""

    def select(self, number: int, choice: IndexChoice) -> torch.Tensor | None:
        if number in self._made or choice.stable:
            return super().select(number, choice)
        scores = choice.values
        if scores.is_floating_point() and choice.indices.shape[1] == 1:  # argmin picks a NaN, which sorts last
            picked = scores.gather(1, choice.indices)
            scores = ((scores == picked) | (scores.isnan() & picked.isnan())).int()
            return scores.shape[1] - 1 - scores.flip(1).argmax(1, keepdim=True)
        places = torch.arange(scores.shape[1], device=scores.device).expand_as(scores)
        return choice.selected(choice.order_by(scores, places))


class TiesKept(Replayed):
    """For a run on jittered inputs: repeats the choices in `made`, and keeps the ties in `earlier` as they were."""

    def __init__(self, made: Mapping[int, Choice], earlier: Mapping[int, Choice]) -> None:
        super().__init__(made)
        self._earlier = earlier

    def select(self, number: int, choice: IndexChoice) -> torch.Tensor | None:
        if number in self._made or (earlier := counterpart(self._earlier, number, choice)) is None:
            return super().select(number, choice)
        scores, before = choice.values, earlier.values
        if scores.is_floating_point():
            ordered, order = before.sort()
            is_next_equal = ordered[:, 1:] == ordered[:, :-1]
            is_tied = torch.zeros_like(before, dtype=torch.bool)
            is_tied[:, 1:] = is_next_equal
            is_tied[:, :-1] |= is_next_equal
            is_near = (scores - before).abs() <= MAX_JITTERED_MOVE * before.abs()
            scores = torch.where(is_near & is_tied.scatter(1, order, is_tied.clone()), before, scores)
        if choice.stable:
            return scores.argsort(dim=1, descending=choice.descending, stable=True)
        found = choice.selected(choice.order_with(scores, earlier.indices))
        is_plain = (choice.values == choice.values).all(1, keepdim=True)  # operators disagree on where NaN belongs
        return torch.where(is_plain, found, choice.indices)


class Sides(TorchDispatchMode):
    """Records in `taken` what decides the side of each ReLU or the like in a backward pass, or repeats `earlier`'s.

    An activation near 0 is on either side by rounding. Its value hardly changes, but its gradient does.
    """

    def __init__(self, earlier: Sequence[torch.Tensor] | None = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.taken: list[torch.Tensor] = []
        self._earlier = None if earlier is None else iter(earlier)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if (place := DECIDING_ARGUMENTS.get(func)) is not None:
            own = args[place]
            if self._earlier is None:
                self.taken.append(own)
            elif (other := next(self._earlier, own)).shape == own.shape:
                args = (*args[:place], other.to(own.dtype), *args[place + 1 :])
        return func(*args, **(kwargs or {}))
