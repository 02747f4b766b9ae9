"""A run as its views need it: each task's entries, and where they stand."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from kernelkiln.records import Environment, Problem, Settings
from kernelkiln.runs import lineage, ranking
from kernelkiln.runs.attempt_summary import AttemptSummary
from kernelkiln.runs.spending import Spending, total_spending


@dataclass(frozen=True)
class TaskLeaderboard:
    name: str
    error: str | None
    stopped: str | None
    entries: Mapping[int, AttemptSummary]
    """By number, in order."""
    problem: Problem | None = None

    @cached_property
    def winner(self) -> AttemptSummary | None:
        return ranking.winner(list(self.entries.values()))

    @cached_property
    def ranking(self) -> list[AttemptSummary]:
        return ranking.ranking(self.entries.values(), self.winner)

    @property
    def leader(self) -> AttemptSummary | None:
        """The winner, or else the fastest."""
        return next(iter(self.ranking), None)

    @cached_property
    def tied(self) -> dict[int, AttemptSummary]:
        return {entry.id: entry for entry in ranking.tied_with_first(self.ranking)}

    @cached_property
    def challengers(self) -> dict[int, AttemptSummary]:
        """Clearly faster than the winner, which stands until one of them is confirmed and sanitized."""
        winner_us = (self.winner and self.winner.time_us) or 0
        faster = (entry for entry in self.ranking if entry.time_us and entry.time_us < winner_us)
        return {entry.id: entry for entry in faster if entry.id not in self.tied}

    @property
    def doubt(self) -> str:
        """Why the leader may not last."""
        return "has not won yet" if not self.winner else "challenged" if self.challengers else ""

    @cached_property
    def best_seed(self) -> AttemptSummary | None:
        return next((entry for entry in self.ranking if entry.origin == "seed"), None)

    @cached_property
    def best_first(self) -> list[AttemptSummary]:
        """By rank, then the rest in their order."""
        rest = (entry for entry in self.entries.values() if entry.id not in self.ranks)
        return [*(self.entries[number] for number in self.ranks), *rest]

    @cached_property
    def ranks(self) -> dict[int, int]:
        """The leader shares its rank with all that it ties with. Each later rank is shared with its fastest's ties."""
        ranks = {entry.id: 1 for entry in (*self.ranking[:1], *self.tied.values())}
        head = None
        for entry in [entry for entry in self.ranking if entry.id not in ranks]:
            if head and ranking.ties(entry, head):
                ranks[entry.id] = ranks[head.id]
            else:
                head, ranks[entry.id] = entry, len(ranks) + 1
        return ranks

    @cached_property
    def _holders(self) -> Counter[int]:
        return Counter(self.ranks.values())

    @cached_property
    def statuses(self) -> Counter[str]:
        return Counter(entry.status for entry in self.entries.values())

    @cached_property
    def spending(self) -> Spending:
        return total_spending(self.entries.values())

    @cached_property
    def sample_numbers(self) -> dict[int, int]:
        """For each request to a model, its place among them, from 0."""
        return {number: place for place, number in enumerate(n for n, e in self.entries.items() if e.origin == "model")}

    def rank_of(self, entry: AttemptSummary) -> str:
        """With "=" if it is shared."""
        return f"{'=' * (self._holders[rank] > 1)}{rank}" if (rank := self.ranks.get(entry.id)) else ""

    def place_of(self, entry: AttemptSummary) -> str:
        if entry.same_as:
            return f"copy of {entry.same_as}"
        if self.winner and entry.id == self.winner.id:
            return "winner"
        return "tie" if entry.id in self.tied else "challenger" if entry.id in self.challengers else ""

    def over_seed(self, entry: AttemptSummary) -> float | None:
        return entry.over(self.best_seed.time_us if self.best_seed else None)

    def source_of(self, entry: AttemptSummary) -> AttemptSummary:
        return lineage.source_of(entry, self.entries)

    def provenance(self, entry: AttemptSummary) -> str:
        return lineage.provenance(entry, self.entries)

    def cautions(self, entry: AttemptSummary) -> list[str]:
        """All that a reader should know before believing it. Every view shows these wherever it shows a figure."""
        own = {
            "Tile": entry.language == "tile",
            "recorded": self.source_of(entry).recorded,
            "unconfirmed": entry.time_us and not entry.confirmed_in,
        }
        return [*(word for word, holds in own.items() if holds), *entry.marks]


@dataclass(frozen=True)
class Leaderboard:
    folder: Path
    settings: Settings
    environment: Environment | None
    tasks: Mapping[str, TaskLeaderboard]
    shapes_json: Mapping[int, str] = field(default_factory=dict)
    """Each attempt's figures by shape, if they were asked for."""
    has_moved: bool = False
    """Some attempts wait because their verdicts are of another environment."""

    @cached_property
    def entries(self) -> list[AttemptSummary]:
        return sorted((entry for part in self.tasks.values() for entry in part.entries.values()), key=lambda e: e.id)

    @cached_property
    def spending(self) -> Spending:
        return total_spending(self.entries)
