import os
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from kernelkiln.errors import InputError
from kernelkiln.records import MAX_DATA_BYTES, Task
from kernelkiln.tasks.data_files import content_of
from kernelkiln.tasks.finder import find_tasks, matching_tasks
from kernelkiln.tasks.neighbours import imported_files, reference_files
from kernelkiln.tasks.task_reader import read_task, read_task_seeds
from kernelkiln.tasks.task_writer import folder_contents, write_task

INPUTS = "def get_inputs(): return []\ndef get_init_inputs(): return []\n"
TASK = "class Model: ...\n" + INPUTS


def folder_of(folder, files):
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(content)
    return folder


NEARBY = {
    "helpers.py": "import deep\n",
    "deep.py": "import helpers\n",
    "pkg/__init__.py": "",
    "pkg/a.py": "from . import b\nfrom ..deep import x\n",
    "pkg/b.py": "",
    "pkg/unused.py": "",
    "bare/c.py": "",
    "random.py": "",
    "secrets_of_mine.py": "",
}


@pytest.mark.parametrize(
    ("code", "files"),
    [
        ("import helpers", "deep.py helpers.py"),
        ("from . import helpers as h", "deep.py helpers.py"),
        ("import sys, os\nsys.path.insert(0, os.path.dirname(__file__))\nfrom deep import *", "deep.py helpers.py"),
        ("def f():\n    from pkg.a import f", "deep.py helpers.py pkg/__init__.py pkg/a.py pkg/b.py"),
        ("from pkg import b", "pkg/__init__.py pkg/b.py"),
        ("import bare.c", "bare/c.py"),
        ("load(Path(__file__).with_name('deep.py'))", "deep.py helpers.py"),
        ("import random, json, absent", ""),
        ("'import helpers'\nif __name__ == '__main__':\n    import secrets_of_mine", ""),
    ],
)
def test_only_imported_neighbours_are_stored(tmp_path, code, files):
    task = read_task(folder_of(tmp_path, {**NEARBY, "task.py": f"{code}\n{TASK}"}))
    assert list(task.files) == files.split() and not task.data


@given(st.dictionaries(st.integers(0, 7), st.sets(st.integers(0, 9)), min_size=1))
def test_the_stored_files_are_those_that_imports_reach(graph):
    files = {f"m{n}.py": "".join(f"from m{other} import x\n" for other in others) for n, others in graph.items()}
    reached = {min(graph)}
    for _ in graph:
        reached |= {other for n in reached for other in graph[n] if other in graph}
    assert set(imported_files({"task.py": f"import m{min(graph)}"}, files.get)) == {f"m{n}.py" for n in reached}


@pytest.mark.parametrize(
    ("code", "data"),
    [
        ("Path(__file__).with_name('table.npy')", "table.npy"),
        ("os.path.join(os.path.dirname(__file__), 'data', 'config.json')", "data/config.json"),
        ("HERE = Path(__file__).parent / 'data'\nHERE / 'config.json'", "data/config.json"),
        ("f'{Path(__file__).parent}/data/config.json'", "data/config.json"),
        ("dirname(__file__) + '/table.npy'", "table.npy"),
        ("Path(__file__).with_suffix('.json')", "op.json"),
        ("name = 'table.npy'", ""),
        ("Path(__file__).parent / '.env', {'token': 1}, '../outside.txt', 'data'", ""),
        ("__file__\ndef main(): load('checkpoint.pt')\nif __name__ == '__main__': load('table.npy')", ""),
    ],
)
def test_only_named_data_is_stored(tmp_path, code, data):
    names = ("table.npy", "data/config.json", "data/other.json", "op.json", ".env", "token", "checkpoint.pt")
    folder = folder_of(tmp_path / "in", {"op.py": f"{code}\n{TASK}", "../outside.txt": "", **{n: n for n in names}})
    task = read_task(folder / "op.py")
    assert {path: content_of(task, path).decode() for path in task.data} == {path: path for path in data.split()}


def test_a_task_without_files_is_the_record_that_it_was(tmp_path):
    folder_of(tmp_path, {**NEARBY, "op.py": TASK})
    assert read_task(tmp_path / "op.py") == Task(name="op", source=TASK)


def test_files_are_written_back_and_data_stays_out_of_the_record(tmp_path):
    files = {
        "task.py": f"from helpers import Model\nPath(__file__).with_name('w.bin')\n{INPUTS}",
        "helpers.py": "class Model: ...",
        "w.bin": "private values",
        "baselines/lib.py": "import _common, extra",
        "baselines/_common.py": "",
        "extra.py": "",
    }
    task = read_task(folder_of(tmp_path / "op", files))
    assert list(task.files) == ["baselines/_common.py", "extra.py", "helpers.py"]
    assert list(reference_files(task)) == ["helpers.py"]
    assert list(reference_files(task, ["import extra"])) == ["extra.py", "helpers.py"]
    assert "private" not in repr(task) + task.model_dump_json()
    write_task(tmp_path / "copy/op", folder_contents(task))
    (tmp_path / "op/w.bin").write_text("changed")
    with pytest.raises(InputError, match=r"w\.bin of op has been changed"):
        content_of(task, "w.bin")
    assert read_task(tmp_path / "copy/op") == task != read_task(tmp_path / "op")


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("import broken", r"/in/broken\.py, line 2: "),
        ("import linked", r"linked\.py is a link out of the task's folder"),
        ("from shared import outside", r"outside\.py is a link out of the task's folder"),
        ("Path(__file__).with_name('linked.npy')", r"linked\.npy is a link out of the task's folder"),
        ("from .. import outside", r"/in/task\.py, line 1: this import leaves the task's folder"),
        ("from .types import Batch", "types is also a module that the judge uses"),
        ("Path(__file__).with_name('huge.bin')", r"limit of 512 MB, the most in huge\.bin"),
        ("import long_1, long_2", "than the limit of 256 files and 1 MB"),
    ],
)
def test_files_that_cannot_be_stored_are_refused(tmp_path, code, message):
    files = {"task.py": f"{code}\n{TASK}", "broken.py": "\ndef (", "../outside.py": "", "huge.bin": ""}
    folder = folder_of(tmp_path / "in", files | dict.fromkeys(("long_1.py", "long_2.py"), "#" * 600_000))
    for name in ("linked.py", "linked.npy"):
        (folder / name).symlink_to(tmp_path / "outside.py")
    (folder / "shared").symlink_to(tmp_path)
    os.truncate(folder / "huge.bin", MAX_DATA_BYTES + 1)
    with pytest.raises(InputError, match=message):
        read_task(folder)


def test_a_package_that_is_installed_from_the_folder_stays_a_library(tmp_path, monkeypatch):
    folder_of(tmp_path, {**NEARBY, "task.py": f"import pkg.b\n{TASK}"})
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])  # as a .pth file does
    assert read_task(tmp_path).files == {}


def test_a_neighbour_is_neither_a_task_nor_a_seed(tmp_path):
    files = {
        "a.py": "from inputs import get_inputs, get_init_inputs\nimport helpers\nclass Model: ...\n",
        "b.py": f"from a import Model\nimport lib.more\n{INPUTS}",
        "c.py": "from b import *\n",
        "inputs.py": INPUTS,
        "helpers.py": "",
        "lib/more.py": INPUTS,
    }
    folder = folder_of(tmp_path / "all", files)
    for found in (find_tasks(folder), matching_tasks("*", folder)):
        assert [read_task(path).name for path in found] == ["a", "b", "c"]
    kernel = "class ModelNew: ...\n"
    files = {"op.py": f"import old\n{files['a.py']}", "inputs.py": INPUTS, "old.py": kernel, "fast.py": kernel}
    entry = folder_of(tmp_path / "entry", files | {"task.toml": "training = true"})
    assert read_task(entry).training and [seed.name for seed in read_task_seeds(entry)] == ["fast"]


@pytest.mark.parametrize("path", ["../x.py", "/x.py", "a/../../x.py", "a\\x.py", ".ssh/x", "", "a//b", "a\nb"])
def test_a_stored_task_cannot_name_a_file_outside_its_folder(path):
    with pytest.raises(ValidationError):
        Task(name="op", source="", files={path: ""})
