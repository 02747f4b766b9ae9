"""Names of packages, modules and operators, which must hide nothing and never stand for something else."""

import keyword
import runpy
import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest
import torch
from exported import on_stand_in_gpu, won
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import LEAKY, module_kernel, run_with_seeds, stand_in_kernel, task_of

import kernelkiln
from kernelkiln.exporter.names import check_folder_name, module_names, package_name, parameter_name

WITH_AN_OPERATOR = """
import torch

@torch.library.custom_op("mine::scale", mutates_args=())
def scale(x: torch.Tensor) -> torch.Tensor:
    return x * FACTOR

class ModelNew(torch.nn.Module):
    def forward(self, x):
        return torch.ops.mine.scale(x)
"""


@pytest.fixture
def run_of(tmp_path, without_gpu):
    """A run in which each task multiplies by its place, counted from 1."""

    def run_of(*names):
        for factor, name in enumerate(names, start=1):
            task = task_of(f"x * {factor}", "torch.rand(2)").model_copy(update={"name": name})
            run_with_seeds(tmp_path / "run", without_gpu, task, won(task), seed=stand_in_kernel(f"return x * {factor}"))
        return tmp_path / "run"

    return run_of


def test_each_name_gives_its_own_task_whichever_are_exported(run_of, tmp_path):
    names = ["My-Op", "my_op", "importlib", "set_strict", "model", "select"]
    written = kernelkiln.export(run := run_of(*names), tmp_path / "all_names", formats="kernelbench")
    package = on_stand_in_gpu(written)
    for factor, name in enumerate(names, start=1):
        module = getattr(package, written.modules[name].partition(".")[2])
        assert getattr(module, written.functions[name])(torch.ones(2)).tolist() == [factor] * 2
    alone = kernelkiln.export(run, tmp_path / "other/all_names", "My-Op")
    assert written.modules["my_op"] == "all_names.my_op" and alone.modules["My-Op"] == written.modules["My-Op"]
    assert sys.stdlib_module_names.isdisjoint(file.stem for file in written.formats["kernelbench"].iterdir())


@given(st.lists(st.text("aA_- 1é", max_size=3) | st.text() | st.sampled_from(["class", "CON", "x" * 300, "task"])))
@settings(derandomize=True)
def test_modules_have_distinct_portable_names_in_any_order(tasks):
    names = module_names(tasks)
    assert names == module_names(reversed(tasks)) and len({name.lower() for name in names.values()}) == len(set(tasks))
    for task, name in names.items():
        assert name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
        assert len(name) < 200 and name != "con" and (name == task or name not in tasks)


@given(st.lists(st.text(max_size=3) | st.sampled_from(["ﬁ", "fi", "x²", "__debug__", "class", "a.0"])))
@settings(derandomize=True)
def test_any_names_make_a_functions_parameters(wanted):
    names = []
    for name in wanted:
        names.append(parameter_name(name, names))
    assert eval(f"lambda {', '.join(names)}: 0").__code__.co_argcount == len(wanted)


def test_two_exports_in_one_process_keep_their_operators_apart(write):
    task, x = task_of("x * 1", "torch.rand(2)"), torch.ones(2)
    kernels = [module_kernel(WITH_AN_OPERATOR.replace("FACTOR", factor)) for factor in "23"]
    written = [write(task, own, formats="kernelbench") for own in kernels]
    packages = [on_stand_in_gpu(own) for own in written]
    files = [runpy.run_path(f"{own.formats['kernelbench']}/made.py")["ModelNew"]() for own in written]
    for _ in range(2):
        assert [int(own.made.op(x, "([], {})")[0]) for own in packages] == [int(own(x)[0]) for own in files] == [2, 3]


@pytest.mark.parametrize("name", ["yaml", "PIL", "pyyaml", "json", "triton", "nvidia", "build", "formats", "helpers"])
def test_a_package_takes_no_name_that_is_in_use(tmp_path, monkeypatch, name):
    (site := tmp_path / "site").mkdir()
    for module in ("helpers", "pil"):
        (site / f"{module}.py").write_text("raise SystemExit('it was imported')")
    monkeypatch.syspath_prepend(site)
    assert package_name(tmp_path / name) == f"{name.lower()}_kernels"


def test_an_export_keeps_its_name_once_it_is_importable(tmp_path, without_gpu, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    kernelkiln.export(run_with_seeds(tmp_path / "run", without_gpu, LEAKY, won(LEAKY)), "quick")
    assert package_name(tmp_path / "quick") == "quick"
    monkeypatch.syspath_prepend(tmp_path / "quick")
    assert package_name(tmp_path / "quick") == package_name(tmp_path / "elsewhere/quick") == "quick"


def test_a_folder_that_python_would_import_in_a_modules_place_is_refused(tmp_path, monkeypatch):
    def find_spec(name, *_):
        return ModuleSpec(name, None, origin="/checkout/editable/__init__.py") if name == "editable" else None

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, SimpleNamespace(find_spec=find_spec)])
    for name in (
        "editable",
        "editable/inner",
        "winreg",
    ):  # programs import the last to learn whether they are on Windows
        with pytest.raises(kernelkiln.InputError, match="in place of the module"):
            check_folder_name(tmp_path / name)
    for name in ("torch", "json", "exports/editable", "fresh"):
        check_folder_name(tmp_path / name)
