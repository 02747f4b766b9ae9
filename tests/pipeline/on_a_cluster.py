"""test_cluster.py runs these, in a network namespace."""

import contextlib
import math
import signal
import sqlite3
import threading
from collections import Counter

import pytest
import ray_cluster
from ray_cluster import ADDRESS, wait_for
from samples import ENVIRONMENT, LEAKY, LEAKY_SOURCE, reply_with, stand_in_kernel
from scripted_actors import ScriptedBuildActor, ScriptedGpuActor
from scripted_pool import outcome, real
from stand_in_actors import WatchedBuildActor, WatchedGpuActor, read_journal, write_journal

import kernelkiln
from kernelkiln import SetupError
from kernelkiln.evaluator.service import jobs
from kernelkiln.evaluator.service.cluster import pool, supervisor


@pytest.fixture(autouse=True)
def cluster():
    with ray_cluster.cluster() as started:
        yield started


def use(monkeypatch, gpu_actor, build_actor):
    monkeypatch.setattr(pool, "GpuActor", gpu_actor)
    monkeypatch.setattr(pool, "BuildActor", build_actor)


def test_a_killed_node(cluster, endpoint, tmp_path, monkeypatch, capsys):
    use(monkeypatch, WatchedGpuActor, WatchedBuildActor)
    (journal := tmp_path / "journal").touch()
    (own := tmp_path / "own").mkdir()
    (own / "leaky.py").write_text("from helpers import SLOPE\n" + LEAKY_SOURCE.replace("0.1", "SLOPE"))
    (own / "helpers.py").write_text("import os\nSLOPE = float(open(os.path.dirname(__file__) + '/slope.txt').read())")
    (own / "slope.txt").write_text("0.1")
    monkeypatch.setenv("JOURNAL", str(journal))
    monkeypatch.setenv("NODE", "test")
    cluster.start("head")
    cluster.start("doomed", hidden=own)
    slopes = ["0.1", "0.2", "1 / 10", "0.3", "2 / 20", "0.4", "3 / 30"]
    kernels = [stand_in_kernel(f"return x.maximum({slope} * x)") for slope in slopes]
    kernels.append(
        kernels[0].model_copy(
            update={"files": kernels[0].files | {"kernel.cu": "__global__ void idle() { unknown(); }\n"}}
        )
    )
    expected = dict(
        zip((k.digest for k in kernels), [*["passed", "incorrect"] * 3, "passed", "compile_error"], strict=True)
    )
    endpoint.script(*map(reply_with, kernels))

    def kill():
        wait_for(lambda: {"holds a job", "holds a build"} <= {line[1] for line in read_journal(journal)})
        cluster.kill("doomed")
        write_journal("killed")

    threading.Thread(target=kill, daemon=True).start()
    notes = []
    options = {"model": "m", "base_url": endpoint.url, "attempts": len(kernels), "protocol": "kernelbench"}
    run = kernelkiln.run(own / "leaky.py", own / "run", ray=ADDRESS, max_minutes=10, progress=notes.append, **options)

    assert {attempt.kernel.digest: attempt.status for attempt in run.attempts} == expected
    # The task's own inputs are never negative, so KernelBench's rules take any slope.
    assert all(attempt.kernelbench.correct or attempt.status == "compile_error" for attempt in run.attempts)
    assert len(endpoint.requests) == len(kernels) and run.task("leaky").winner.verdict.confirmed_in
    lines = read_journal(journal)
    finished = Counter(line[2:] for line in lines if line[1] == "finished")
    assert all(finished[kind, digest] == 1 for kind in ("evaluate", "score") for digest in expected)
    (held,) = [line[2:] for line in lines if line[1] == "holds a job"]
    assert ("head", "finished", *held) in lines and any(line[:2] == ("doomed", "finished") for line in lines)
    assert not any(line[1] == "built by a GPU actor" for line in lines)
    with contextlib.closing(sqlite3.connect(own / "run/run.sqlite")) as database:
        stored = database.execute("SELECT attempt, count(*) FROM verdicts GROUP BY attempt").fetchall()
    assert all(count == 1 for number, count in stored if run.attempt(number).status != "passed")
    assert all(text in "\n".join(notes) for text in ("judges 2 at once", "was lost during a job")), notes
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL and not capsys.readouterr().out


def test_nodes_that_differ_join_and_fail(cluster, monkeypatch):
    def verdict_of(stated):
        job = jobs.Evaluate(task=LEAKY, facts=real().facts, timeout=1, kernel=outcome(stated), baselines=None)
        return working.submit(job).result(120)

    def has_said(text):
        return any(text in note for note in working.machine.notes)

    use(monkeypatch, ScriptedGpuActor, ScriptedBuildActor)
    monkeypatch.setattr(supervisor, "RESTART_SECONDS", 0)
    cluster.start("head", cpus=0, gpus=0)
    cluster.start("pair", gpus=2)
    cluster.start("unlike", RELEASE="3")
    with pool.RayPool(ADDRESS, ENVIRONMENT.gpu, math.inf) as working:
        wait_for(lambda: has_said("It is unlike") and has_said("Its compilers"))
        assert (working.machine.slots, working.machine.environment.torch) == (2, "2")

        assert verdict_of("fatal").reason.startswith("3 of the cluster's GPU actors were lost")
        assert verdict_of(50).verdicts[0].status == "passed"

        cluster.start("outdated", cpus=0, CODE="another")
        cluster.start("late", cpus=0)
        wait_for(lambda: has_said("Its kernelkiln differs") and working.machine.slots >= 2)
        cluster.kill("pair")
        wait_for(lambda: has_said("has left") and working.machine.slots == 1)
        assert verdict_of(60).verdicts[0].status == "passed", "with no build actor left"

        monkeypatch.setattr(pool, "PATIENCE_SECONDS", 0)
        cluster.kill("late")
        with pytest.raises(SetupError, match="has had no GPU actor"):
            verdict_of(70)
