"""Searches for valid choices under which the reference gives a kernel's results.

The search only guesses. `Steered` lets nothing through but what a right kernel could choose, and the results of that
one run are then compared as any others are.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

from . import batching, comparison
from .choice_modes import Steered
from .choices import Choice, IndexChoice, Threshold
from .tie_orders import TiedLines

# A search runs the reference at most this often.
MAX_RUNS = 400
# Random orders are tried until this many in a row explain no further line. That misses one given outcome of ten, as
# when two of five tied scores are taken, once in 37,000 times.
RANDOM_TRIES = 100
# A line that gave this many different results in the first of those tries has more outcomes than can be tried.
MANY_OUTCOMES = 20
# Halving a threshold's width this often gets below float32's resolution.
BISECTIONS = 16

Ordinal = Callable[[torch.Tensor], torch.Tensor]
"""Gives a number for each line of a result, which rises or falls steadily as a threshold moves."""


class ChoiceSearch:
    """`run` runs the reference. `excess` gives each value's error in a numbered result, or 0 within the limit."""

    def __init__(
        self,
        run: Callable[[], list[torch.Tensor]],
        outputs: Sequence[torch.Tensor],
        excess: Callable[[int, torch.Tensor], torch.Tensor],
        rounded: Mapping[int, torch.Tensor],
        widths: Mapping[int, float],
    ) -> None:
        self._run, self._outputs, self._excess, self._rounded, self._widths = run, outputs, excess, rounded, widths
        self._steering: dict[int, torch.Tensor] = {}
        self._returned: dict[int, int] = {}
        self._runs_left = MAX_RUNS
        self.has_too_many_outcomes = False
        """Whether all that stays unexplained is in lines with more ways to break their ties than could be tried."""
        self._settle()

    def search(self, is_thorough: bool) -> None:
        """Unless `is_thorough`, it ends once only lines with too many outcomes are left."""
        for number in list(self.made):
            self._take_returned_indices(number)
        self._try_likely_orders()
        self._move_thresholds()
        for number in self._hidden_selections():
            self._try_random_orders(number, is_thorough)

    def review_returned_indices(self) -> tuple[dict[int, Choice], dict[int, str]]:
        """Gives the selections that took the indices which the kernel returned, and faults by the result's number."""
        taken, faults = {}, {}
        for number, place in self._returned.items():
            choice = self.made.get(number)
            if isinstance(choice, IndexChoice) and choice.indices.shape == self._steering[number].shape:
                found = choice.faults(self._steering[number], self._widths[number])
                if fault := next((fault for fault, lines in found.items() if bool(lines.any())), None):
                    faults[place] = fault
                else:
                    taken[number] = self.made[number]
        return taken, faults

    def _settle(self) -> None:
        self.results, mode = self._attempt({})
        self.made, self._used = mode.made, mode.used
        self._errors = [self._excess(number, result) for number, result in enumerate(self.results)]

    def _attempt(self, changes: Mapping[int, torch.Tensor]) -> tuple[list[torch.Tensor], Steered]:
        self._runs_left -= 1
        with Steered({**self._steering, **changes}, self._widths) as mode:
            return self._run(), mode

    def _costs(self, choice: Choice, results: Sequence[torch.Tensor] | None = None) -> torch.Tensor:
        """Sums the errors in each of a choice's lines. If no result lines up with them, each line bears all errors."""
        errors = self._errors if results is None else list(itertools.starmap(self._excess, enumerate(results)))
        lined_up = [lines.sum(1) for lines in map(choice.as_lines, errors) if lines is not None]
        return batching.total(lined_up or [error.sum() for error in errors]).expand(len(choice.values))

    def _lined_up(self, choice: Choice) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
        for place, pair in enumerate(zip(self._outputs, self.results, strict=True)):
            got, expected = map(choice.as_lines, pair)
            if got is not None and expected is not None:
                yield place, got, expected

    def _take_returned_indices(self, number: int) -> None:
        if not isinstance(choice := self.made.get(number), IndexChoice) or number not in self._widths:
            return
        own = choice.from_lines(choice.indices)
        for place, (output, expected) in enumerate(zip(self._outputs, self.results, strict=True)):
            if not output.is_floating_point() and torch.equal(expected.long().flatten(), own.flatten()):
                self._returned[number] = place
                self._steering[number] = (
                    output.long().reshape(own.shape).movedim(choice.dim, -1).reshape_as(choice.indices)
                )
                if not torch.equal(output, expected):
                    self._settle()
                return

    def _hidden_selections(self) -> list[int]:
        numbers = (number for number, choice in self.made.items() if isinstance(choice, IndexChoice))
        return [number for number in numbers if number in self._used - self._returned.keys() and number in self._widths]

    def _tied_lines(self, number: int, costs: torch.Tensor, indices: torch.Tensor) -> tuple[torch.Tensor, TiedLines]:
        """Finds the lines that are wrong and have a tie among or beside their selected scores."""
        choice, width = self.made[number], self._widths[number]
        assert isinstance(choice, IndexChoice)
        at = (costs > 0).nonzero()[:, 0]
        scores = choice.values[at]
        picked = scores.gather(1, indices[at]).sort(descending=choice.descending).values
        inside = comparison.errors_of(picked[:, 1:], picked[:, :-1], choice.scale) <= width
        beside = comparison.errors_of(scores, picked[:, -1:].expand_as(scores), choice.scale) <= width
        at = at[(inside.any(1) | (beside.sum(1) > 1)) & (self._runs_left > 0 and bool(width or not choice.stable))]
        return at, TiedLines(choice, choice.values[at], self._rounded[number][at], indices[at], width)

    def _try_likely_orders(self) -> None:
        for number in self._hidden_selections():
            self._try_orders(number, by_index=False)
            if self._try_orders(number, by_index=True):
                self._try_orders(number, by_index=False)

    def _try_orders(self, number: int, by_index: bool) -> bool:
        """Keeps each guess in the lines that it improves, and says whether there were any."""
        if not isinstance(choice := self.made.get(number), IndexChoice):
            return False
        costs, best = self._costs(choice), choice.indices
        at, tied = self._tied_lines(number, costs, best)
        if not len(at):
            return False
        results = [(got[at], expected[at]) for _, got, expected in self._lined_up(choice)]
        for guess in tied.by_index() if by_index else tied.from_results(results):
            if torch.equal(indices := best.index_copy(0, at, guess), best):
                continue
            new, mode = self._attempt({number: indices})
            new_costs, taken = self._costs(choice, new), mode.made.get(number)
            is_better = new_costs < costs
            if by_index and 2 * int((is_better & (new_costs == 0)).sum()) > int((costs > 0).sum()):
                is_better = costs > 0  # this is the kernel's rule, and the other lines differ in a threshold too
            if isinstance(taken, IndexChoice) and taken.indices.shape == best.shape:
                best, costs = (
                    torch.where(is_better[:, None], taken.indices, best),
                    torch.where(is_better, new_costs, costs),
                )
            if not bool(costs[at].any()):
                break
        return self._adopt(number, best, choice.indices)

    def _try_random_orders(self, number: int, is_thorough: bool) -> None:
        if not isinstance(choice := self.made.get(number), IndexChoice):
            return
        costs, best, tries = self._costs(choice), choice.indices, 0
        at, tied = self._tied_lines(number, costs, best)
        # Where a result shows which scores were taken, the order has been read from it.
        shows_order = any(got.shape == choice.values.shape for _, got, _ in self._lined_up(choice))
        counts_outcomes = choice.indices.shape != choice.values.shape and not shows_order
        history: list[torch.Tensor] = []
        has_many, is_hopeless = torch.zeros_like(costs, dtype=torch.bool), False
        while len(at) and tries < RANDOM_TRIES and self._runs_left > 0 and (is_thorough or not is_hopeless):
            indices, tries = best.index_copy(0, at, tied.at_random(self._runs_left)), tries + 1
            new_costs = self._costs(choice, self._attempt({number: indices})[0])
            if bool((is_explained := (new_costs == 0) & (costs > 0)).any()):
                best, costs = torch.where(is_explained[:, None], indices, best), costs.masked_fill(is_explained, 0)
                (at, tied), tries = self._tied_lines(number, costs, best), 0
            if counts_outcomes and len(history) < RANDOM_TRIES:
                history.append(new_costs)
                has_many = (torch.stack(history).sort(0).values.diff(dim=0) > 0).sum(0) + 1 >= MANY_OUTCOMES
            is_hopeless = bool(costs.any() & has_many[costs > 0].all())
        self.has_too_many_outcomes |= is_hopeless
        self._adopt(number, best, choice.indices)

    def _adopt(self, number: int, steering: torch.Tensor, before: torch.Tensor) -> bool:
        if is_new := not torch.equal(steering, before):
            self._steering[number] = steering
            self._settle()
        return is_new

    def _move_thresholds(self) -> None:
        """Moves each threshold alone, and then the last with each earlier one at either end of its width."""
        numbers = [number for number in self._widths if isinstance(self.made.get(number), Threshold)]
        for number in numbers:
            self._move_threshold(number, {})
        for earlier, end in itertools.product(numbers[:-1], (-1.0, 1.0)):
            self._move_threshold(numbers[-1], {earlier: end})

    def _move_threshold(self, number: int, ends: Mapping[int, float]) -> None:
        if not isinstance(choice := self.made.get(number), Threshold) or self._runs_left <= 0:
            return
        if not bool((costs := self._costs(choice)).any()):
            return
        zeros = torch.zeros_like(costs)

        def changes(shifts: torch.Tensor, lines: torch.Tensor) -> dict[int, torch.Tensor]:
            held = {other: self._steering.get(other, zeros) for other in (*ends, number)}
            wanted = {other: zeros + end for other, end in ends.items()} | {number: shifts}
            return {key: torch.where(lines, wanted[key], old) for key, old in held.items() if old.shape == zeros.shape}

        def results_at(shifts: torch.Tensor) -> list[torch.Tensor]:
            return self._attempt(changes(shifts, costs > 0))[0]

        def keep(shifts: torch.Tensor, lines: torch.Tensor) -> torch.Tensor:
            if not bool(lines.any()):
                return costs
            self._steering |= changes(shifts, lines)
            self._settle()
            self._try_likely_orders()
            return self._costs(choice)

        lowest, highest = results_at(zeros - 1), results_at(zeros + 1)
        for place, ordinal in list(self._ordinals(choice)):

            def offset(results: Sequence[torch.Tensor], place: int = place, ordinal: Ordinal = ordinal) -> torch.Tensor:
                lines, wanted = choice.as_lines(results[place]), choice.as_lines(self._outputs[place])
                assert lines is not None and wanted is not None
                return (ordinal(lines).double() - ordinal(wanted).double()).sign()

            is_open = (costs > 0) & (offset(lowest) * offset(highest) <= 0) & (offset(self.results) != 0)
            costs = keep(*_bisect(lambda shifts: offset(results_at(shifts)), offset(lowest), offset(highest), is_open))
        for end, results in ((-1, lowest), (1, highest)):
            costs = keep(zeros + end, (costs > 0) & (self._costs(choice, results) == 0))

    def _ordinals(self, choice: Threshold) -> Iterator[tuple[int, Ordinal]]:
        """A sampled token moves through the scores, or through the indices. A filter drops more values, or fewer."""
        for place, got, _ in self._lined_up(choice):
            if got.shape[1] > 1:
                yield place, lambda lines: (lines.double() == lines.double().amin(1, keepdim=True)).sum(1)
            elif not got.is_floating_point():
                for sort in (self.made[number] for number in self._hidden_selections()):
                    if len(scores := sort.values) == len(got):
                        yield place, _score_of(scores)
                yield place, lambda lines: lines[:, 0]


def _score_of(scores: torch.Tensor) -> Ordinal:
    return lambda tokens: scores.gather(1, tokens.long().clamp(0, scores.shape[1] - 1))[:, 0]


def _bisect(
    sign_at: Callable[[torch.Tensor], torch.Tensor], first: torch.Tensor, last: torch.Tensor, is_open: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Looks for a shift from -1 to 1 with the sign 0 in each open line. Gives the shifts, and where one was found."""
    low, high = torch.full_like(first, -1), torch.ones_like(first)
    shifts, is_found = torch.where(first == 0, low, high), is_open & ((first == 0) | (last == 0))
    for _ in range(BISECTIONS):
        if not bool((is_left := is_open & ~is_found).any()):
            break
        shifts = torch.where(is_left, (low + high) / 2, shifts)
        signs = sign_at(shifts)
        is_found |= is_left & (signs == 0)
        low, high = torch.where(signs == first, shifts, low), torch.where(signs == first, high, shifts)
    return shifts, is_found
