"""Kernels in the forms that people already have, as far as a machine without a GPU can take them."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from samples import HOST_EXTENSION, LEAKY, TRITON, judge, module_kernel, task_of, triton_cubins

from kernelkiln.evaluator.building.extensions import from_pybind_file
from kernelkiln.evaluator.building.libraries import ARCHITECTURE_FLAG
from kernelkiln.runtime.pybind import around


def test_extensions_of_one_name_are_built_apart_cached_by_content_and_given_red_zones(on_stand_in):
    right, overruns = (module_kernel(HOST_EXTENSION.replace("END", end)) for end in ("", "+ 2"))
    on_stand_in.builds.start(LEAKY, on_stand_in.inspect(LEAKY), overruns, 60)
    assert judge(on_stand_in, right).status == "passed"
    assert "8 bytes past the end of a float32[64, 129]" in judge(on_stand_in, overruns).reason

    def libraries():
        return {
            file: file.stat().st_mtime_ns for file in Path(os.environ["KERNELKILN_CACHE"]).glob("extensions/*/*.so")
        }

    before = libraries()
    assert judge(on_stand_in, module_kernel(right.files["model.py"] + "# another file\n")).status == "passed"
    assert len(before) >= 2 and libraries() == before


def test_a_build_error_is_the_compilers_message_even_if_the_kernel_falls_back(without_gpu):
    source = """
from torch.utils.cpp_extension import load_inline
try:
    built = load_inline("broken", "int f() { return missing; }", no_implicit_headers=True)
except RuntimeError:
    built = None

class ModelNew(Model):
    pass
"""
    verdict = judge(without_gpu, module_kernel(source))
    assert verdict.status == "compile_error"
    assert verdict.reason.startswith("main.cpp") and "missing" in verdict.reason and "ninja" not in verdict.reason


def test_a_module_that_only_calls_pytorch_is_refused(without_gpu):
    assert "no kernel of its own" in judge(without_gpu, module_kernel("class ModelNew(Model): pass")).reason


def test_triton_is_compiled_without_a_gpu(without_gpu):
    pytest.importorskip("triton")
    assert judge(without_gpu, module_kernel(TRITON)).reason.startswith("It builds")
    assert triton_cubins(without_gpu, module_kernel(TRITON)) >= 2
    verdict = judge(without_gpu, module_kernel(TRITON.replace("0.1 * value", "slope")))
    assert verdict.status == "compile_error" and "slope is not defined" in verdict.reason


def test_one_element_will_do_for_a_scalar_with_a_note(on_stand_in):
    source = HOST_EXTENSION.replace("END", "").replace("run(x)", "run(x).sum().reshape(1)")
    verdict = judge(on_stand_in, module_kernel(source), task_of("nn.functional.leaky_relu(x, 0.1).sum()"))
    assert verdict.status == "passed" and any("one element" in note for note in verdict.notes)


def test_a_pybind_forward_is_the_tasks_fn_or_takes_its_inputs_and_parameters():
    import torch

    class Functional(torch.nn.Module):
        def forward(self, x, fn=None):
            return fn(x, 3)

    extension = SimpleNamespace(forward=lambda *given: given)
    assert around(extension, {"Model": Functional})()("x") == ("x", 3)
    linear = around(extension, {"Model": torch.nn.Linear})(2, 2)
    assert linear("x") == ("x", linear.weight, linear.bias)


@pytest.mark.parametrize(("given", "name"), [("TORCH_EXTENSION_NAME", "kernel"), (" mine", "mine")])
def test_a_pybind_file_keeps_its_modules_name(given, name):
    assert from_pybind_file("kernel.cu", f"PYBIND11_MODULE({given}, m) {{}}").name == name


def test_only_architecture_flags_are_dropped():
    flags = "-O3 -gencode arch=compute_80,code=sm_80 -arch=native --use_fast_math -DMY-arch=1"
    assert ARCHITECTURE_FLAG.sub("", flags).split() == ["-O3", "--use_fast_math", "-DMY-arch=1"]
