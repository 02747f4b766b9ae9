import pytest
from staged_runs import ENVIRONMENT, refused, staged, timed, won

from kernelkiln.runs.comparison import compare
from kernelkiln.runs.storage.reader import Reader
from kernelkiln.runs.views.text_report import comparison_text


def compared(first, second):
    with Reader(first) as ours, Reader(second) as theirs:
        return compare(ours, theirs)


def outcomes(comparison):
    return {match.task: (match.outcome, match.why or round(match.speedup, 2)) for match in comparison.matches}


@pytest.fixture
def runs(tmp_path):
    with staged(tmp_path / "a") as a, staged(tmp_path / "b") as b:
        a.task("changed", dtype="float16")
        a.task("near", description="Other words.")
        ours = {"changed": won(1), "near": won(100), "ahead": won(4), "behind": timed(8), "lost": refused()}
        theirs = {"changed": won(2), "near": won(101), "ahead": won(6), "behind": won(4), "lost": won(1), "new": won(1)}
        for builder, verdicts in ((a, ours), (b, theirs)):
            for name, verdict in verdicts.items():
                builder.attempt(name, verdict)
    return tmp_path / "a", tmp_path / "b"


def test_each_task_is_faster_slower_the_same_or_unclear(runs):
    assert outcomes(compared(*runs)) == {
        "changed": ("unclear", "the tasks differ in dtype"),
        "near": ("same", 1.01),
        "ahead": ("faster", 1.5),
        "behind": ("slower", 0.5),
        "lost": ("unclear", "nothing passed in A"),
        "new": ("unclear", "only in B"),
    }
    assert outcomes(compared(*reversed(runs)))["behind"] == ("faster", 2)


def test_the_text_gives_no_ratio_for_a_tie_and_marks_what_is_unconfirmed(runs):
    lines = {line.split()[0]: line for line in comparison_text(compared(*runs)).splitlines() if line}
    assert lines["near"].split()[1:3] == ["same", "2"] and lines["ahead"].split()[1:3] == ["faster", "1.50x"]
    assert "has not won yet, unconfirmed" in lines["behind"]


def test_times_from_unlike_environments_are_not_compared(runs, tmp_path):
    elsewhere = ENVIRONMENT.model_copy(update={"torch": "3"})
    with staged(tmp_path / "c", elsewhere) as builder:
        builder.attempt("ahead", won(40, environment=elsewhere))
    assert outcomes(compared(runs[0], tmp_path / "c"))["ahead"] == ("unclear", "the environments differ in torch")
