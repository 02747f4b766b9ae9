import contextlib
import json
import shutil
import sqlite3

import pytest
from pydantic import ValidationError
from samples import CHECKOUT, ENVIRONMENT, LEAKY, passed, run_with_seeds

from kernelkiln import InputError, Verdict, open_run
from kernelkiln.runs.attempt_summary import ENTRY_VERSION, AttemptSummary
from kernelkiln.runs.storage.reader import open_board
from kernelkiln.runs.storage.store import Store, write_run
from kernelkiln.runs.views.shapes import shapes_data

FORMAT_5, FORMAT_6 = (CHECKOUT / f"tests/data/format-{number}.sqlite" for number in (5, 6))


def test_a_run_in_format_1_opens_whole():
    run = open_run(CHECKOUT / "tests/data/format-1.sqlite")
    assert run.environment.gpu.name == "NVIDIA H200"
    assert list(run.tasks) == ["huber", "log_weighted_sum_exp", "softmax"]
    assert [attempt.origin for attempt in run.attempts] == ["seed"] * 3 + ["model"] * 18
    assert all(attempt.kernel and attempt.verdict for attempt in run.attempts)
    assert all(attempt.prompt and attempt.reply for attempt in run.attempts[3:])
    assert (run.attempt(10).parent, run.attempt(10).intent) == (5, "speed_up")
    assert run.attempt(5).time_us == pytest.approx(43.48, abs=0.01)
    assert run.tasks["huber"].baselines.shapes["large"].timings["eager"].median_us == pytest.approx(257.6, abs=0.01)


def test_a_run_in_format_2_opens_whole():
    run = open_run(CHECKOUT / "tests/data/format-2.sqlite")
    part = run.task("softmax")
    assert [(attempt.origin, attempt.status) for attempt in run.attempts] == [
        ("seed", "needs_gpu"),
        ("model", "needs_gpu"),
        ("model", "needs_gpu"),
    ]
    assert all(attempt.prompt and attempt.reply and attempt.kernel for attempt in run.attempts[1:])
    assert list(part.facts.shapes) == ["large", "small", "ragged", "tiny"] and not part.task.backward


def test_a_run_in_format_3_opens_whole():
    run = open_run(CHECKOUT / "tests/data/format-3.sqlite")
    assert [(attempt.origin, attempt.status) for attempt in run.attempts] == [("seed", "passed"), ("model", "passed")]
    assert run.attempt(2).prompt and run.attempt(2).reply and run.attempt(2).time_us == pytest.approx(54.41, abs=0.01)


def test_a_run_in_format_4_opens_whole():
    with Store(CHECKOUT / "tests/data/format-4.sqlite") as store:
        run = store.read()
        (cubins,) = store.cubins(attempt.kernel for attempt in run.attempts)
    found = [(attempt.origin, attempt.language) for attempt in run.attempts]
    assert found == [("seed", "cuda"), ("seed", "tile"), ("model", "tile")] and run.settings.language == "tile"
    starts = [content[:4] for path, content in cubins.files.items() if path.endswith(".cubin")]
    assert set(starts) == {b"\x7fELF"} and len(cubins.files) == 2 * len(starts)


def test_a_run_in_format_5_opens_whole():
    """Its verdicts and scores are scripted."""
    run = open_run(FORMAT_5)
    assert [part.problem for part in run.tasks.values()] == [(1, 3), (1, 12), (1, 20), (2, 3)]
    assert [attempt.kernelbench and attempt.kernelbench.speedup for attempt in run.attempts[:4]] == [
        10,
        1.25,
        None,
        0.8,
    ]
    assert run.settings.protocol == "kernelbench" and all(attempt.prompt and attempt.reply for attempt in run.attempts)


def test_a_run_in_format_6_opens_whole():
    """A CPU stood in for its GPU, and the sanitizer's finding is scripted."""
    part = open_run(FORMAT_6).task("made")
    assert [attempt.status for attempt in part.attempts] == ["passed", "passed", "incorrect", "rejected", "rejected"]
    assert list(part.facts.shapes["default"].writes) == ["x", "self.total"] and part.task.domains == {"x": "finite"}
    assert "no CUDA graph" in part.attempts[1].verdict.marks and "that of attempt 4" in part.attempts[4].reason


def test_a_run_in_format_7_opens_whole():
    """Its replies are scripted: one from a server whose first stream broke off, and one from a command."""
    run = open_run(CHECKOUT / "tests/data/format-7.sqlite")
    streamed, printed = (attempt.reply for attempt in run.attempts)
    assert (len(streamed.broken_tries), streamed.cache_write_tokens, printed.source) == (1, 4, "command")
    assert (run.settings.destination.kind, run.settings.idle_minutes, run.settings.gpu) == ("server", 5, "8.6")
    assert [attempt.verdict.built_for for attempt in run.attempts] == [(8, 6)] * 2


def test_stored_entries_are_what_this_version_works_out():
    """If this fails, raise ENTRY_VERSION, and read the entries of a new sample here."""
    with contextlib.closing(sqlite3.connect(FORMAT_6)) as database:
        rows = database.execute("SELECT version, record, shapes FROM entries ORDER BY attempt").fetchall()
    for (version, record, shapes), attempt in zip(rows, open_run(FORMAT_6).attempts, strict=True):
        fresh = (
            AttemptSummary.of(attempt).model_dump_json(exclude_defaults=True),
            json.dumps(shapes_data(attempt.verdict)),
        )
        assert version == ENTRY_VERSION
        assert list(map(rounded, (record, shapes))) == list(map(rounded, fresh))


def rounded(text):
    return json.loads(text, parse_float=lambda digits: f"{float(digits):.9g}")


@pytest.mark.parametrize("number", [1, 2, 3, 4, 5, 6])
def test_a_writer_migrates_an_earlier_format_and_loses_nothing(tmp_path, number):
    def layout(folder):
        with contextlib.closing(sqlite3.connect(folder / "run.sqlite")) as database:
            names = sorted(database.execute("SELECT name FROM sqlite_master"))
            columns = [database.execute(f"PRAGMA table_info({name})").fetchall() for (name,) in names]
            return names, columns, database.execute("PRAGMA user_version").fetchone()

    file = shutil.copy(CHECKOUT / f"tests/data/format-{number}.sqlite", tmp_path / "run.sqlite")
    stored, before, board = file.read_bytes(), open_run(tmp_path), open_board(tmp_path)
    assert file.read_bytes() == stored, "a reader changes nothing"
    with write_run(tmp_path), write_run(tmp_path / "new"):
        pass
    assert open_run(tmp_path) == before and open_board(tmp_path) == board
    assert len(board.entries) == len(before.attempts)
    assert layout(tmp_path) == layout(tmp_path / "new")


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
