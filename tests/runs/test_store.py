import contextlib
import sqlite3

import pytest
from pydantic import ValidationError
from samples import ENVIRONMENT, LEAKY, passed, run_with_seeds

from kernelkiln import InputError, Verdict, open_run
from kernelkiln.runs.storage.store import write_run


def test_the_ranking_holds_only_passes_fastest_first(tmp_path, without_gpu):
    wrong = Verdict(status="incorrect", reason="")
    part = open_run(run_with_seeds(tmp_path, without_gpu, LEAKY, passed(5), wrong, passed(2), passed(2))).task("leaky")
    assert [attempt.id for attempt in part.ranking] == [3, 4, 1]
    assert part.winner.speedup == pytest.approx(5)


def test_shapes_count_by_their_weights():
    first, second = passed(8).results[0], passed(1).results[0].model_copy(update={"weight": 2})
    verdict = Verdict(status="passed", reason="", environment=ENVIRONMENT, results=(first, second))
    assert (verdict.time_us, verdict.speedup) == pytest.approx((2, 5))


def test_a_refusal_cannot_hold_a_time_nor_a_pass_lack_one():
    with pytest.raises(ValidationError):
        Verdict(status="incorrect", reason="", environment=ENVIRONMENT, results=passed(1).results)
    with pytest.raises(ValidationError):
        Verdict(status="passed", reason="")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("PRAGMA user_version = 99", "format 99.*Upgrade"),
        ("PRAGMA application_id = 0", "not a kernelkiln run"),
        ("UPDATE verdicts SET record = '{'", "damaged"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, without_gpu, change, words):
    run_with_seeds(tmp_path, without_gpu, LEAKY, passed(1))
    with contextlib.closing(sqlite3.connect(tmp_path / "run.sqlite", isolation_level=None)) as database:
        database.execute(change)
    with pytest.raises(InputError, match=words):
        open_run(tmp_path)


def test_someone_elses_file_is_left_alone(tmp_path):
    (tmp_path / "run.sqlite").write_text("my notes " * 99)
    with pytest.raises(InputError, match="not a kernelkiln run"), write_run(tmp_path):
        pass
    assert (tmp_path / "run.sqlite").read_text() == "my notes " * 99
