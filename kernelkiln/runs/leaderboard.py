"""Ranks a run's attempt summaries, task by task, for the views."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from kernelkiln.records import Environment, ModelVerdict, Problem, Settings, Workload
from kernelkiln.runs import lineage, ranking
from kernelkiln.runs.attempt_summary import AttemptSummary
from kernelkiln.runs.spending import Spending, total_spending


@dataclass(frozen=True)
class TaskLeaderboard:
    """One task's attempts, with its winner, ties and challengers."""

    name: str
    error: str | None
    stopped: str | None
    entries: Mapping[int, AttemptSummary]
    """The summaries by attempt id, in order."""
    problem: Problem | None = None
    out_of_budget: bool = False

    @cached_property
    def winner(self) -> AttemptSummary | None:
        return ranking.winner(list(self.entries.values()))

    @cached_property
    def ranking(self) -> list[AttemptSummary]:
        return ranking.ranking(self.entries.values(), self.winner)

    @cached_property
    def tiers(self) -> dict[int, int]:
        return ranking.tiers(self.ranking)

    @property
    def leader(self) -> AttemptSummary | None:
        """The winner, or else the best attempt."""
        return next(iter(self.ranking), None)

    @cached_property
    def tied(self) -> dict[int, AttemptSummary]:
        tied = ranking.tied_with(self.leader, self.ranking[1:], self.tiers) if self.leader else []
        return {attempt.id: attempt for attempt in tied}

    @cached_property
    def challengers(self) -> dict[int, AttemptSummary]:
        """The attempts that are clearly better than the winner, which stands until one is confirmed and sanitized."""
        if not self.winner:
            return {}
        to_beat = self.tiers[self.winner.id], self.winner.time_us
        ahead = (attempt for attempt in self.ranking if (self.tiers[attempt.id], attempt.time_us) < to_beat)
        return {attempt.id: attempt for attempt in ahead if attempt.id not in self.tied}

    @property
    def doubt(self) -> str:
        """Why the leader may yet be replaced, or "" if nothing suggests that."""
        return "has not won yet" if not self.winner else "challenged" if self.challengers else ""

    @cached_property
    def best_seed(self) -> AttemptSummary | None:
        return next((attempt for attempt in self.ranking if attempt.origin == "seed"), None)

    @cached_property
    def best_first(self) -> list[AttemptSummary]:
        """The ranked attempts by rank, then the others by id."""
        rest = (attempt for attempt in self.entries.values() if attempt.id not in self.ranks)
        return [*(self.entries[number] for number in self.ranks), *rest]

    @cached_property
    def ranks(self) -> dict[int, int]:
        """The rank by attempt id. The leader shares 1 with its ties; a later rank is shared by its fastest's ties."""
        ranks = {attempt.id: 1 for attempt in (*self.ranking[:1], *self.tied.values())}
        head = None
        for attempt in [attempt for attempt in self.ranking if attempt.id not in ranks]:
            if head and ranking.tied_with(head, [attempt], self.tiers):
                ranks[attempt.id] = ranks[head.id]
            else:
                head, ranks[attempt.id] = attempt, len(ranks) + 1
        return ranks

    @cached_property
    def _rank_counts(self) -> Counter[int]:
        return Counter(self.ranks.values())

    @cached_property
    def statuses(self) -> Counter[str]:
        return Counter(attempt.status for attempt in self.entries.values())

    @cached_property
    def spending(self) -> Spending:
        return total_spending(self.entries.values())

    @cached_property
    def sample_numbers(self) -> dict[int, int]:
        """Each model request's position among the task's requests, from 0, by attempt id."""
        return {number: place for place, number in enumerate(n for n, e in self.entries.items() if e.origin == "model")}

    def rank_of(self, attempt: AttemptSummary) -> str:
        """Returns the rank as text, with "=" in front if it is shared."""
        rank = self.ranks.get(attempt.id, 0)
        return f"={rank}" if self._rank_counts[rank] > 1 else str(rank or "")

    def place_of(self, attempt: AttemptSummary) -> str:
        if attempt.same_as:
            return f"copy of {attempt.same_as}"
        if self.winner and attempt.id == self.winner.id:
            return "winner"
        return "tie" if attempt.id in self.tied else "challenger" if attempt.id in self.challengers else ""

    def over_seed(self, attempt: AttemptSummary) -> float | None:
        return attempt.over(self.best_seed.time_us if self.best_seed else None)

    def source_of(self, attempt: AttemptSummary) -> AttemptSummary:
        return lineage.source_of(attempt, self.entries)

    def provenance(self, attempt: AttemptSummary) -> str:
        return lineage.provenance(attempt, self.entries)

    def cautions(self, attempt: AttemptSummary) -> list[str]:
        """Returns the caveats that every view must show beside the attempt's figures."""
        own = {
            "Tile": attempt.language == "tile",
            "recorded": self.source_of(attempt).recorded,
            "unconfirmed": attempt.time_us and not attempt.confirmed_in,
        }
        return [*(word for word, holds in own.items() if holds), *attempt.marks]


@dataclass(frozen=True)
class Leaderboard:
    folder: Path
    settings: Settings
    environment: Environment | None
    tasks: Mapping[str, TaskLeaderboard]
    shapes_json: Mapping[int, str] = field(default_factory=dict)
    """Each attempt's figures by shape as JSON text, if the reader was asked for them."""
    environment_changed: bool = False
    """Whether some attempts wait because their verdicts are from another environment."""
    workload: Workload | None = None
    """What `optimize` adds to a run. The leaderboard of one task has none, as the verdict depends on every winner."""

    @cached_property
    def model_verdict(self) -> ModelVerdict | None:
        """The whole model's verdict, if the run has one for its present winners."""
        if not self.workload:
            return None
        winners = {name: task.winner.id for name, task in self.tasks.items() if task.winner}
        return self.workload.standing_verdict(self.environment, winners)

    @cached_property
    def entries(self) -> list[AttemptSummary]:
        return sorted((found for task in self.tasks.values() for found in task.entries.values()), key=lambda a: a.id)

    @cached_property
    def spending(self) -> Spending:
        return total_spending(self.entries)
