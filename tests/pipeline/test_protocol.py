"""Runs under KernelBench's protocol, with scripted verdicts and scores."""

import csv
import http.client
import io
import itertools
import json
import statistics

import pytest
from browsers import serving
from hypothesis import given
from hypothesis import strategies as st
from samples import reply_with
from scripted_pool import RemotePool, outcome, replies, write_tasks

from kernelkiln import InputError
from kernelkiln.evaluator.service import jobs
from kernelkiln.evaluator.service.devices import WITHOUT_GPU
from kernelkiln.pipeline.start import advance
from kernelkiln.runs.kernelbench.metrics import metrics_of, pass_at
from kernelkiln.runs.storage.reader import open_leaderboard

ONE_BY_ONE = {"protocol": "kernelbench", "concurrency": 1}


def scored(verdict, time_us):
    """PyTorch takes 100 µs by both timers. A time of 0 is not correct."""
    kernel = outcome(verdict, mark=time_us)
    return reply_with(
        kernel.model_copy(update={"files": kernel.files | {"model.py": f"class ModelNew:\n    SCORE = {time_us}\n"}})
    )


@pytest.fixture
def sampled(search, endpoint, tmp_path):
    scripts = {
        "x.relu()": [scored("incorrect", 10), scored(50, 50)],
        "x.tanh()": [scored(80, 80), scored(40, 0)],
        "x.exp()": ["I cannot.", scored(200, 90)],
        "x.sin()": [scored(125, 125), scored("crashed", 0)],
    }
    endpoint.improvise = lambda asked: next(
        own.pop(0) for key, own in scripts.items() if key in str(asked["messages"][-1])
    )
    write_tasks(tmp_path / "kb/level1", **{"3_Relu": "x.relu()", "12_Tanh": "x.tanh()", "20_Exp": "x.exp()"})
    write_tasks(tmp_path / "kb/level2", **{"3_Sin": "x.sin()"})
    return search(tmp_path / "kb", attempts=2, **ONE_BY_ONE)


def test_the_figures_and_each_difference(sampled, tmp_path):
    figures = metrics_of(open_leaderboard(tmp_path / "run"))
    first, second = figures.levels
    assert (first.level, first.tasks, first.samples, second.level, second.pass_at_k) == (1, 3, 6, 2, {1: 0.5, 2: 1})
    assert first.pass_at_k == pytest.approx({1: 4 / 6, 2: 1})
    assert first.fast_p == pytest.approx({"0": 2 / 3, "0.5": 2 / 3, "0.8": 2 / 3, "1": 2 / 3, "1.5": 1 / 3, "2": 1 / 3})
    assert (first.judge_above["1"], first.judge_above["2"]) == pytest.approx((1 / 3, 0))
    assert (first.geomean, first.judge_geomean) == pytest.approx((12.5**0.5, 1.25))
    assert (second.fast_p["0.5"], second.fast_p["0.8"]) == (1, 0), "0.8x is not above 0.8"
    assert (figures.called_faster, figures.really_faster, figures.waiting) == (4, 2, 0)
    assert [(found.task, found.sample, found.kind) for found in figures.differences] == [
        ("3_Relu", 0, "judge_refuses"),
        ("12_Tanh", 1, "judge_accepts"),
        ("20_Exp", 1, "judge_not_faster"),
    ]


def test_every_view_has_the_figures(sampled, command, tmp_path):
    text = command("show", "run").out
    assert all(words in text for words in ("pass@2", "fast_1.5", "3_Relu, sample 0", "incorrect: As it says."))
    data = json.loads(command("show", "run", "--json").out)
    assert data["kernelbench"]["levels"][0]["pass_at_k"]["2"] == 1
    rows = list(csv.DictReader(io.StringIO(command("show", "run", "--csv").out)))
    assert sorted(row["kernelbench_speedup"] for row in rows if row["task"] == "3_Relu") == ["10.0", "2.0"]
    refused = next(attempt for attempt in sampled.attempts if attempt.status == "incorrect")
    assert "By KernelBench's rules: correct, 10.00x eager" in command("show", "run", refused.id).out
    with serving(tmp_path / "run") as server:
        for path, words in (("/", "fast_1.5"), (f"/view/attempt-{refused.id}", "10.00x eager")):
            connection = http.client.HTTPConnection(*server.server_address)
            connection.request("GET", f"/{server.token}{path}")
            assert words in connection.getresponse().read().decode()


def test_samples_are_independent_untuned_and_scored_even_when_alike(search, endpoint):
    endpoint.script(*replies(50, tunable=True) * 3)
    run = search(attempts=3, **ONE_BY_ONE)
    assert all(request == endpoint.requests[0] for request in endpoint.requests)
    assert "load_inline" in json.dumps(endpoint.requests[0])
    assert [attempt.kernelbench.speedup for attempt in run.attempts] == [2, 2, 2]
    assert search.pool.kinds.count("score") == 3 and "tune" not in search.pool.kinds
    search()
    assert search.pool.kinds == []


def test_a_task_that_the_judge_cannot_use_is_still_sampled_and_scored(search, endpoint, tmp_path):
    class Refusing(RemotePool):
        def prepare(self, job):
            return jobs.JobFailed(cause="bad_task", reason="It ignores its input.", facts=super().prepare(job).facts)

    endpoint.script(*replies(1))
    search(attempts=1, pool=Refusing(), **ONE_BY_ONE)
    figures = metrics_of(open_leaderboard(tmp_path / "run"))
    assert (figures.levels[0].fast_p["2"], figures.levels[0].judge_above["0"], figures.waiting) == (1, 0, 0)
    assert [(found.kind, found.reason) for found in figures.differences] == [("not_judged", "It ignores its input.")]


def test_samples_that_saw_each_other_get_no_pass_at_k(search, endpoint, tmp_path):
    endpoint.script(*replies(50, 40))
    search(attempts=2, policy="chain", **ONE_BY_ONE)
    (level,) = metrics_of(open_leaderboard(tmp_path / "run")).levels
    assert level.pass_at_k == {} and level.fast_p["1.5"] == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [({"tune": 8}, "no --tune"), ({"seeds": [outcome(5)]}, "no --seed"), ({"scale": 0.5}, "cannot be scaled")],
)
def test_what_would_distort_the_figures_is_refused(search, options, words):
    with pytest.raises(InputError, match=words):
        search(**ONE_BY_ONE, **options)


def test_until_replied_leaves_every_gpu_alone_and_the_next_command_needs_no_server(search, endpoint, tmp_path):
    def open_pool(devices, *_):
        assert devices == WITHOUT_GPU
        return pool

    class Idle(RemotePool):
        def prepare(self, job):
            return jobs.Prepared(task=job.task, facts=RemotePool().prepare(job).facts, baselines=None)

    endpoint.script(*replies(50, "incorrect"))
    pool, options = Idle(environment=None), {"model": "m", "base_url": endpoint.url, "attempts": 2, "until": "replied"}
    advance(write_tasks(tmp_path / "t", a="x.relu()"), tmp_path / "run", options | ONE_BY_ONE, open_pool=open_pool)
    assert pool.kinds == ["prepare"] and metrics_of(open_leaderboard(tmp_path / "run")).waiting == 2
    run = search([])
    assert [(one.status, one.kernelbench.correct) for one in run.attempts] == [("passed", True), ("incorrect", False)]
    assert len(endpoint.requests) == 2


@given(st.lists(st.booleans(), min_size=1, max_size=8), st.integers(1, 8))
def test_pass_at_k_is_the_share_of_draws_with_a_correct_sample(samples, k):
    k = min(k, len(samples))
    share = statistics.fmean(map(any, itertools.combinations(samples, k)))
    assert pass_at(k, len(samples), sum(samples)) == pytest.approx(share)
