import pytest
from samples import CHECKOUT, REAL_RUN, TRAINING_RUN

import kernelkiln
from kernelkiln.pipeline.llm.recorded import record
from kernelkiln.runs.storage.reader import open_leaderboard
from kernelkiln.runs.views.text_report import run_text

RECORDED_FROM = {"huber": CHECKOUT / "runs/huber", "log_weighted_sum_exp": REAL_RUN, "softmax": TRAINING_RUN}


@pytest.mark.parametrize("name", RECORDED_FROM)
def test_playback_gives_the_real_runs_kernels_and_lineage_but_none_of_its_times(machine, tmp_path, name):
    kernelkiln.run(name, tmp_path, model="recorded", attempts=1)
    run = kernelkiln.run(name, tmp_path, model="recorded", attempts=99)
    played, real = run.task(name), kernelkiln.open_run(RECORDED_FROM[name]).task(name)
    assert played.task.shapes == real.task.shapes
    assert record(played) == record(real)
    assert [own.kernel for own in played.attempts] == [own.kernel for own in real.attempts if own.origin != "tuned"]
    assert played.winner is None and {attempt.status for attempt in played.attempts} == {"needs_gpu"}
    assert all(attempt.label.startswith("recorded") for attempt in played.attempts[1:])
    text = run_text(open_leaderboard(run.folder))
    assert text.count("needs_gpu  recorded") == len(played.attempts[1:]) and "are recorded ones, played back" in text


def test_a_built_in_task_without_recordings_is_told_which_have_them(machine, tmp_path):
    with pytest.raises(
        kernelkiln.InputError, match=r"no recorded replies for rope.*: huber, log_weighted_sum_exp, soft"
    ):
        kernelkiln.run("rope", tmp_path, model="recorded")


def test_a_recorded_run_resumes_under_a_version_with_other_recordings(machine, tmp_path, monkeypatch):
    before = kernelkiln.run("softmax", tmp_path, model="recorded", attempts=1)
    others = record(kernelkiln.open_run(REAL_RUN).task("huber"))
    for shipped in (others, []):
        monkeypatch.setattr("kernelkiln.pipeline.llm.recorded._recordings", lambda _, shipped=shipped: shipped)
        assert kernelkiln.run([], tmp_path, attempts=3).attempts == before.attempts
