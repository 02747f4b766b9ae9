import json
import os
import random
import re
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from fake_endpoint import Answer
from samples import CHECKOUT, kernel, reply_with, write_kernel
from scripted_pool import real, replies, write_tasks
from waiting import wait_for

import kernelkiln
from kernelkiln import SetupError
from kernelkiln.runs.storage.store import holds_a_run

TASKS, ATTEMPTS = 4, 20


def take_lines(file):
    lines = [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []
    file.unlink(missing_ok=True)
    return lines


@pytest.mark.slow
def test_a_run_killed_at_twenty_points_loses_and_repeats_nothing(endpoint, tmp_path):
    chance = random.Random(5)
    write_tasks(tmp_path / "tasks", **{f"t{n}": f"x.relu() + {n}" for n in range(TASKS)})
    endpoint.improvise = lambda _: replies(chance.choice(["incorrect", 50, 60, 70, 80]), tunable=True)[0]
    options = {"model": "m", "base_url": endpoint.url, "attempts": ATTEMPTS, "width": 2, "patience": 0}
    # The first lands while the file is being made.
    points = [5, *(chance.randrange(8, 42) for _ in range(19)), 0]
    command = [sys.executable, Path(__file__).with_name("killed_run.py"), tmp_path, json.dumps(options)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    before, growth = [], []
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": f"{CHECKOUT}:{CHECKOUT}/tests"}, **pipes) as driver:
        for point in points:
            asked = len(endpoint.requests)
            print(point, file=driver.stdin)
            assert int(driver.stdout.readline()) == (-signal.SIGKILL if point else 0)
            now = (
                {a.id: a for a in kernelkiln.open_run(tmp_path / "run").attempts}
                if holds_a_run(tmp_path / "run")
                else {}
            )

            for old in before:
                assert not old.reply or now[old.id].reply == old.reply
                assert not old.verdict or (now[old.id].status, now[old.id].time_us) == (old.status, old.time_us)
            for line in take_lines(tmp_path / "told"):
                if told := re.search(r"attempt (\d+).*: (passed|incorrect)", line):
                    assert now[int(told[1])].status == told[2]
            answered = {old.prompt.user for old in before if old.reply}
            assert answered.isdisjoint(request["messages"][1]["content"] for request in endpoint.requests[asked:])
            assert {old.kernel.digest for old in before if old.verdict}.isdisjoint(take_lines(tmp_path / "judged"))
            before = list(now.values())
            growth.append(sum(bool(attempt.reply) + bool(attempt.verdict) for attempt in before))

    assert len(set(growth)) > 10, "the kills fell all through the run"
    run = kernelkiln.open_run(tmp_path / "run")
    assert len({attempt.reply.text for attempt in run.attempts if attempt.reply}) == TASKS * ATTEMPTS
    assert len({attempt.kernel.digest for attempt in run.attempts}) == len(run.attempts)
    assert all(part.winner for part in run.tasks.values()) and not any(attempt.waiting for attempt in run.attempts)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)])
@pytest.mark.slow
def test_a_signal_keeps_the_reply_blames_no_kernel_and_leaves_no_worker(endpoint, leaky_file, tmp_path, number, status):
    endpoint.script(reply_with(kernel("time.sleep(600)")), Answer("", held=True))
    options = [
        "--out",
        tmp_path / "run",
        "--model",
        "m",
        "--base-url",
        endpoint.url,
        "--width",
        "2",
        "--timeout",
        "500",
    ]
    (scratch := tmp_path / "scratch").mkdir()
    with subprocess.Popen(
        [sys.executable, "-m", "kernelkiln", "run", leaky_file, *options],
        env=os.environ | {"TMPDIR": str(scratch), "CUDA_VISIBLE_DEVICES": ""},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a job in the background ignores it
    ) as command:
        wait_for(lambda: any(scratch.glob("*/*/scratch/model.py")))
        workers = psutil.Process(command.pid).children(recursive=True)
        for process in [*workers * (number == signal.SIGTERM), command]:  # as a job scheduler does
            process.send_signal(number)
        assert command.wait(60) == status
    wait_for(lambda: not any(worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE for worker in workers))
    assert len(workers) >= 2 and not any(scratch.glob("kernelkiln-*"))
    assert sorted(a.status for a in kernelkiln.open_run(tmp_path / "run").attempts) == ["needs_build", "needs_reply"]


def fill_the_disk(search, monkeypatch, pages):
    real()  # the scripted pool reads an old run, whose temporary copy would not fit either
    connect = sqlite3.connect

    def on_a_small_disk(*arguments, **options):
        database = connect(*arguments, **options)
        database.execute(f"PRAGMA max_page_count = {pages}")
        return database

    with monkeypatch.context() as patch, pytest.raises(SetupError, match="disk is full"):
        patch.setattr(sqlite3, "connect", on_a_small_disk)
        search(attempts=8, patience=0)


def test_a_disk_too_full_to_start_a_run_costs_no_reply(search, endpoint, monkeypatch):
    endpoint.improvise = lambda _: replies(50)[0]
    fill_the_disk(search, monkeypatch, pages=8)
    assert not endpoint.requests
    assert len(search(attempts=2, patience=0).attempts) == len(endpoint.requests) == 2


@pytest.mark.parametrize("pages", [22, 30, 40])
def test_a_full_disk_stops_the_run_whole(search, endpoint, tmp_path, monkeypatch, pages):
    endpoint.improvise = lambda _: replies(50)[0]
    fill_the_disk(search, monkeypatch, pages)
    stored = [attempt.reply for attempt in kernelkiln.open_run(tmp_path / "run").attempts if attempt.reply]
    asked = len(endpoint.requests)
    assert [attempt.reply for attempt in search().attempts[: len(stored)]] == stored
    assert len(endpoint.requests) - asked == 8 - len(stored) and asked <= len(stored) + 1


def test_a_reader_works_at_every_step_of_a_run(machine, endpoint, leaky_file, tmp_path):
    endpoint.script(reply_with(kernel()))
    seen, folder = [], tmp_path / "run"

    def read(_):
        seen.append([attempt.status for attempt in kernelkiln.open_run(folder).attempts])

    seed = write_kernel(tmp_path / "seed", kernel("return ("))
    kernelkiln.run(leaky_file, folder, model="m", base_url=endpoint.url, attempts=1, seeds=seed, progress=read)
    assert ["compile_error", "needs_reply"] in seen and seen[-1] == ["compile_error", "needs_gpu"]
