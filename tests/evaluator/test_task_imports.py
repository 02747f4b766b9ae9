import sys

import pytest
import torch
from samples import CAN_CONFINE
from several_files import task_with_files

from kernelkiln.evaluator import Fault
from kernelkiln.evaluator.task_source import load_baseline, load_task
from kernelkiln.records import Task
from kernelkiln.tasks.task_reader import read_task
from kernelkiln.tasks.task_writer import write_task

CPU = torch.device("cpu")
INPUTS = "import torch\nrows = 4\ndef get_inputs(): return [torch.randn(rows, 8)]\ndef get_init_inputs(): return []\n"
MODEL = "import torch\nclass Model(torch.nn.Module):\n    def forward(self, x):\n        return {}\n"


def task_of(folder, source, **files):
    write_task(folder, {"task.py": source + INPUTS, **files})
    return read_task(folder)


def load(task):
    return load_task(task, task.main_shape, CPU)


def test_one_process_serves_tasks_whose_neighbours_share_a_name(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "helpers", users := object())
    source = "import os, sys\nsys.path.insert(0, os.path.dirname(__file__))\nfrom . import helpers\nModel = None\n"
    shared = {"helpers.py": "from .pkg.inner import value", "baselines/lib.py": "from _own import value, rows"}
    shared["baselines/_own.py"] = "from helpers import value\nfrom task import rows"
    one, two = (task_of(tmp_path / f"{n}", source, **shared, **{"pkg/inner.py": f"value = {n}"}) for n in (1, 2))
    path = list(sys.path)
    assert [load(task).helpers.value for task in (one, two, one)] == [1, 2, 1]
    assert (load_baseline(one, "lib").value, load_baseline(one, "lib").rows) == (1, 4)
    assert not hasattr(load(Task(name="plain", source="")), "__file__")
    assert sys.modules["helpers"] is users and "pkg" not in sys.modules and sys.path == path


def test_a_traceback_shows_a_neighbours_lines(tmp_path, without_gpu):
    task = task_of(tmp_path, "from lib.layers import Model\n", **{"lib/layers.py": MODEL.format("x.absent")})
    with pytest.raises(Fault, match=r"\n  at lib/layers\.py, line 4: return x\.absent"):
        without_gpu.inspect(task)


@pytest.mark.skipif(not CAN_CONFINE, reason="needs Landlock")
def test_a_file_that_is_not_spelled_out_is_missing_with_advice(tmp_path, without_gpu):
    source = "import pathlib\npathlib.Path(__file__).with_name('ta' + 'ble.txt').read_text()\n" + MODEL.format("x + 1")
    with pytest.raises(Fault, match=r"directory: 'table\.txt'(?s:.*)whose names it spells out"):
        without_gpu.inspect(task_of(tmp_path, source, **{"table.txt": "1"}))


def test_confined_workers_read_each_tasks_neighbours_and_data(tmp_path, on_stand_in):
    tasks = [task_with_files(tmp_path / f"{scale}", scale) for scale in (2, 3)]
    for task in tasks:
        facts = on_stand_in.inspect(task, with_neighbours=False)
        assert list(facts.shapes["default"].state) == ["shift"]
        assert on_stand_in.check(task, facts)
