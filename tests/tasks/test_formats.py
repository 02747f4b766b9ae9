import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import LEAKY_SOURCE

from kernelkiln import InputError
from kernelkiln.tasks import finder
from kernelkiln.tasks.finder import named_tasks
from kernelkiln.tasks.sizing import with_sizes
from kernelkiln.tasks.task_reader import read_task, read_task_seeds

ROBUST = """\
import torch

def forward_fn(x, weight, mode):
    return x @ weight if mode == "plain" else (x @ weight).relu()

class Model(torch.nn.Module):
    def __init__(self, width, outputs=3, mode="plain"):
        super().__init__()
        self.weight, self.mode = torch.nn.Parameter(torch.ones(width, outputs)), mode

    def forward(self, x, fn=forward_fn):
        return fn(x, self.weight, self.mode)

def get_inputs(batch=2, width=1):
    return [torch.randn(batch, width)]
"""
CONFIG = {
    "single_input_configs": [{"batch": 4}],
    "single_init_configs": [{}],
    "single_shared_configs": [{"width": 8}],
    "multi_input_configs": [{}],
    "multi_init_configs": [{"mode": "plain"}, {"mode": "relu"}],
    "multi_shared_configs": [{"width": 8}, {"width": 16}],
}
DEFINITION = {
    "name": "norm",
    "description": "Scales rows.",
    "axes": {
        "twice": {"type": "expr", "expression": "F * 2"},
        "rows": {"type": "var"},
        "F": {"type": "const", "value": 8},
    },
    "constraints": ["rows < 100", "the rows are sorted"],
    "inputs": {
        "input": {"shape": ["rows", "twice"], "dtype": "bfloat16"},
        "var": {"shape": ["rows", "1"], "dtype": "float32"},
        "eps": {"shape": None, "dtype": "float32"},
    },
    "outputs": {"y": {"shape": ["rows", "twice"], "dtype": "float32"}},
    "reference": "import torch.nn.functional as F\ndef run(input, var, eps):\n    return F.relu(input) / (var + eps)",
}


def workload(rows, **inputs):
    return {"uuid": "u", "axes": {"rows": rows}, "inputs": {"eps": {"type": "scalar", "value": 0.5}, **inputs}}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        lines = content if isinstance(content, list) else [content]
        (folder / name).write_text("\n".join(line if isinstance(line, str) else json.dumps(line) for line in lines))
    return folder


def at(task, place):
    names = {}
    exec(compile(with_sizes(task.source, task.shapes[place].sizes), "task.py", "exec"), names)
    return names["Model"](*names["get_init_inputs"]()), names["get_inputs"]()


def test_a_robust_kbench_task(tmp_path):
    files = {"func_forward.py": ROBUST, "config_forward.json": CONFIG, "forward.cu": "PYBIND11_MODULE(a, m) {}"}
    folder = write(tmp_path / "linear", files | {"func_backward.py": f"{ROBUST}class AutogradFunction: pass"})
    task = read_task(folder)
    assert task == read_task(folder / "func_forward.py") and task.name == "linear"
    shapes = [(shape.name, shape.weight) for shape in task.shapes]
    assert shapes == [("default", 1), ("width=16", 0), ("mode=relu", 0), ("mode=relu, width=16", 0)]
    model, (x,) = at(task, 3)
    assert (x.shape, model.weight.shape, model.mode) == ((4, 16), (16, 3), "relu")
    assert [seed.kernel.form for seed in read_task_seeds(folder)] == ["pybind"]


def test_a_robust_kbench_backward_task(tmp_path):
    files = {"func_forward.py": ROBUST, "config_forward.json": CONFIG, "config_backward.json": CONFIG}
    files |= {
        "func_backward.py": f"{ROBUST}class AutogradFunction: pass",
        "backward.cu": 'PYBIND11_MODULE(a, m) { m.def("backward", &f); }',
    }
    file = write(tmp_path / "linear", files) / "func_backward.py"
    task = read_task(file)
    assert (task.name, task.shapes) == ("linear_backward", read_task(file.parent).with_backward().shapes)
    assert [(seed.kernel.backward, seed.kernel.has_forward) for seed in read_task_seeds(file)] == [("autograd", False)]
    assert named_tasks(tmp_path) == {"linear": file.parent, "linear_backward": file}


@pytest.mark.parametrize(
    ("config", "phrase"),
    [
        ({"single_input_configs": [{"bacth": 1}]}, "gives bacth, which get_inputs does not take. Did you mean batch?"),
        ({"single_shared_configs": []}, "no single setting gives width"),
        ({"single_input_configs": {"batch": 1}}, "single_input_configs: Input should be a valid list"),
        ({"multi_input_configs": [{"batch": size} for size in range(99)]}, "more than the limit of 256"),
        ('{\n"a": 1,\n}', "line 3: not valid JSON"),
    ],
)
def test_a_mistake_in_its_settings_is_named(tmp_path, config, phrase):
    write(
        tmp_path,
        {"func_forward.py": ROBUST, "config_forward.json": config if isinstance(config, str) else CONFIG | config},
    )
    with pytest.raises(InputError, match=r"config_forward\.json") as caught:
        read_task(tmp_path)
    assert phrase in str(caught.value)


def test_a_functional_module_is_a_task_as_it_stands(tmp_path, without_gpu):
    source = ROBUST.replace("forward_fn", "module_fn") + "def get_init_inputs():\n    return [1]\n"
    task = read_task(write(tmp_path, {"sakana.py": source}) / "sakana.py")
    assert list(map(str, without_gpu.inspect(task, False).shapes["default"].inputs)) == ["x: float32[2, 1]"]


def test_a_contest_entry_is_known_by_content_and_its_kernel_is_a_seed(tmp_path):
    kernel = "from 参考 import cols\nclass ModelNew: pass\ndef get_inputs(): pass\n"
    folder = write(tmp_path / "S1/entry", {"参考.py": LEAKY_SOURCE, "fast.py": kernel, "run_code.py": "print(1)"})
    assert named_tasks(tmp_path) == {"entry": folder}
    assert read_task(folder).source == LEAKY_SOURCE
    (seed,) = read_task_seeds(folder)
    assert (seed.name, seed.kernel.files["model.py"].split("\n")[0]) == ("fast", "from kernelkiln_task import cols")


def test_a_definition_with_its_workloads(tmp_path, without_gpu):
    lines = [workload(3), "", workload(9), workload(3)]
    task = read_task(write(tmp_path / "norm", {"definition.json": DEFINITION, "workload.jsonl": lines}))
    assert (task.name, task.description, task.domains) == ("norm", "Scales rows.", {"var": "positive"})
    assert [shape.name for shape in task.shapes] == ["rows=9", "rows=3"]
    model, (x, var, eps) = at(task, 1)
    assert (x.shape, x.dtype, eps, bool(var.min() > 0)) == ((3, 16), torch.bfloat16, 0.5, True)
    assert torch.equal(model(x, var, eps), x.relu() / (var + 0.5))
    without_gpu.check(task, without_gpu.inspect(task))


def test_sorted_keys_and_a_fence_change_nothing(tmp_path):
    files = {
        "definition.json": json.dumps(DEFINITION, sort_keys=True),
        "workload.jsonl": ["```json", workload(3), "```"],
    }
    x, var, eps = at(read_task(write(tmp_path, files)), 0)[1]
    assert (x.shape, var.shape, eps) == ((3, 16), (3, 1), 0.5)


def test_flashinfers_layout_and_wrapped_lines(tmp_path):
    lines = [{"definition": name, "workload": workload(rows)} for name, rows in (("norm", 5), ("other", 6))]
    write(tmp_path, {"definitions/op/norm.json": DEFINITION, "workloads/op/norm.jsonl": lines})
    (path,) = named_tasks(tmp_path).values()
    assert at(read_task(path), 0)[1][0].shape == (5, 16)


def test_custom_inputs_and_named_outputs(tmp_path):
    reference = (
        "import torch\ndef get_inputs(axes, device):\n    return {'var': torch.full([axes['rows'], 1], axes['eps'])}\n"
        "def run(input, var, eps):\n    return {'y': input * var}"
    )
    definition = DEFINITION | {"reference": reference, "custom_inputs_entrypoint": "get_inputs"}
    write(tmp_path, {"definition.json": definition, "workload.jsonl": workload(2, var={"type": "custom"})})
    model, inputs = at(task := read_task(tmp_path), 0)
    assert (inputs[1].tolist(), task.domains) == ([[0.5], [0.5]], {"var": "as_given"})
    assert torch.equal(model(*inputs)[0], inputs[0] * inputs[1])


@given(st.sets(st.integers(1, 99), min_size=1, max_size=60))
def test_every_workload_is_checked_and_sixteen_at_most_are_timed(tmp_path_factory, sizes):
    folder = tmp_path_factory.getbasetemp() / "many"
    task = read_task(write(folder, {"definition.json": DEFINITION, "workload.jsonl": list(map(workload, sizes))}))
    assert (len(task.shapes), len(task.timed_shapes)) == (len(sizes), min(len(sizes), 16))
    assert task.main_shape == task.shapes[0] and task.shapes[-1].weight


@pytest.mark.parametrize(
    ("change", "lines", "phrase"),
    [
        ({}, None, "has no workloads to give rows a value"),
        ({}, [workload(1), {"axes": {}}], "workload.jsonl, line 2: the workload gives no value for rows"),
        ({}, [workload("1")], "line 1: axes.rows: Input should be a valid integer"),
        ({}, [workload(1, var={"type": "safetensors"})], "var comes from a safetensors file, which is not supported"),
        ({}, [workload(1, vra={"type": "random"})], "vra is no input of the definition. Did you mean var?"),
        ({}, [workload(1, var={"type": "custom"})], "has no custom_inputs_entrypoint"),
        ({"reference": "def go(): pass"}, [workload(1)], "reference does not define run"),
        ({"reference": "\ndef run(:"}, [workload(1)], "reference, line 2"),
        ({"inputs": {"x": {"shape": ["row"], "dtype": "float32"}}}, [{"axes": {"rows": 1}}], "row is no axis. Did you"),
        ({"inputs": {"x": {"shape": [], "dtype": "float4_e2m1"}}}, [{"axes": {"rows": 1}}], "float4_e2m1 are not sup"),
        ({"axes": {"a": {"type": "expr", "expression": "a"}}}, [workload(1)], "depend on themselves"),
    ],
)
def test_a_mistake_in_a_definition_is_named(tmp_path, change, lines, phrase):
    write(tmp_path, {"definition.json": DEFINITION | change} | ({"workload.jsonl": lines} if lines else {}))
    with pytest.raises(InputError) as caught:
        read_task(tmp_path)
    assert phrase in str(caught.value)


def test_settings_without_their_task_are_not_skipped(tmp_path):
    (path,) = named_tasks(write(tmp_path, {"mine/task.toml": "", "mine/task.txt": LEAKY_SOURCE})).values()
    with pytest.raises(InputError, match=r"it has no task\.py"):
        read_task(path)


def test_a_folder_is_searched_at_any_depth(tmp_path, monkeypatch):
    tasks = ["one/10_a.py", "one/2_b.py", "one/same.py", "two/same.py", "two/deep/own/task.py"]
    others = {
        "one/helper.py": "x = 1",
        "one/data.json": "{}",
        ".git/x.py": LEAKY_SOURCE,
        "two/2_broken.py": "def get_inputs(:",
    }
    write(tmp_path, dict.fromkeys(tasks, LEAKY_SOURCE) | others)
    (tmp_path / "two/loop").symlink_to(tmp_path)
    assert list(named_tasks(tmp_path)) == ["2_b", "10_a", "one_same", "2_broken", "own", "two_same"]
    monkeypatch.setattr(finder, "MAX_FILES_SEARCHED", 5)
    with pytest.raises(InputError, match="more than the limit of 5 files"):
        named_tasks(tmp_path)
