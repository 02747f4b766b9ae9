"""Every stored format opens whole: on a temporary copy for reading, and in place for writing."""

import contextlib
import json
import os
import shutil
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
from samples import CHECKOUT, TUNED_RUN
from scripted_pool import ScriptedPool

from kernelkiln import InputError, SetupError, open_run
from kernelkiln.cli import show
from kernelkiln.evaluator.service import jobs
from kernelkiln.pipeline.start import advance
from kernelkiln.runs.attempt_summary import SUMMARY_VERSION, AttemptSummary, shapes_data
from kernelkiln.runs.storage import database as database_module
from kernelkiln.runs.storage.migrations import FORMAT
from kernelkiln.runs.storage.reader import Reader, open_leaderboard
from kernelkiln.runs.storage.store import Store, write_run
from kernelkiln.runs.views.web.server import RunServer
from kernelkiln.tasks import data_files
from kernelkiln.tasks.task_writer import folder_contents, write_task

SAMPLES = [CHECKOUT / f"tests/data/format-{number}.sqlite" for number in range(1, FORMAT + 1)]
COMMITTED_RUNS = sorted(CHECKOUT.glob("runs/*/run.sqlite"))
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


def test_a_run_in_format_8_opens_whole():
    """Its replies and verdicts are scripted, and the finding's reason is not in the sanitizer's wording."""
    task = open_run(CHECKOUT / "tests/data/format-8.sqlite").task("relu")
    found = [(attempt.status, attempt.verdict.code, attempt.verdict.inherited_from) for attempt in task.attempts]
    assert found == [("rejected", "racecheck", None), ("rejected", "racecheck", 1), ("passed", None, None)]
    probes = [(probe.layout, probe.shape) for probe in task.winner.verdict.probes]
    assert probes == [("barely_aligned", None), (None, "rows=3")] and task.out_of_budget


def test_a_run_in_format_9_opens_whole():
    """Its replies, times and peaks are scripted, and its tasks' facts are the inspector's."""
    run = open_run(CHECKOUT / "tests/data/format-9.sqlite")
    step, norm = run.tasks.values()
    assert run.settings.prefer == "memory" and {
        attempt.prompt.prefer for attempt in run.attempts if attempt.prompt
    } == {"memory"}
    assert (list(step.task.files), list(step.task.baselines), step.task.file_name) == (
        ["rule.py"],
        ["fused"],
        "task.py",
    )
    assert data_files.content_of(step.task, "rate.txt") == b"0.5\n"
    call = step.facts.shapes["default"]
    assert call.structure and call.output_names and list(call.writes) == ["params[0]", "params[1]"]
    assert [alias.of for alias in call.aliases.values()] == ["params[0]"]
    call = norm.facts.shapes["default"]
    assert "float32" in call.constructor_structure and call.inputs[0].tensor.strides == (64, 1)
    assert (norm.task.autocast, call.autocast, [draw.p for draw in call.dropouts]) == ("bfloat16", "bfloat16", [0.25])
    assert [attempt.peak_bytes // 2**20 for attempt in step.ranking] == [8, 8, 64] and step.winner.origin == "tuned"
    assert step.winner.verdict.baseline_peak_bytes == 1000 * 2**20 and step.attempts[1].verdict.tuning.knobs == (
        "threads",
    )
    assert step.baselines.shapes["default"].work.bytes_moved == 128


def test_a_run_in_format_10_opens_whole():
    """Its verdicts and times are scripted, and its tasks' ranges and facts are the inspector's."""
    run = open_run(CHECKOUT / "tests/data/format-10.sqlite")
    inferred, fixed = run.tasks.values()
    assert inferred.task.inferred and inferred.task.as_requested.ranges == {} and fixed.task.fixed_sizes
    assert [allowed.compile_time for allowed in inferred.task.ranges.values()] == [False, True]
    assert inferred.task.float_ranges["eps"].min == 1e-12 and inferred.facts.with_floats[0].shape.floats
    assert inferred.facts.timed_sizes and inferred.attempts[0].verdict.code == "in_range"
    assert [timing.replayed_wall_us for timing in inferred.winner.verdict.size_timings] == [None, 9]


def test_a_run_in_format_11_opens_whole():
    """Its profile is estimated, its times are scripted, and its model's results were checked on the CPU."""
    run = open_run(CHECKOUT / "tests/data/format-11.sqlite")
    profile, verdict = run.workload.profile, run.model_verdict
    assert profile.is_estimated and profile.searched == tuple(run.tasks) == ("gated_block", "add_abs_max")
    assert profile.region("gated_block").pattern.sizes == {"x_dim0": 0} and "graph breaks" in profile.notes[0]
    assert [(swap.region, swap.kept) for swap in verdict.swaps] == [("gated_block", True), ("add_abs_max", False)]
    assert (verdict.baseline, verdict.times.speedup) == ("compile", 1000 / 900)
    assert list(verdict.replacements.values()) == [{"gated_block": 4}]


def test_a_run_in_format_12_opens_whole():
    """It was profiled and judged on an H200."""
    run = open_run(CHECKOUT / "tests/data/format-12.sqlite")
    assert round(run.workload.profile.times.outside_us) == 166 and len(run.attempts) == 6
    assert [swap.region for swap in run.model_verdict.kept] == ["convnext_block"]
    assert (run.model_verdict.baseline, round(run.model_verdict.times.speedup, 2)) == ("tuned", 1.26)


@pytest.mark.parametrize("source", SAMPLES[:-1], ids=lambda file: file.stem)
def test_an_older_run_resumes_with_its_tasks_named_again_as_folders(tmp_path, source):
    """No field that a later format added counts as a change to a task, and nothing stored is lost."""
    (folder := tmp_path / "run").mkdir()
    before = open_run(shutil.copyfile(source, folder / "run.sqlite"))
    for name, stored in before.tasks.items():
        write_task(tmp_path / "tasks" / name, folder_contents(stored.task))
    options = {"model": before.settings.model and "m", "batch": True, "attempts": 0, "until": "replied"}
    advance([tmp_path / "tasks" / name for name in before.tasks], folder, options, open_pool=lambda *_: pool_of(before))
    after = open_run(folder)
    assert after.attempts == before.attempts and after.settings.prefer == before.settings.prefer
    assert [(own.task, own.baselines) for own in after.tasks.values()] == [
        (own.task, own.baselines) for own in before.tasks.values()
    ]


def pool_of(run):
    """A machine without a GPU, which finds the facts that the run has."""
    pool = ScriptedPool(environment=None)
    pool.prepare = lambda job: jobs.Prepared(
        task=job.task, facts=run.task(job.task.name).facts.model_dump(), baselines=None
    )
    return pool


def execute(file, query, *values):
    with contextlib.closing(sqlite3.connect(file)) as database, database:
        return database.execute(query, values).fetchall()


def rounded(text):
    return json.loads(text, parse_float=lambda digits: f"{float(digits):.9g}")


def test_stored_summaries_are_what_this_version_works_out():
    """If this fails, raise SUMMARY_VERSION, and read the summaries of a new sample here."""
    rows = execute(SAMPLES[-1], "SELECT version, record, shapes FROM entries ORDER BY attempt")
    for (version, *stored), attempt in zip(rows, open_run(SAMPLES[-1]).attempts, strict=True):
        fresh = AttemptSummary.of(attempt).to_json(), json.dumps(shapes_data(attempt.verdict))
        assert version == SUMMARY_VERSION and list(map(rounded, stored)) == list(map(rounded, fresh))


def layout(file):
    names = sorted(execute(file, "SELECT name FROM sqlite_master"))
    return (
        names,
        [execute(file, f"PRAGMA table_info({name})") for (name,) in names],
        execute(file, "PRAGMA user_version"),
    )


@pytest.mark.parametrize("source", SAMPLES + COMMITTED_RUNS, ids=lambda file: f"{file.parent.name}/{file.stem}")
def test_a_reader_changes_nothing_and_a_writer_migrates_without_loss(tmp_path, source):
    file = shutil.copyfile(source, tmp_path / "run.sqlite")
    before, leaderboard = open_run(tmp_path), open_leaderboard(tmp_path)
    assert file.read_bytes() == source.read_bytes() and list(tmp_path.iterdir()) == [file]
    assert len(leaderboard.entries) == len(before.attempts) == len(execute(file, "SELECT id FROM attempts"))
    with write_run(tmp_path), write_run(tmp_path / "new"):
        pass
    assert open_run(tmp_path) == before and open_leaderboard(tmp_path) == leaderboard
    assert layout(file) == layout(tmp_path / "new/run.sqlite")


def test_an_old_run_opens_where_nothing_can_be_written(monkeypatch):
    """SQLite's read-only mode stands in for a read-only disk, since file permissions do not stop root."""
    connect = sqlite3.connect
    monkeypatch.setattr(
        sqlite3, "connect", lambda file, **options: connect(file and f"file:{file}?mode=ro", uri=True, **options)
    )
    assert len(open_leaderboard(SAMPLES[0]).entries) == 21


def test_no_room_for_the_copy_is_named_with_the_remedy(monkeypatch):
    def connect_to_a_small_disk(file, connect=sqlite3.connect, **options):
        database = connect(file, **options)
        database.execute(f"PRAGMA max_page_count = {10**6 if file else 2}")
        return database

    monkeypatch.setattr(sqlite3, "connect", connect_to_a_small_disk)
    with pytest.raises(SetupError, match="no room for the temporary copy"):
        open_run(SAMPLES[0])


def test_the_copy_goes_with_its_last_reader():
    def count_open_files():
        return len(os.listdir("/dev/fd"))  # noqa: PTH208

    before = count_open_files()
    with Reader(TUNED_RUN) as first:
        with Reader(TUNED_RUN) as second:
            second.leaderboard()
        assert count_open_files() > before and first.attempt(1)
    assert count_open_files() == before


@pytest.mark.parametrize(("sample", "copies"), [(SAMPLES[5], 1), (SAMPLES[-1], 0)])
def test_serving_copies_an_old_run_once_and_a_current_one_never(monkeypatch, sample, copies):
    migrated, summarized, serve = [], [], RunServer.serve_forever
    migrate, summarize = database_module.migrate, AttemptSummary.of

    def serve_some_requests(server):
        threading.Thread(target=serve, args=[server, 0.01]).start()
        try:
            with httpx2.Client(trust_env=False) as client, ThreadPoolExecutor(4) as threads:
                assert {answer.status_code for answer in threads.map(client.get, [server.url] * 8)} == {200}
        finally:
            server.shutdown()

    monkeypatch.setattr(database_module, "migrate", lambda *given: migrated.append(migrate(*given)))
    monkeypatch.setattr(AttemptSummary, "of", lambda attempt: summarized.append(attempt.id) or summarize(attempt))
    monkeypatch.setattr(RunServer, "serve_forever", serve_some_requests)
    show.command(sample, serve=True)
    assert len(migrated) == copies and summarized == [1, 2, 3, 4, 5] * copies


def test_old_wording_becomes_fields():
    run = open_run(TUNED_RUN)
    found = {a.id: (a.verdict.code, a.verdict.inherited_from) for a in run.attempts if a.status == "rejected"}
    assert found == {85: ("racecheck", None), 104: ("racecheck", 85), 102: ("racecheck", None), 87: ("racecheck", 102)}
    assert {(task.stopped, task.out_of_budget) for task in run.tasks.values()} == {
        ("the budget of 40 attempts is used", True),
        ("it is at the hardware's limit", False),
        (None, False),
    }
    probes = {probe for attempt in run.attempts if attempt.verdict for probe in attempt.verdict.probes}
    assert all(bool(probe.layout) != bool(probe.shape) for probe in probes)
    assert {probe.name for probe in probes if probe.layout == "barely_aligned"} == {"inputs aligned to only 16 bytes"}
    with Reader(TUNED_RUN) as reader:
        assert all("--sanitize" in reader.attempt_detail(number).command for number in found)


def test_an_inherited_refusal_that_was_stored_keeps_its_source_and_is_not_passed_on(tmp_path):
    file = shutil.copyfile(FORMAT_6, tmp_path / "run.sqlite")
    verdict = open_run(file).attempt(5).verdict.model_dump_json(exclude={"code", "inherited_from"})
    execute(file, "INSERT INTO verdicts (attempt, record) VALUES (1, ?)", verdict)
    first, second, *_ = open_run(file).attempts
    assert (first.verdict.inherited_from, first.verdict.sanitizer_tool, second.status) == (4, "racecheck", "passed")


@pytest.mark.parametrize("record", ["{", "[]", '{"reason": 1}', '{"reason": "", "probes": [1]}', b"\xff"])
def test_a_damaged_verdict_in_an_old_run_says_so(tmp_path, record):
    execute(shutil.copyfile(FORMAT_6, tmp_path / "run.sqlite"), "UPDATE verdicts SET record = ?", record)
    with pytest.raises(InputError, match="damaged"):
        open_run(tmp_path)
