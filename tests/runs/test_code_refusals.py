"""A refusal counts against every attempt that holds the faulty code."""

import contextlib
import sqlite3

import pytest
from exported import won
from samples import CHECKOUT, ENVIRONMENT, LEAKY, LEAKY_CUDA, TUNED_RUN, kernel

from kernelkiln import Verdict, open_run
from kernelkiln.runs.storage.queries import INHERITABLE
from kernelkiln.runs.storage.reader import open_leaderboard
from kernelkiln.runs.storage.store import write_run
from kernelkiln.runs.views.run_summary import footnotes

HERE = won(LEAKY).environment
# Tuned from the first; another launcher; other comments; other device code.
RELATIVES = [
    ("seed", {"kernel": kernel()}),
    ("tuned", {"kernel": kernel("return x  # tuned"), "parent": 1}),
    ("model", {"kernel": kernel("return x + 0"), "parent": 1}),
    ("model", {"kernel": kernel(cuda=f"// Another comment.\n{LEAKY_CUDA}")}),
    ("model", {"kernel": kernel(cuda=LEAKY_CUDA + "__global__ void other() {}")}),
]


def finding(tool):
    return Verdict(status="rejected", reason="In any words.", code=tool, environment=HERE)


def run_with(folder, number, refusal):
    with write_run(folder) as store:
        store.set_environment(HERE)
        store.put_task(LEAKY)
        for origin, columns in RELATIVES:
            store.add_verdict(store.add_attempt("leaky", origin, **columns), won(LEAKY))
        store.add_verdict(number, refusal)
    return folder


def refused(folder):
    found = [attempt.id for attempt in open_run(folder).attempts if attempt.failed]
    assert found == [entry.id for entry in open_leaderboard(folder).entries if entry.failed]
    return found


@pytest.mark.parametrize(
    ("number", "refusal", "expected"),
    [
        (1, finding("racecheck"), [1, 2, 3, 4]),
        (2, finding("synccheck"), [1, 2, 3, 4]),
        (1, finding("initcheck"), [1, 2, 4]),
        (2, finding("memcheck"), [1, 2]),
        (1, Verdict(status="incorrect", reason="", environment=HERE), [1, 2]),
        (2, Verdict(status="incorrect", reason="", environment=HERE), [2]),
        (1, Verdict(status="timeout", reason="", environment=HERE), [1]),
    ],
)
def test_which_attempts_inherit_a_refusal(tmp_path, number, refusal, expected):
    assert refused(run_with(tmp_path, number, refusal)) == expected


def test_only_the_code_makes_a_refusal_a_finding(tmp_path):
    worded = Verdict(status="rejected", reason="compute-sanitizer's racecheck found a fault", environment=HERE)
    assert refused(run_with(tmp_path, 1, worded)) == [1]


def test_a_finding_holds_on_another_gpu(tmp_path):
    with write_run(run_with(tmp_path, 1, finding("racecheck"))) as store:
        store.set_environment(HERE.model_copy(update={"torch": "newer"}))
    assert refused(tmp_path) == [1, 2, 3, 4] and open_run(tmp_path).attempt(5).waiting


@pytest.mark.parametrize(("judge", "expected"), [(HERE.judge + 1, [5]), (HERE.judge - 1, [])])
def test_a_later_judges_refusal_counts_against_an_earlier_ones_pass(tmp_path, judge, expected):
    refusal = Verdict(status="incorrect", reason="", environment=ENVIRONMENT.model_copy(update={"judge": judge}))
    assert refused(run_with(tmp_path, 5, refusal)) == expected


def test_the_committed_run_shows_it():
    entries = {entry.id: entry for entry in open_leaderboard(TUNED_RUN).entries}
    for number, other in ((104, 85), (87, 102)):
        assert (entries[number].status, entries[number].speedup) == ("rejected", None)
        assert entries[number].reason.startswith(f"Its kernel.cu is that of attempt {other}, which was refused.")
        assert entries[number].inherited_from == other


def test_an_older_judges_verdicts_are_marked(tmp_path):
    older, present = (
        open_leaderboard(CHECKOUT / "tests/data/format-5.sqlite"),
        open_leaderboard(run_with(tmp_path, 5, won(LEAKY))),
    )
    assert "older judge" in older.tasks["3_Relu"].winner.marks and "version 2 of the judge" in " ".join(
        footnotes(older)
    )
    assert not present.tasks["leaky"].winner.marks and "judge" not in " ".join(footnotes(present))


def test_refusals_are_found_without_reading_every_verdict(tmp_path):
    with contextlib.closing(sqlite3.connect(run_with(tmp_path, 1, finding("racecheck")) / "run.sqlite")) as database:
        assert "USING INDEX refusals" in str(
            database.execute(f"EXPLAIN QUERY PLAN {INHERITABLE}", ["leaky"] * 2).fetchall()
        )
