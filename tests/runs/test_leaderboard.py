import contextlib
import json
import sqlite3
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from staged_runs import ENVIRONMENT, mixed_run, refused, staged, timed, won

from kernelkiln import InputError, open_run
from kernelkiln.records import Attempt
from kernelkiln.runs import lineage, ranking
from kernelkiln.runs.attempt_summary import AttemptSummary, shapes_data
from kernelkiln.runs.failure_causes import MAX_CAUSE, cause_of, failures
from kernelkiln.runs.leaderboard import TaskLeaderboard
from kernelkiln.runs.storage.reader import Reader, open_leaderboard
from kernelkiln.runs.storage.store import Store, write_run
from kernelkiln.runs.totals import Totals

ELSEWHERE = ENVIRONMENT.model_copy(update={"torch": "3"})


def summary(number, verdict=None, **fields):
    return AttemptSummary.of(Attempt(id=number, task="t", origin="model", verdict=verdict, **fields))


def leaderboard_of(*verdicts):
    return TaskLeaderboard("t", None, None, {n: summary(n, verdict) for n, verdict in enumerate(verdicts, start=1)})


def change(builder, kind, pick):
    numbers = sorted(builder.store.requests())
    number = numbers[pick % len(numbers)] if numbers else builder.attempt("t")
    verdicts = [timed(pick + 1), won(pick + 1), refused(), timed(pick + 1, ELSEWHERE), refused(environment=None)]
    match kind:
        case "add":
            builder.attempt(f"t{pick % 2}")
        case "copy":
            original = builder.store.attempt(number)
            builder.attempt(original.task, same_as=original.same_as or number)
        case "judge":
            builder.store.add_verdict(number, verdicts[pick % len(verdicts)])
        case "edit":
            builder.store.update_attempt(number, idea=f"Idea {pick}.")
        case "move":
            builder.store.set_environment([ENVIRONMENT, ELSEWHERE][pick % 2])
        case "fail":
            with contextlib.suppress(KeyError), builder.store.transaction():
                builder.attempt("lost", timed(1))
                raise KeyError


@given(st.lists(st.tuples(st.sampled_from(["add", "copy", "judge", "edit", "move", "fail"]), st.integers(0, 20))))
def test_summaries_agree_with_the_whole_records_after_any_writes(changes):
    with tempfile.TemporaryDirectory() as name:
        with staged(folder := Path(name)) as builder:
            builder.store._connection.db.execute("PRAGMA synchronous = OFF")
            for kind, pick in changes:
                change(builder, kind, pick)
        attempts = open_run(folder).attempts
        with Reader(folder) as reader:
            reader.attempt = None  # so that no summary can be worked out in place of a stored one
            board = reader.leaderboard(shapes=True)
    assert board.entries == list(map(AttemptSummary.of, attempts))
    assert board.shapes_json == {found.id: json.dumps(shapes_data(found.verdict)) for found in attempts}


def test_summaries_of_another_version_are_ignored_and_a_writer_replaces_them(tmp_path, monkeypatch):
    before = open_leaderboard(mixed_run(tmp_path))
    with contextlib.closing(sqlite3.connect(tmp_path / "run.sqlite", isolation_level=None)) as database:
        database.execute("UPDATE entries SET version = 0, record = '{}' WHERE attempt % 2")
    assert open_leaderboard(tmp_path) == before
    with write_run(tmp_path):
        pass
    monkeypatch.setattr(Store, "attempt", None)
    assert open_leaderboard(tmp_path) == before


def test_a_damaged_summary_says_so(tmp_path):
    with contextlib.closing(sqlite3.connect(mixed_run(tmp_path) / "run.sqlite", isolation_level=None)) as database:
        database.execute("UPDATE entries SET record = '{'")
    with pytest.raises(InputError, match="damaged"):
        open_leaderboard(tmp_path)


@pytest.mark.parametrize(
    "forged",
    [
        "json_set(record, '$.task', 'other')",
        "json_set(record, '$.id', 99)",
        "json_remove(record, '$.interval_us')",
        "json_set(record, '$.speedup', -1)",
        "json_set(record, '$.parent', 3)",
        "json_set(record, '$.shapes_us', json('[1, 2]'))",
    ],
)
def test_a_forged_summary_gives_a_message_and_no_traceback(tmp_path, forged):
    with contextlib.closing(sqlite3.connect(mixed_run(tmp_path) / "run.sqlite", isolation_level=None)) as database:
        database.execute(f"UPDATE entries SET record = {forged} WHERE attempt = 3")
    with pytest.raises(InputError, match="is damaged"), Reader(tmp_path) as reader:
        leaderboard = reader.leaderboard().tasks["fast"]
        ranking.by_shape(leaderboard.winner, leaderboard.ranking)
        assert 3 in [branch.entry.id for branch in lineage.walk(leaderboard.entries.values())]


def test_a_rank_is_shared_only_where_intervals_overlap():
    leaderboard = leaderboard_of(timed(100), won(101), timed(102), timed(110), timed(111), timed(130), refused())
    assert [
        (found.id, leaderboard.rank_of(found), leaderboard.place_of(found)) for found in leaderboard.best_first
    ] == [
        (2, "=1", "winner"),
        (1, "=1", "tie"),
        (3, "=1", "tie"),
        (4, "=4", ""),
        (5, "=4", ""),
        (6, "6", ""),
        (7, "", ""),
    ]


@given(st.lists(st.floats(90, 110), min_size=1, max_size=20))
def test_each_kernel_ties_with_the_first_of_its_rank_and_not_with_the_one_before(times_us):
    leaderboard = leaderboard_of(*map(timed, times_us))
    heads = {}
    for place, found in enumerate(leaderboard.best_first, start=1):
        if (rank := leaderboard.ranks[found.id]) not in heads:
            assert rank == place and not (heads and ranking.ties(found, heads[max(heads)]))
        assert ranking.ties(found, heads.setdefault(rank, found))


def test_totals_count_failed_tasks_and_only_winners(tmp_path):
    totals = Totals.of(open_leaderboard(mixed_run(tmp_path)))
    assert (totals.tasks, totals.tasks_with_winner, totals.seed_winners, totals.waiting) == (5, 2, 1, 2)
    assert (totals.replies_passed, totals.replies_judged, totals.correctness_rate) == (4, 8, 0.5)
    assert (totals.geomean, totals.geomean_of_winners) == pytest.approx((4**0.2, 2))
    assert list(totals.share_above.values()) == [0.2] * 5 + [0]


def test_a_winner_that_ties_with_pytorch_is_not_above_it(tmp_path):
    with staged(tmp_path) as builder:
        builder.attempt("t", won(9.9))
    totals = Totals.of(open_leaderboard(tmp_path))
    assert totals.geomean > 1 and totals.share_above["1"] == 0


def test_without_a_gpu_there_is_no_rate_to_give(tmp_path):
    with staged(tmp_path, None) as builder:
        builder.attempt("t", refused("compile_error", environment=None))
    totals = Totals.of(open_leaderboard(tmp_path))
    assert (totals.correctness_rate, totals.geomean, totals.replies_judged) == (None, None, 1)


def test_what_was_tuned_from_a_recorded_reply_is_marked_recorded(tmp_path):
    with staged(tmp_path) as builder:
        builder.attempt("t", won(4), "tuned", parent=builder.attempt("t", timed(5), source="recorded"))
    leaderboard = open_leaderboard(tmp_path).tasks["t"]
    assert [leaderboard.cautions(found) for found in leaderboard.best_first] == [
        ["recorded"],
        ["recorded", "unconfirmed"],
    ]


@pytest.mark.parametrize(
    ("status", "reason", "cause"),
    [
        (
            "compile_error",
            'x\nkernel.cu(31): error: identifier "a" is undefined\n  a = 1;',
            "identifier … is undefined",
        ),
        (
            "incorrect",
            "At shape large, on inputs scaled by 0.01: The output is wrong in 3 of 64 values, from index [0, 1] to [3]",
            "The output is wrong in … of … values",
        ),
        ("incorrect", "At shape a: The output is wrong: got 1e-05, expected -2.5.", "The output is wrong"),
        ("timeout", "It did not finish within 0.5 s.", "It did not finish within … s"),
        ("rejected", "It needs float32. More follows.", "It needs float32"),
        (
            "rejected",
            "compute-sanitizer's racecheck found a fault:\nRace",
            "compute-sanitizer's racecheck found a fault",
        ),
        ("crashed", "", "No reason given"),
    ],
)
def test_a_cause_drops_what_varies(status, reason, cause):
    assert cause_of(summary(1, refused(status, reason))) == cause


@given(st.lists(st.text(max_size=300), max_size=6))
def test_every_failure_has_one_short_cause(reasons):
    groups = failures([*(summary(n, refused(reason=why)) for n, why in enumerate(reasons)), summary(99, timed(1))])
    causes = [cause for group in groups for cause in group.causes]
    assert sorted(found.id for cause in causes for found in cause.attempts) == list(range(len(reasons)))
    assert all(0 < len(cause.words) <= MAX_CAUSE and "\n" not in cause.words for cause in causes)


def test_a_chain_of_any_length_can_be_walked():
    chain = {
        n: AttemptSummary(id=n, task="t", origin="model", status="", label="", parent=n - 1 or None)
        for n in range(1, 3001)
    }
    assert [branch.depth for branch in lineage.walk(chain.values())] == list(range(3000))
    assert lineage.ancestry(chain[3000], chain) == set(chain)
