"""A task's settings are read from a file that is nearly in its place, or that file is named."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import LEAKY, LEAKY_SOURCE, leaky_task

import kernelkiln
from kernelkiln import InputError
from kernelkiln.evaluator import Fault
from kernelkiln.records import Shape, SizeRange, Tolerance
from kernelkiln.tasks.finder import find_tasks
from kernelkiln.tasks.formats.folder import settings_text
from kernelkiln.tasks.task_reader import read_task
from kernelkiln.tasks.task_writer import write_template

SETTINGS = 'dtype = "float16"\n[shapes.big]\nsizes = { rows = 999 }\n'
ROBUST = "def forward_fn(x): ...\nclass Model: ...\ndef get_inputs(rows=1): ...\n"


@pytest.fixture
def folder_with(tmp_path):
    def folder_with(*names, **texts):
        for name in names:
            (file := tmp_path / "own" / name).parent.mkdir(parents=True, exist_ok=True)
            file.write_text(texts.get(file.suffix[1:], LEAKY_SOURCE if file.suffix == ".py" else SETTINGS))
        return tmp_path / "own"

    return folder_with


@pytest.mark.parametrize(
    ("task", "toml"),
    [
        *(("task.py", name) for name in ("task.toml.txt", "Task.toml", "TASK.TOML", "task.toml.toml", "task.toml ")),
        *(("my.op.py", name) for name in ("task.toml", "Task.toml.txt", "my.op.toml", "my.op.py.toml")),
        ("Task.py", "task.toml"),
    ],
)
def test_a_near_name_is_read_by_every_way_to_the_task(folder_with, task, toml):
    folder = folder_with(task, toml)
    for path in (*find_tasks(folder), *find_tasks(folder.parent), folder / task, folder / toml):
        assert (read_task(path).dtype, read_task(path).shapes[0].sizes) == ("float16", {"rows": 999})


@pytest.mark.parametrize(
    ("names", "phrase"),
    [
        (["task.py", "Task.toml", "task.toml.txt"], "Both .*Task.toml and task.toml.txt"),
        (["a.py", "a.toml", "task.toml"], "Both .*a.toml and task.toml"),
        (["a.py", "b.py", "task.toml"], "any of 2 tasks"),
        *(
            (["task.py", name], "looks like the settings of task.py")
            for name in (
                *("tsak.toml", "tasks.toml", "task (1).toml", "config.toml", ".task.toml", "task.tml", "task.txt"),
                *("task", "task.yaml", "task.json", "seeds/task.toml", "../task.toml"),
            )
        ),
        (["a.py", "b.py", "a.yml"], "a.yml looks like"),
        *((["func_forward.py", name], "would have no effect") for name in ("task.toml", "func_forward.toml")),
        (["task.py", "task.toml/inner"], "task.toml: Is a directory"),
    ],
)
def test_a_file_that_cannot_be_placed_is_named(folder_with, names, phrase):
    yaml = "shapes:\n  big: {}\n"
    with pytest.raises(InputError, match=phrase):
        read_task(folder_with(*names, yaml=yaml, yml=yaml, json='{"tf32": true}') / names[0])


@pytest.mark.parametrize(
    ("names", "texts"),
    [
        (["a.py", "task.py", "task.toml"], {}),
        (["a.py", "b.py", "b.toml"], {}),
        (["task.py", "inner/task.py", "inner/task.toml"], {}),
        (["a.py", "a.toml", "run.toml"], {"toml": 'tasks = ["a.py"]\ndtype = "float16"'}),
        (["task.py", "pyproject.toml"], {"toml": '[project]\ndescription = "x"'}),
        (["a.py", "a.json"], {"json": '{"name": "a", "shapes": []}'}),
    ],
)
def test_other_files_are_not_taken_for_its_settings(folder_with, names, texts):
    assert read_task(folder_with(*names, **texts) / names[0]).dtype is None


def test_another_formats_settings_are_read_under_a_near_name(folder_with):
    folder = folder_with(
        "func_forward.py", "Config_forward.json.txt", py=ROBUST, txt='{"single_input_configs": [{"rows": 9}]}'
    )
    assert "rows = 9" in read_task(folder).source


NUMBERS = st.integers() | st.floats(allow_nan=False, allow_infinity=False)
SIZES = st.dictionaries(
    st.sampled_from(["rows", "cols"]), NUMBERS | st.booleans() | st.none() | st.text() | st.lists(NUMBERS).map(tuple)
)


@given(
    st.dictionaries(st.text(), SIZES, min_size=1, max_size=3),
    st.fixed_dictionaries(
        {},
        optional={
            "description": st.text().map(str.strip),
            "dtype": st.just("bfloat16"),
            "tf32": st.booleans(),
            "training": st.booleans(),
            "tolerance": st.sampled_from([Tolerance(rtol=1e-7), Tolerance(rtol=1, atol=0)]),
            "ranges": st.just({"rows": SizeRange(min=0, max=8, multiple_of=4)}),
            "domains": st.dictionaries(st.text(), st.just("positive"), max_size=2),
        },
    ),
    st.booleans(),
)
@settings(max_examples=50, derandomize=True, deadline=None)
def test_any_settings_come_back_from_their_text(tmp_path_factory, shapes, fields, backward):
    own = tuple(
        Shape(name=name, sizes=sizes, weight=0.5 * (not place)) for place, (name, sizes) in enumerate(shapes.items())
    )
    task = LEAKY.model_copy(update={"shapes": own, **fields}).with_backward(backward)
    (folder := tmp_path_factory.getbasetemp() / "settings").mkdir(exist_ok=True)
    (folder / "leaky.py").write_text(task.source)
    (folder / "leaky.toml").write_text(settings_text(task), encoding="utf-8")
    assert read_task(folder / "leaky.py") == task


NO_LISTS = itertools.product(["get_inputs", "get_init_inputs"], ["'ab'", "{1}", "torch.ones(1)", "None"])


@pytest.mark.parametrize(("function", "value"), [*NO_LISTS, ("get_init_inputs", "{'x': 1}")])
def test_arguments_that_are_no_list_are_refused(without_gpu, function, value):
    with pytest.raises(Fault, match=rf"{function}\(\) must return a list"):
        without_gpu.inspect(leaky_task(f"def {function}():\n", f"def {function}():\n    return {value}\n"))


def test_make_task_refuses_a_dict_of_constructor_arguments(tmp_path):
    with pytest.raises(InputError, match="not a dict"):
        kernelkiln.make_task(torch.nn.ReLU(), [torch.ones(2)], tmp_path, init_inputs={"inplace": False})


@pytest.mark.parametrize("name", ["task.py", "task.toml", "Task.toml.txt"])
@pytest.mark.parametrize("is_link", [False, True])
def test_a_new_task_overwrites_and_hides_nothing(tmp_path, name, is_link):
    (tmp_path / name).symlink_to(tmp_path / "target") if is_link else (tmp_path / name).write_text("mine")
    for write in (write_template, lambda folder: kernelkiln.make_task(torch.relu, [torch.ones(2)], folder)):
        with pytest.raises(InputError, match="is left as it is"):
            write(tmp_path)
    assert [file.name for file in tmp_path.iterdir()] == [name] and (is_link or (tmp_path / name).read_text() == "mine")
