"""`eval --tune` tunes a kernel that the user wrote, and writes over nothing unasked."""

import json
from pathlib import Path

import pytest
from samples import TRITON, kernel, stand_in_kernel, with_made_up_baselines, write_kernel
from scripted_pool import ScriptedPool, outcome, write_tasks

import kernelkiln
from kernelkiln.evaluator.service import jobs
from kernelkiln.evaluator.tuning.launcher import with_settings
from kernelkiln.records import Tuning, Verdict
from kernelkiln.tasks.kernel_reader import read_kernel

TUNABLE = outcome(50, tunable=True)
REFUSAL = Verdict(status="rejected", reason="It races.")


@pytest.fixture
def pool(monkeypatch, tmp_path):
    """A scripted pool in place of this machine's, with the task relu.py and the kernel `mine` in the working folder."""

    class Pool(ScriptedPool):
        def submit(self, job, wait_for_build=True):
            return super().submit(job)

        def start_build(self, job):
            pass

    made = Pool()
    monkeypatch.setattr("kernelkiln.evaluator.api.LocalPool", lambda *_: made)
    monkeypatch.chdir(write_tasks(tmp_path, relu="x.relu()"))
    write_kernel(tmp_path / "mine", TUNABLE)
    return made


def test_the_tuned_kernel_is_judged_timed_beside_the_first_and_sanitized(command, pool):
    done = command("eval", "relu.py", "mine", "--tune", "--sanitize", "--out", "new/tuned", "--json")
    line = json.loads(done.out)
    tuned = line["tuned"]
    assert pool.kinds == ["prepare", "evaluate", "sanitize", "tune", "evaluate", "prepare", "confirm", "sanitize"]
    assert (line["time_us"], tuned["verdict"]["time_us"], tuned["gain"]) == pytest.approx((50, 45, 50 / 45))
    assert (done.status, tuned["outcome"], tuned["folder"]) == (0, "faster", "new/tuned")
    assert line["tuning"]["chosen"] == {"large": "threads=256"} and tuned["verdict"]["sanitizer"]["state"] == "passed"
    assert read_kernel(Path("new/tuned")).files == tuned["files"] and read_kernel(Path("mine")) == TUNABLE


def test_without_a_folder_the_change_is_printed_and_nothing_is_written(command, pool, tmp_path):
    before = sorted(tmp_path.rglob("*"))
    out = command("eval", "relu.py", "mine", "--tune").out
    row = next(line.split() for line in out.partition("Before and after")[2].splitlines() if "large" in line)
    assert (row[1], row[3], row[5], row[6]) == ("50.00", "45.00", "1.11x", "threads=256")
    assert "+    everywhere={'threads': 256}," in out and "--out DIR" in out and sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("out", ["mine", "relu.py", "relu.py/inner", "linked"])
def test_a_folder_that_would_lose_a_file_is_refused_before_any_work(command, pool, out):
    Path("linked").mkdir()
    Path("linked/model.py").symlink_to("../elsewhere.py")
    done = command("eval", "relu.py", "mine", "--tune", "--out", out)
    assert (done.status, pool.kinds) == (2, []) and out.split("/")[0] in done.err
    with pytest.raises(kernelkiln.InputError):
        kernelkiln.evaluate("relu.py", "mine", tune=True, out=out)


def test_a_kernel_is_tuned_in_place_on_request_and_again_without_a_change(pool):
    Path("mine/notes.txt").write_text("Mine.")
    first, second = (kernelkiln.evaluate("relu.py", "mine", tune=True, out="mine", overwrite=True) for _ in range(2))
    assert (first.tuned.outcome, first.tuned.folder) == ("faster", Path("mine"))
    assert (second.tuned.outcome, second.tuned.folder, second.time_us) == ("no_gain", None, pytest.approx(45))
    assert read_kernel(Path("mine")) == first.tuned.kernel
    assert sorted(file.name for file in Path("mine").iterdir()) == ["kernel.cu", "model.py", "notes.txt"]


def test_a_file_that_appears_during_tuning_is_kept_and_the_values_are_printed(command, pool):
    tune = pool.tune
    pool.tune = lambda job: write_kernel(Path("tuned"), kernel()) and tune(job)
    done = command("eval", "relu.py", "mine", "--tune", "--out", "tuned")
    assert done.status == 2 and read_kernel(Path("tuned")) == kernel() and "{'threads': 256}" in done.out


@pytest.mark.parametrize("step", ["evaluate", "confirm", "sanitize"])
def test_a_tuned_kernel_that_is_refused_is_not_written(command, pool, step):
    right = getattr(pool, step)

    def refuse_the_tuned(job):
        *others, last = jobs.kernels_of(job)
        return jobs.Judged(verdicts={len(others): REFUSAL}) if "TUNED" in last.files["model.py"] else right(job)

    setattr(pool, step, refuse_the_tuned)
    done = command("eval", "relu.py", "mine", "--tune", "--sanitize", "--out", "tuned")
    assert done.status == 1 and "Tuning: refused." in done.out and "It races." in done.out
    assert not Path("tuned").exists()


def test_a_gain_that_does_not_hold_side_by_side_is_none(pool):
    pool.confirm = lambda job: jobs.Judged(verdicts=dict.fromkeys((0, 1), job.finalists[0][1]))
    tuned = kernelkiln.evaluate("relu.py", "mine", tune=True, out="tuned").tuned
    assert (tuned.outcome, tuned.gain, tuned.kernel) == ("no_gain", 1, None) and not Path("tuned").exists()


def test_earlier_values_are_taken_out_where_the_first_ones_are_faster(pool, monkeypatch):
    monkeypatch.setattr("scripted_pool.TUNED_SHARE", 2)
    pool.tune = lambda _: jobs.TuneResult(tuning=Tuning(tried=2, knobs=["threads"]), kernel=None)
    stale = write_kernel(Path("stale"), with_settings(TUNABLE, {"threads": "256"}, {}))
    tuned = kernelkiln.evaluate("relu.py", stale, tune=True).tuned
    assert (tuned.kernel, tuned.gain) == (TUNABLE, pytest.approx(2))


def test_each_pair_of_a_list_gets_its_own_outcome_and_folder(command, pool):
    others = {"other/mine": outcome(70, tunable=True), "plain": outcome(50), "wrong": outcome("incorrect")}
    for name, code in others.items():
        write_kernel(Path(name), code)
    Path("broken.py").write_text("(")
    Path("pairs.tsv").write_text("".join(f"relu.py\t{name}\n" for name in ("mine", *others)) + "broken.py\tmine\n")
    done = command("eval", "--list", "pairs.tsv", "--tune", "--out", "tuned", "--json")
    found = [(own["outcome"], own["folder"]) for own in (json.loads(line)["tuned"] for line in done.out.splitlines())]
    assert found[:2] == [("faster", "tuned/relu-mine"), ("faster", "tuned/relu-mine-2")]
    assert found[2:] == [("nothing_to_tune", None), ("not_passed", None), ("not_passed", None)] and done.status == 1
    assert '"70"' in Path("tuned/relu-mine-2/kernel.cu").read_text()


@pytest.mark.parametrize(
    "options",
    [
        ["--out", "tuned"],
        ["--max-settings", 4],
        ["--tune", "--overwrite"],
        ["--tune", "--max-settings", 1],
        ["--tune", "--protocol", "kernelbench"],
    ],
    ids=str,
)
def test_options_that_do_not_go_together_are_refused(command, pool, options):
    assert command("eval", "relu.py", "mine", *options).status == 2 and not pool.kinds


def test_without_a_gpu_it_says_what_stands_in_the_way(command, leaky_file):
    launch = 'kernels.launch("leaky", x, y, x.numel(), grid=x.numel() // 64 + 1, block=tune("threads", 64, 128))'
    write_kernel(
        Path("mine"), kernel(f"from kernelkiln.runtime import tune\ny = torch.empty_like(x)\n{launch}\nreturn y")
    )
    Path("one_file.py").write_text(TRITON)
    for name, words in (("mine", "Tuning: needs gpu."), ("one_file.py", "Tuning: not tunable.")):
        done = command("eval", leaky_file, name, "--tune", "--out", "tuned")
        assert done.status == 0 and words in done.out and not Path("tuned").exists()


@pytest.mark.parametrize(("values", "expected"), [("0.02, 0", "faster"), ("0", "nothing_to_tune")])
def test_real_workers_tune_a_kernel(machine, on_stand_in, leaky_file, tmp_path, values, expected):
    machine(on_stand_in)
    body = f"from kernelkiln.runtime import tune\ntime.sleep(tune('rest', {values}))\nreturn x.maximum(0.1 * x)"
    verdict = kernelkiln.evaluate(leaky_file, write_kernel(tmp_path / "mine", stand_in_kernel(body)), tune=True)
    assert (verdict.status, verdict.tuned.outcome) == ("passed", expected)
    assert verdict.tuning.chosen == ({"default": "rest=0"} if expected == "faster" else {})


@pytest.mark.gpu
def test_a_gpu_tunes_a_kernel_whose_first_value_is_poor(machine, on_gpu, leaky_file, tmp_path, monkeypatch):
    machine(on_gpu)
    monkeypatch.setattr(on_gpu, "baselines", lambda _, facts: with_made_up_baselines(on_gpu, facts))
    body = """\
        from kernelkiln.runtime import tune
        y, threads = torch.empty_like(x), tune("threads", 1, 256)
        kernels.launch("leaky", x, y, x.numel(), grid=x.numel() // threads + 1, block=threads)
        return y
        """
    mine = write_kernel(tmp_path / "mine", kernel(body))
    verdict = kernelkiln.evaluate(leaky_file, mine, tune=True, out=tmp_path / "tuned")
    assert (verdict.tuned.outcome, verdict.tuning.chosen) == ("faster", {"default": "threads=256"}), (
        verdict.tuned.reason
    )
    assert read_kernel(tmp_path / "tuned") == verdict.tuned.kernel
    assert verdict.tuned.verdict.peak_bytes >= 64 * 129 * 4
