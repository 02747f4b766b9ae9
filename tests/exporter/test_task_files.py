"""Exports of tasks that have neighbours and data files, or whose Model reads the sizes at the top of its file."""

import subprocess
import sys
import tomllib

import torch
from exported import falls_back, on_stand_in_gpu, won
from samples import LEAKY, kernel, leaky_task, run_with_seeds, stand_in_kernel, task_of
from several_files import KERNEL, SHIFT, move_to_another_machine, task_with_files

import kernelkiln
from kernelkiln.exporter import task_code
from kernelkiln.exporter.one_file import model_new
from kernelkiln.exporter.stored_layouts import with_stored_layouts
from kernelkiln.records import Shape, SizeRange, Task
from kernelkiln.runtime import dropout_mask


def test_two_exports_carry_their_files_and_hide_no_module(tmp_path, without_gpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "helpers", users := object())
    path, printed, x = list(sys.path), repr(torch.tensor(0.123)), torch.randn(4, 8)
    for scale in (2, 3):
        task = task_with_files(folder := tmp_path / f"{scale}/op", scale)
        run = run_with_seeds(tmp_path / f"run{scale}", without_gpu, task, won(task), seed=KERNEL)
        move_to_another_machine(folder)
        written = kernelkiln.export(run, tmp_path / f"with_files_{scale}", formats="kernelbench,gpucodeforces")
        package = on_stand_in_gpu(written)
        assert torch.equal(package.op.Model().eval()(x), SHIFT - scale * x) and package.gpu.launched == ["idle"]
        assert torch.equal(package.op.reference.Model()(x), SHIFT - scale * x)
    assert sys.modules["helpers"] is users and "layers" not in sys.modules
    assert sys.path == path and repr(torch.tensor(0.123)) == printed
    needs = tomllib.loads((written.folder / "pyproject.toml").read_text())["project"]["dependencies"]
    assert needs[-2:] == ["numpy", "safetensors"]
    assert not written.formats and sum("cannot hold a" in note for note in written.notes) == 2
    install = ["install", "-q", "--no-index", "--no-deps", "--no-build-isolation", "--target", tmp_path / "site"]
    subprocess.run([sys.executable, "-m", "pip", *install, written.folder], check=True)
    assert all((tmp_path / "site/with_files_3/op/task_files" / path).is_file() for path in (*task.files, *task.data))


def test_a_call_may_take_a_neighbours_dataclass(package_of):
    helpers = "import dataclasses\n@dataclasses.dataclass\nclass Batch:\n    x: object\n"
    task = task_of("Batch(batch.x + 1)", "Batch(torch.rand(4, 8))", "batch")
    update = {"name": "op", "source": f"from helpers import Batch\n{task.source}", "files": {"helpers.py": helpers}}
    launcher = stand_in_kernel("from helpers import Batch\nreturn Batch(batch.x + 1)", arguments="batch")
    package = package_of(task.model_copy(update=update), launcher)
    batch = package.op.reference.Batch
    result = package.op.Model().eval()(batch(torch.ones(4, 8)))
    assert type(result) is batch and result.x.unique().tolist() == [2] and package.gpu.launched == ["idle"]


def test_only_libraries_that_an_index_has_become_dependencies():
    task = Task(name="op", source="import os, helpers, timm.layers, mine", files={"helpers.py": "import markdown_it"})
    launcher = "import triton\nfrom kernelkiln.runtime import Kernels"
    assert task_code.libraries(task, [launcher]) == (["markdown-it-py", "timm", "triton"], ["mine"])


def test_a_model_that_reads_a_size_is_exported_with_the_main_shapes(write):
    shapes = (Shape(name="main", sizes={"cols": 7}, weight=2), Shape(name="as written"))
    task = leaky_task("torch.nn.functional.leaky_relu(x, 0.1)", "x * cols").model_copy(update={"shapes": shapes})
    written = write(task, stand_in_kernel("return x * x.shape[1]"))
    package = on_stand_in_gpu(written)
    assert package.leaky.leaky(torch.ones(64, 7)).unique().tolist() == [7] and package.gpu.launched == ["idle"]
    assert falls_back(package, lambda: package.leaky.leaky(torch.ones(64, 129)), "has no kernel").unique().tolist() == [
        7
    ]
    assert "reads cols from the top of its file" in " ".join(written.notes)


def test_one_file_holds_dropout_and_saving():
    cuda = "#include <kernelkiln_dropout.h>\n__global__ void idle(const int64_t* s) { kiln::Dropout(s, 0.5f); }\n"
    body = """\
from kernelkiln.runtime import dropout_mask, philox_state, save_for_backward
save_for_backward(state=(state := philox_state(x.device)))
return state, dropout_mask(state, x.shape, 0.25)"""
    exec(model_new(LEAKY, kernel(body, cuda), 1, ""), names := {})
    state, mask = names["ModelNew"]()(x=torch.ones(5, 9))
    assert torch.equal(mask, dropout_mask(state, (5, 9), 0.25))
    assert "class Dropout" in names["CUDA_SOURCE"] and "#include <kernelkiln" not in names["CUDA_SOURCE"]


def test_an_older_judges_kernel_is_checked_on_the_dense_layouts_that_it_is_exported_for(without_gpu):
    def facts_of(suffix):
        inputs = f"torch.rand(rows, 6)[:, :3]{suffix}, torch.rand(3).expand(rows, 3){suffix}"
        task = task_of("x + y", inputs, "x, y")
        update = {"source": f"rows = 4\n{task.source}", "ranges": {"rows": SizeRange(min=2, max=99)}}
        return without_gpu.inspect(task.model_copy(update=update), with_neighbours=False)

    fresh, stored = facts_of(""), facts_of(".contiguous()")
    checked = with_stored_layouts(fresh, stored)
    for name, facts in checked.shapes.items():
        assert facts.inputs == stored.shapes[name].inputs != fresh.shapes[name].inputs
    assert {given.tensor.strides for case in checked.in_range for given in case.facts.inputs} == {(3, 1)}
    assert with_stored_layouts(fresh, fresh) == fresh
