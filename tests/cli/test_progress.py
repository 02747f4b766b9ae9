import contextlib
import os
import pty
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from fake_endpoint import Answer, Stream, chunk
from hypothesis import given
from hypothesis import strategies as st
from scripted_pool import replies, write_tasks
from staged_runs import WORDS

from kernelkiln.cli.progress import PipedProgress, duration, progress_display
from kernelkiln.pipeline.budget import Charge
from kernelkiln.pipeline.status import RunStatus, TaskStatus, seconds_left


def task(name="relu", **fields):
    figures = {"replies": 2, "wanted": 6, "speedup": 1.5, "share_of_limit": 0.8, "is_confirmed": False}
    state = {"spent": Charge(2, 900, 0.5), "waits_for": "the model", "is_active": True, "seconds_left": 240}
    return TaskStatus(name, **figures | state | fields)


def status(*tasks, seconds=120, **fields):
    return RunStatus(list(tasks), Charge(2, 900, 0.5), False, False, seconds, 240, False)._replace(**fields)


@pytest.fixture
def seen(monkeypatch):
    monkeypatch.setattr("kernelkiln.pipeline.status.REPORT_SECONDS", 0)
    return []


def test_a_run_reports_each_tasks_best_spend_wait_and_time_left(search, endpoint, seen):
    endpoint.script(*replies("incorrect", 50, 20))
    run = search(attempts=3, prices={"input": 1000, "output": 1000}, watch=seen.append)
    states = [found.tasks[0] for found in seen]
    assert {"its preparation", "the model", "a verdict", "confirmation"} <= {state.waits_for for state in states}
    assert {state.speedup and round(state.speedup, 2) for state in states} == {None, 2, 5}
    assert all((state.seconds_left is not None) == (0 < state.replies < 3) for state in states)
    assert not next(state for state in states if state.speedup).is_confirmed
    last = states[-1]
    assert (last.replies, last.wanted, last.is_confirmed, last.waits_for) == (3, 3, True, "nothing: done")
    assert (last.share_of_limit, last.spent.money) == pytest.approx((0.5, run.spending.money))


def test_a_budget_shortens_the_time_left(search, endpoint, seen):
    endpoint.script(*replies(50, 40))
    search(attempts=100_000, budget={"attempts": 2}, watch=seen.append)
    halfway = [found for found in seen if found.spent.attempts == 1 and found.seconds_left]
    assert halfway and all(found.seconds_left <= found.seconds * 1.001 for found in halfway)
    assert seen[-1].tasks[0].waits_for == "nothing: the budget of 2 attempts is used"


def test_tasks_say_when_they_wait_for_their_turn_or_a_batch(search, endpoint, seen, tmp_path):
    tasks = write_tasks(tmp_path / "two", first="x + 1", second="x + 2")
    search(tasks, model=None, batch=True, watch=seen.append)
    assert [found.waits_for for found in seen[0].tasks] == ["its preparation", "its turn"]
    assert [(found.waits_for, found.is_active) for found in seen[-1].tasks] == [("batch results", False)] * 2


@given(st.integers(0, 99), st.integers(0, 99), st.floats(0.1, 1e5), st.floats(0, 1e5))
def test_time_left_goes_by_the_pace_and_never_passes_a_limit(left, done, seconds, limit):
    found = seconds_left(left, done, seconds, limit)
    assert found == (pytest.approx(min(limit, seconds / done * left)) if left and done else None)


def test_durations():
    assert list(map(duration, (0.2, 89, 150, 3590, 7500))) == ["0 s", "89 s", "2 min", "1 h 00 min", "2 h 05 min"]


def test_a_pipe_gets_plain_lines_once_a_minute_for_what_changed(capsys):
    log = PipedProgress()
    log.watch(status(task(), seconds=1))
    log.watch(status(task(), seconds=70))
    log.watch(status(task(seconds_left=200), seconds=140))
    assert capsys.readouterr().err.splitlines() == [
        "relu: replies 2/6; best 1.50x unconfirmed; of limit 80%; spent 0.50; left ~4 min; waits for the model",
        "1 of 1 task at work; spent 0.50; 70 s so far; about 4 min left",
    ]
    log.watch(status(task(replies=3), seconds=210, is_recorded=True))
    assert re.fullmatch(r"relu: replies 3/6.*\n.*recorded replies.*\n", capsys.readouterr().err)
    log.watch(status(task(replies=6), seconds=280, is_last=True))
    assert not capsys.readouterr().err, "the closing summary follows at once"


def test_a_run_reports_a_reply_while_it_arrives(search, endpoint, seen):
    def watch(found):
        seen.append(found.tasks[0].streamed_tokens)
        if seen[-1]:
            go_on.set()

    go_on = threading.Event()
    endpoint.script(Answer(Stream([chunk("x" * 300), go_on, chunk("y", "stop")])))
    search(attempts=1, watch=watch)
    assert 100 in seen and seen[-1] == 0


def test_both_displays_show_a_reply_that_is_arriving(capsys, monkeypatch):
    log = PipedProgress()
    for seconds, tokens in ((70, 1200), (140, 2400)):
        log.watch(status(task(streamed_tokens=tokens), seconds=seconds))
    assert re.findall(r"the model \(~(\S+) tokens so far\)", capsys.readouterr().err) == ["1,200", "2,400"]
    assert "receiving ~1,200 tokens" in on_a_terminal(monkeypatch, status(task(streamed_tokens=1200)), 80)


def on_a_terminal(monkeypatch, found, columns):
    def read_all():
        chunks = []
        with contextlib.suppress(OSError), os.fdopen(screen, "rb", buffering=0) as source:
            while piece := source.read(4096):
                chunks.append(piece)
        return b"".join(chunks).decode()

    screen, device = pty.openpty()
    for name, value in {"TERM": "xterm", "COLUMNS": str(columns), "LINES": "20"}.items():
        monkeypatch.setenv(name, value)
    with ThreadPoolExecutor(1) as threads:
        reading = threads.submit(read_all)
        with os.fdopen(device, "w", encoding="utf-8") as terminal, monkeypatch.context() as patch:
            patch.setattr(sys, "stderr", terminal)
            with progress_display() as display:
                display.tell(WORDS)
                display.watch(found)
        return reading.result()


def test_a_terminal_gets_a_table_that_fits_and_obeys_no_text(monkeypatch):
    idle = [task(f"idle{n}", is_active=False, waits_for="nothing: done") for n in range(50)]
    text = on_a_terminal(monkeypatch, status(*idle, task("[red]\x1b[2J")), 110)
    assert "\x1b[2J" not in text and "[bold]\\x1b[2J" in text
    assert re.search(r"\[red]\\x1b\[2J +2/6 +1.50x\* +80% +0.50 +~4 min +the model", text)
    assert "and 44 more tasks" in text and "1 of 51 tasks at work" in text and "* unconfirmed" in text


def test_eighty_columns_tell_long_names_apart_and_say_what_each_waits_for(monkeypatch):
    spent = Charge(2, 123_456, 0)
    tasks = [task(f"12_Matmul_with_diagonal_matrices_{end}", spent=spent) for end in ("left", "right")]
    text = on_a_terminal(monkeypatch, status(*tasks, spent=spent), 80)
    assert re.findall(r"12_Matm…(\w+) .* 123,456 .* the model", text)[:2] == ["s_left", "_right"]
