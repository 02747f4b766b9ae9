import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import LEAKY, LEAKY_SOURCE, OTHER_FORMS, kernel
from staged_runs import staged, timed

from kernelkiln.records import Kernel, Settings, Shape, SizeRange, Task, Tolerance
from kernelkiln.records.tasks import Unscaled
from kernelkiln.runs.reader import Reader
from kernelkiln.runs.web import views
from kernelkiln.runs.web.downloads import downloads, reproduction
from kernelkiln.runs.web.task_settings import FIELDS, task_toml
from kernelkiln.tasks.finder import builtin_names
from kernelkiln.tasks.kernel_reader import read_kernel
from kernelkiln.tasks.task_reader import read_task

TEXTS = st.text("a \"'\\\n\r\t\0\x1b\x7f`[]=#.é\u2028😀", max_size=8)
COUNTS = st.integers(0, 2**62)
SHAPES = st.builds(
    Shape,
    name=TEXTS,
    sizes=st.dictionaries(st.sampled_from("nm"), COUNTS | st.lists(COUNTS, max_size=3).map(tuple)),
    weight=st.floats(1e-30, 1e30),
)
TASKS = st.builds(
    Task,
    name=st.just("t"),
    source=st.just(f"n = m = 1\n{LEAKY_SOURCE}"),
    description=TEXTS.map(str.strip),
    shapes=st.lists(SHAPES, min_size=1, max_size=3, unique_by=lambda shape: shape.name).map(tuple),
    domains=st.dictionaries(TEXTS, st.sampled_from(["finite", "as_given"])),
    ranges=st.dictionaries(st.sampled_from("nm"), st.just(SizeRange(min=4, max=64, multiple_of=4))),
    tf32=st.none() | st.booleans(),
    tolerance=st.none() | st.builds(Tolerance, rtol=st.floats(1e-9, 1), atol=st.none() | st.floats(0, 1)),
    training=st.booleans(),
    dtype=st.sampled_from([None, "bfloat16"]),
)


def read_back(task):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "task.py").write_text(task.source)
        Path(folder, "task.toml").write_text(task_toml(task))
        return read_task(folder).model_copy(update={"name": task.name})


def dossier_of(folder, task=LEAKY, code=None, **settings):
    with staged(folder) as stage:
        stage.store.put_task(task)
        stage.store.set_settings(Settings(**settings))
        stage.attempt(task.name, timed(1), kernel=code or kernel())
    with Reader(folder) as reader:
        return reader.dossier(1)


@given(TASKS, st.booleans())
def test_a_task_reads_back_from_its_downloads(task, backward):
    assert read_back(task.with_backward(backward)) == task.with_backward(backward)


def test_every_built_in_task_reads_back():
    tasks = list(map(read_task, builtin_names()))
    assert list(map(read_back, tasks)) == tasks


def test_each_field_of_a_task_is_accounted_for():
    """If this fails, write the new field in task_toml or in the command."""
    assert Task.model_fields.keys() - FIELDS == {"name", "source", "shapes", "scale", "unscaled"}


@pytest.mark.parametrize("code", [kernel(), *OTHER_FORMS.values()], ids=lambda code: code.form)
def test_the_command_names_the_kernel_in_any_form(tmp_path, code):
    dossier = dossier_of(tmp_path / "run", code=code)
    for file in downloads(dossier):
        (tmp_path / file.name).write_text(file.text)
    assert read_kernel(tmp_path / reproduction(dossier).command.split()[3]) == code


def test_a_scaled_task_is_written_whole_and_scaled_by_the_command(tmp_path):
    shrunk = {"scale": 0.25, "shapes": LEAKY.shapes[:1], "unscaled": Unscaled(shapes=LEAKY.shapes, ranges={})}
    dossier = dossier_of(tmp_path, LEAKY.model_copy(update=shrunk), timeout=45)
    assert read_back(dossier.task) == LEAKY
    assert reproduction(dossier).command == "kernelkiln eval task.py kernel.cu --timeout 45 --scale 0.25"


@pytest.mark.parametrize(("gpu", "option"), [("B200", " --gpu B200"), ("B200; echo", ""), ("--record", "")])
def test_the_command_builds_for_the_runs_gpu_if_that_is_a_plain_name(tmp_path, gpu, option):
    assert reproduction(dossier_of(tmp_path, gpu=gpu)).command == f"kernelkiln eval task.py kernel.cu{option}"


@pytest.mark.parametrize("size", [1e-5, "mean", True, None, -1, (1, 0.5)])
def test_shapes_that_no_task_toml_can_hold_are_left_to_the_runs_own_command(tmp_path, size):
    dossier = dossier_of(tmp_path, LEAKY.model_copy(update={"shapes": (Shape(name="s", sizes={"mode": size}),)}))
    assert reproduction(dossier) is None and "task.toml" not in [file.name for file in downloads(dossier)]
    assert "cannot hold this task's shapes" in views.kernel_view(dossier)


def test_a_run_cannot_choose_a_downloads_name(tmp_path):
    code = Kernel(files=kernel().files | dict.fromkeys(["../.bashrc", "sitecustomize.py", "task.py"], "dummy"))
    found = downloads(dossier_of(tmp_path, code=code))
    names = ["evaluation-1.json", "task.py", "task.toml", "kernel.cu", "model.py", "profile-1.json"]
    assert [file.name for file in found] == names and "dummy" not in [file.text for file in found]
