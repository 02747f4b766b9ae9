"""Folders of samples under KernelBench's file names: `export --all` writes one, and `eval` reads one."""

import json

import pytest
from samples import HOST_EXTENSION, LEAKY_SOURCE, reply_with, stand_in_kernel

from kernelkiln import open_run
from kernelkiln.tasks.task_reader import read_task

RIGHT = HOST_EXTENSION.replace("END", "")
ONLY_PYTORCH = "import torch\n\nclass ModelNew(torch.nn.Module):\n    def forward(self, x):\n        return x.clone()\n"


@pytest.fixture
def checkout(tmp_path):
    (level := tmp_path / "kb/KernelBench/level1").mkdir(parents=True)
    (level / "20_LeakyReLU.py").write_text(LEAKY_SOURCE)
    return tmp_path / "kb"


def write_samples(folder, *names):
    folder.mkdir()
    for name in names:
        (folder / f"{name}_kernel.py").write_text(ONLY_PYTORCH)
    return folder


def test_a_runs_samples_score_the_same_from_their_files(command, machine, on_stand_in, endpoint, checkout, tmp_path):
    machine(on_stand_in)
    endpoint.script(f"```python\n{ONLY_PYTORCH}```", "No idea.", f"```python\n{RIGHT}```")
    asking = ["--model", "m", "--base-url", endpoint.url, "--attempts", 3]
    ran = command("run", checkout / "KernelBench/level1", "--out", "run", "--protocol", "kernelbench", *asking)
    assert ran.status == 0 and "pass@3" in ran.out
    assert command("export", "run", "--out", "all", "--format", "kernelbench", "--all").status == 0
    attempts = open_run(tmp_path / "run").attempts
    for number, attempt in enumerate(attempts):
        text = (tmp_path / f"all/level_1_problem_20_sample_{number}_kernel.py").read_text()
        assert text == attempt.kernel.files["model.py"] if attempt.kernel else "no kernel" in text

    lines = list(map(json.loads, command("eval", "all", "--json").out.splitlines()))
    in_run = [(one.status == "passed", bool(one.kernelbench and one.kernelbench.correct)) for one in attempts]
    assert [(line["status"] == "passed", line["kernelbench"]["correct"]) for line in lines] == in_run
    assert sorted(in_run) == [(False, False), (False, True), (True, True)]


def test_problems_and_samples_without_a_file_count_as_failed(command, machine, on_stand_in, checkout, tmp_path):
    machine(on_stand_in)
    for name in ("1_First", "2_Second", "3_Third"):
        (checkout / f"KernelBench/level1/{name}.py").write_text(LEAKY_SOURCE)
    done = command(
        "eval", checkout, write_samples(tmp_path / "s", "level_1_problem_1_sample_0", "level_1_problem_2_sample_1")
    )
    rows = {
        line.split()[0]: line.split()[1]
        for line in done.out.splitlines()
        if line.strip().startswith(("pass@", "fast_0 "))
    }
    assert rows == {"pass@1": "25.0%", "pass@2": "50.0%", "fast_0": "25.0%"}
    assert "Tasks that have no sample, and count as failed: 2." in done.out and done.status == 1


@pytest.mark.parametrize(
    ("names", "text"),
    [
        (["level_2_problem_20_sample_0"], "problem 20 of level 2, which"),
        (["level_1_problem_20_sample_0", "level_1_problem_20_sample_00"], "the same sample"),
    ],
)
def test_a_folder_that_does_not_fit_its_tasks(command, checkout, tmp_path, names, text):
    done = command("eval", checkout, write_samples(tmp_path / "s", *names))
    assert done.status == 2 and text in done.err


def test_a_folder_without_tasks_says_how_to_name_them(command, tmp_path):
    done = command("eval", write_samples(tmp_path / "s", "level_1_problem_1_sample_0"))
    assert done.status == 2 and "eval KERNELBENCH" in done.err


def test_samples_are_judged_with_the_settings_of_their_run(command, machine, on_stand_in, endpoint, tmp_path):
    machine(on_stand_in)
    (tmp_path / "task.py").write_text(LEAKY_SOURCE)
    (tmp_path / "task.toml").write_text("[shapes.main]\n[shapes.tall]\nsizes = { rows = 65 }\nweight = 0\n")
    endpoint.script(reply_with(stand_in_kernel("return torch.where(x > 0, x, 0.1 * x) * (len(x) < 65)")))
    asking = ["--model", "m", "--base-url", endpoint.url, "--attempts", 1, "--dtype", "float64"]
    command("run", "task.py", "--out", "run", *asking)
    (part,) = open_run(tmp_path / "run").tasks.values()
    assert part.attempts[0].status == "incorrect"
    assert command("export", "run", "--out", "all", "--format", "kernelbench", "--all").status == 0
    (file,) = tmp_path.glob("all/tasks/level0/*.py")
    assert read_task(file) == part.task.model_copy(update={"name": file.stem, "inferred": ()})
    assert part.task.dtype == "float64" and part.task.inferred == ("ranges",)

    (tmp_path / "all/level_0_problem_1_sample_0_kernel.py").write_text(ONLY_PYTORCH)
    done = command("eval", "all")
    assert done.status == 1 and "sample_0_kernel.py: " in done.out and not done.err
