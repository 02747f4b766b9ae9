"""Guesses the order in which a kernel took tied scores. A guess need not be valid, since each is checked when used."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from .choices import IndexChoice

# Rows are told apart by this many of their values. The distances between them are computed this many at a time, and
# for at most this many rows, past which one sum of each row's values must do.
ROW_FEATURES, DISTANCES_AT_ONCE, MAX_MATCHED_ROWS = 64, 2**24, 2**17


@dataclass(frozen=True)
class TiedLines:
    """Some lines of a selection: their exact scores, those in the task's own dtype, and the indices taken so far."""

    choice: IndexChoice
    scores: torch.Tensor
    rounded: torch.Tensor
    indices: torch.Tensor
    width: float

    def by_index(self) -> Iterator[torch.Tensor]:
        """Yields the usual rules: the lowest index first, or the highest."""
        places = torch.arange(self.scores.shape[1], device=self.scores.device).expand_as(self.scores)
        for scores in (self.scores, self.rounded) if self.width else (self.scores,):
            yield from (self._ordered(scores, priority) for priority in (-places, places))

    def at_random(self, attempt: int) -> torch.Tensor:
        """Takes turns at shuffling the rounded scores' ties, and at adding noise of up to the width to exact scores."""
        priority = torch.rand_like(self.scores, dtype=torch.float32)
        if attempt % 2 or not self.width:
            return self._ordered(self.rounded if self.width else self.scores, priority)
        return self._nudged((2 * priority - 1) * torch.rand_like(priority[:, :1]))

    def from_results(self, results: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> Iterator[torch.Tensor]:
        """Yields the orders that the kernel's results suggest. Each pair has its lines and the reference's."""
        count = self.indices.shape[1]
        for got, expected in results:
            is_index = not got.is_floating_point() and got.dtype != torch.bool
            if is_index and got.shape[1] <= 2 * self.scores.shape[1]:
                yield self._in_place_of(expected.long(), got.long())
            if got.shape == self.scores.shape:  # a mask, filtered values, or each score's place in the order
                priority = got.double().nan_to_num(0)
                low, high = priority.aminmax(dim=1, keepdim=True)
                priority = 2 * ((priority - low) / (high - low + 1) if is_index else (priority > low).double()) - 1
                yield from (self._nudged(signed) for signed in (priority, -priority))
        if count > 1 and (rows := [pair for pair in results if pair[0].shape[1] % count == 0]):
            yield self._matched(*(_features(side, count) for side in zip(*rows, strict=True)))

    def _ordered(self, scores: torch.Tensor, priority: torch.Tensor) -> torch.Tensor:
        return self.choice.selected(self.choice.order_by(scores, priority))

    def _nudged(self, priority: torch.Tensor) -> torch.Tensor:
        """Also lets a priority, from -1 to 1, move each score by up to half the width."""
        if not self.width:
            return self._ordered(self.scores, priority)
        reach = (self.scores.abs().nan_to_num(0, 0) + self.choice.scale) * (self.width / 2)
        return self._ordered(self.scores + reach * (priority if self.choice.descending else -priority), priority)

    def _in_place_of(self, expected: torch.Tensor, got: torch.Tensor) -> torch.Tensor:
        """Puts each index that the kernel returned, such as a sampled token, where the reference's stands."""
        order, size = self.choice.order_with(self.scores, self.indices), self.scores.shape[1]
        is_index = (expected >= 0) & (expected < size) & (got >= 0) & (got < size)
        # Other values, such as padding, go to one more column, which is dropped.
        places = torch.where(is_index, order.argsort().gather(1, expected.clamp(0, size - 1)), size)
        got = torch.where(is_index, got, size)
        unmarked = order.new_zeros(len(order), size + 1, dtype=torch.uint8)
        free_places = unmarked.scatter(1, places, 1)[:, :size].argsort(dim=1, stable=True)
        others = order.gather(1, unmarked.scatter(1, got, 1).gather(1, order).argsort(dim=1, stable=True))
        placed = torch.zeros_like(unmarked, dtype=torch.int64).scatter_(1, free_places, others).scatter_(1, places, got)
        return self.choice.selected(placed)

    def _matched(self, got: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
        """Reorders each run of equal scores so that the rows which the reference gathers line up with the kernel's."""
        picked = self.scores.gather(1, self.indices)
        starts = torch.ones_like(picked, dtype=torch.bool)
        starts[:, 1:] = picked[:, 1:] != picked[:, :-1]
        runs, indices = starts.flatten().cumsum(0), self.indices.flatten().clone()
        at = (got != expected).any(1).nonzero()[:, 0]
        runs, got, expected = runs[at], got[at], expected[at]
        if got.shape[1] == 1 or not 0 < len(at) <= MAX_MATCHED_ROWS:
            labels = [rows.sum(1) for rows in (got, expected)]
        else:
            labels = [_nearest(rows, expected, runs) for rows in (got, expected)]
        orders = (label.argsort(stable=True) for label in labels)
        target, source = (at[order[runs[order].argsort(stable=True)]] for order in orders)
        indices[target] = indices[source]
        return indices.view_as(self.indices)


def _features(results: Sequence[torch.Tensor], count: int) -> torch.Tensor:
    """Gives a row of evenly spaced values for each selected index."""
    rows = [lines.reshape(len(lines) * count, -1) for lines in results]
    parts = [part[:, :: -(-part.shape[1] // ROW_FEATURES)].double() for part in rows]
    return torch.cat(parts, 1).nan_to_num_(0, 0, 0)


def _nearest(rows: torch.Tensor, among: torch.Tensor, runs: torch.Tensor) -> torch.Tensor:
    """Gives the position of each row's nearest within its own run."""
    step, found = max(1, DISTANCES_AT_ONCE // len(among)), []
    for part, own in zip(rows.split(step), runs.split(step), strict=True):
        first, last = int(torch.searchsorted(runs, own[0])), int(torch.searchsorted(runs, own[-1], right=True))
        distances = torch.cdist(part, among[first:last]).masked_fill_(own[:, None] != runs[first:last], torch.inf)
        found.append(distances.argmin(1) + first)
    return torch.cat(found)
