import tempfile
from pathlib import Path

import pytest
from samples import LEAKY, OTHER_FORMS, kernel
from staged_runs import staged, timed

from kernelkiln.records import Kernel, Settings, Shape, Task
from kernelkiln.records.tasks import Unscaled
from kernelkiln.runs.storage.reader import Reader
from kernelkiln.runs.views.web.kernel_files import downloads, reproduction
from kernelkiln.tasks.finder import builtin_names
from kernelkiln.tasks.formats.folder import TaskSettings
from kernelkiln.tasks.kernel_reader import read_kernel
from kernelkiln.tasks.task_reader import read_task
from kernelkiln.tasks.task_writer import folder_contents, write_task


def read_back(task):
    with tempfile.TemporaryDirectory() as folder:
        write_task(Path(folder), folder_contents(task))
        return read_task(folder).model_copy(update={"name": task.name})


def attempt_detail(folder, task=LEAKY, code=None, **settings):
    with staged(folder) as builder:
        builder.store.put_task(task)
        builder.store.set_settings(Settings(**settings))
        builder.attempt(task.name, timed(1), kernel=code or kernel())
    with Reader(folder) as reader:
        return reader.attempt_detail(1)


def test_every_built_in_task_reads_back():
    tasks = list(map(read_task, builtin_names()))
    assert list(map(read_back, tasks)) == tasks


def test_each_field_of_a_task_is_accounted_for():
    """If this fails, write the new field in settings_text, in folder_contents or in the command."""
    others = Task.model_fields.keys() - TaskSettings.model_fields.keys()
    assert others == {"name", "source", "scale", "unscaled", "inferred", "file_name", "files", "baselines", "data"}


@pytest.mark.parametrize("code", [kernel(), *OTHER_FORMS.values()], ids=lambda code: code.form)
def test_the_command_names_the_kernel_in_any_form(tmp_path, code):
    detail = attempt_detail(tmp_path / "run", code=code)
    for file in downloads(detail):
        (tmp_path / file.name).write_text(file.content)
    assert read_kernel(tmp_path / reproduction(detail).command.split()[3]) == code


def test_a_scaled_task_is_written_whole_and_scaled_by_the_command(tmp_path):
    shrunk = {"scale": 0.25, "shapes": LEAKY.shapes[:1], "unscaled": Unscaled(shapes=LEAKY.shapes, ranges={})}
    detail = attempt_detail(tmp_path, LEAKY.model_copy(update=shrunk), timeout=45)
    assert read_back(detail.task) == LEAKY
    assert reproduction(detail).command == "kernelkiln eval task.py kernel.cu --timeout 45 --scale 0.25"


@pytest.mark.parametrize(("gpu", "option"), [("B200", " --gpu B200"), ("B200; echo", ""), ("--record", "")])
def test_the_command_builds_for_the_runs_gpu_if_that_is_a_plain_name(tmp_path, gpu, option):
    assert reproduction(attempt_detail(tmp_path, gpu=gpu)).command == f"kernelkiln eval task.py kernel.cu{option}"


@pytest.mark.parametrize("size", [1e-5, "mean", True, None, -1, (1, 0.5)])
def test_a_shape_that_sets_more_than_sizes_reads_back(size):
    task = LEAKY.model_copy(update={"shapes": (Shape(name="s", sizes={"rows": size}),)})
    assert read_back(task) == task


def test_a_run_cannot_choose_a_downloads_name(tmp_path):
    code = Kernel(files=kernel().files | dict.fromkeys(["../.bashrc", "sitecustomize.py", "task.py"], "dummy"))
    found = downloads(attempt_detail(tmp_path, code=code))
    names = ["evaluation-1.json", "task.py", "task.toml", "kernel.cu", "model.py", "profile-1.json"]
    assert [file.name for file in found] == names and "dummy" not in [file.content for file in found]
