"""What is exported, and the files that are written."""

import json
import subprocess
import sys

import pytest
from exported import run_without_kernelkiln, won
from hypothesis import given
from hypothesis import strategies as st
from samples import AFFINE, GAIN, LEAKY, REAL_RUN, gain_kernel, kernel, passed, run_with_seeds

import kernelkiln
from kernelkiln import InputError, Verdict
from kernelkiln.exporter import source_analysis
from kernelkiln.exporter.export_runtime.spec import TensorSpec, VerifiedCase, read_literal
from kernelkiln.exporter.rewriting import imports_in_one_file, imports_in_package
from kernelkiln.exporter.size_patterns import NoPattern, generalise
from kernelkiln.records import Sanitized


def test_an_installed_package_has_its_cubins_and_needs_no_kernelkiln(tmp_path):
    written = kernelkiln.export(REAL_RUN, tmp_path / "My-Kernels")
    assert written.modules["softmax"] == "my_kernels.softmax" and written.self_test == "not_run"
    install = ["install", "-q", "--no-index", "--no-deps", "--no-build-isolation", "--target", tmp_path / "site"]
    subprocess.run([sys.executable, "-m", "pip", *install, written.folder], check=True)
    cubins = (tmp_path / "site/my_kernels/softmax/cubins/sm_90a").glob("*.json")
    names = sorted(json.loads(file.read_text())["kernel"] for file in cubins)
    assert len(names) == 4
    script = f"""
import torch, warnings
sys.modules["cuda.bindings.nvrtc"] = None
from my_kernels.softmax import Model, model, softmax
from my_kernels._kiln.runtime.compiler import compile_kernel
assert "torch._dynamo" not in sys.modules
assert all(compile_kernel(model.kernels._source, name, "sm_90a").cubin[:4] == b"\\x7fELF" for name in {names!r})
x = torch.randn(128, 512, requires_grad=True)
with warnings.catch_warnings(record=True) as caught:
    assert torch.equal(Model()(x), x.softmax(1)) and torch.equal(softmax(x), x.softmax(1))
print(*(found.message for found in caught))
"""
    text = "my_kernels.softmax runs the PyTorch reference: the tensors are not all on one GPU.\n"
    assert run_without_kernelkiln(script, tmp_path / "site", cwd=tmp_path / "site") == text


@pytest.mark.parametrize(
    ("task", "verdict", "message"),
    [
        (LEAKY, Verdict(status="needs_gpu", reason=""), "no kernel has passed on a GPU"),
        (LEAKY, won(LEAKY).model_copy(update={"confirmed_in": None, "sanitizer": None}), "not confirmed"),
        (LEAKY, passed(20), "--allow-slower"),
        (AFFINE, won(AFFINE, weights="packed"), "would not follow the weights"),
        (LEAKY, passed(1), "has not passed compute-sanitizer"),
        (LEAKY, won(LEAKY).model_copy(update={"sanitizer": Sanitized(state="incomplete", detail="")}), "sanitizer"),
    ],
)
def test_only_a_real_and_safe_winner_is_exported(tmp_path, without_gpu, task, verdict, message):
    with pytest.raises(InputError, match=message):
        kernelkiln.export(run_with_seeds(tmp_path / "run", without_gpu, task, verdict), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_names_become_identifiers_that_hide_nothing(tmp_path, without_gpu):
    run = run_with_seeds(tmp_path / "run", without_gpu, LEAKY.model_copy(update={"name": "19_ReLU"}), passed(20))
    written = kernelkiln.export(run, tmp_path / "torch", allow_slower=True, allow_unsanitized=True)
    assert written.modules == {"19_ReLU": "torch_kernels.task_19_relu"}


def test_nothing_is_overwritten_unasked(tmp_path):
    (tmp_path / "pyproject.toml").write_text("mine")
    with pytest.raises(InputError, match="overwrites nothing"):
        kernelkiln.export(REAL_RUN, tmp_path)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("pyproject.toml", "mine")]


def test_overwriting_removes_what_the_last_export_wrote_and_nothing_else(tmp_path):
    kernelkiln.export(REAL_RUN, out := tmp_path / "out", ["huber"])
    (out / "out/notes.txt").write_text("mine")
    (outside := tmp_path / "outside").write_text("mine")
    (out / ".exported").write_text((out / ".exported").read_text() + "../outside\n")
    kernelkiln.export(REAL_RUN, out, ["softmax"], overwrite=True)
    assert sorted(file.name for file in (out / "out").iterdir() if file.name[0] != "_") == ["notes.txt", "softmax"]
    assert outside.exists()


def test_a_failed_self_test_writes_nothing(tmp_path, without_gpu, monkeypatch, write):
    monkeypatch.setattr(type(without_gpu), "environment", passed(1).environment)
    with pytest.raises(kernelkiln.SetupError, match=r"self-test failed(.|\n)*(no GPU|FAILED)"):
        write(LEAKY, kernel("return x"))
    assert not list(tmp_path.glob("out*")) and write(LEAKY, kernel(), test=False).self_test == "not_run"


def test_text_from_a_run_stays_text(write):
    task = GAIN.model_copy(update={"name": 'x"""\nimport os #<script>'})
    written = write(task, gain_kernel(), formats=["kernelbench", "gpucodeforces"])
    for file in written.folder.rglob("*.py"):
        compile(file.read_text(), file.name, "exec")
        assert "\nimport os #" not in file.read_text()
    assert "<script>" not in (written.folder / "README.md").read_text()


@pytest.mark.parametrize(
    ("before", "in_package", "in_one_file"),
    [
        (
            "from kernelkiln.runtime import (\n  Kernels as K,\n)  # é",
            "from .._kiln.runtime import Kernels as K  # é",
            "K = _kiln.runtime.Kernels  # é",
        ),
        ("from kernelkiln import runtime", "from .._kiln import runtime", "runtime = _kiln.runtime"),
        (
            "import os, kernelkiln.runtime as rt",
            "import os; from .._kiln import runtime as rt",
            "import os; rt = _kiln.runtime",
        ),
        (
            "if 'é': import kernelkiln.runtime",
            "if 'é': from .. import _kiln as kernelkiln",
            "if 'é': kernelkiln = _kiln",
        ),
        ("from kernelkiln_task import rows as n", "from .reference import rows as n", "n = rows"),
        ["x = 'import kernelkiln'\nimport kernelkilns"] * 3,
    ],
)
def test_only_imports_of_kernelkiln_are_rewritten(before, in_package, in_one_file):
    assert (imports_in_package(before), imports_in_one_file(before)) == (in_package, in_one_file)


@pytest.mark.parametrize(
    ("body", "members", "keeps"),
    [
        ("return x", "def __init__(self):\n    self.a = 1", False),
        ("return x", "def prepare(self): ...", True),
        ("self.a = x", "", True),
        ("global A", "", True),
        ("A[x.device] = x", "", True),
        ("return A.setdefault(0, x)", "", True),
        ("return x", "@functools.lru_cache\ndef scratch(self): ...", True),
    ],
)
def test_a_launcher_that_may_keep_state_is_known(body, members, keeps):
    assert source_analysis.keeps_state(kernel(body, members=members)) == keeps


@given(st.integers(1, 9), st.integers(0, 9), st.sampled_from([2, 3, 4, 64]), st.integers(0, 1100), st.integers(0, 3))
def test_a_pattern_holds_exactly_for_the_shapes_of_its_range(factor, offset, divisor, size, fault):
    def shape(n, m=3):
        return (factor * n + offset, -(-n // divisor), n * m * m, m, 7)

    samples = [
        ({"n": n, "m": m}, shape(n, m))
        for n, m in zip((1, 2, 3, 64, 65, 511, 1000), (1, 4, 2, 3, 4, 1, 2), strict=True)
    ]
    pattern, used = generalise(samples)
    case = VerifiedCase("", (9, 0), {}, [], (), (), 0, ranges={"n": (1, 1000, 1), "m": (1, 4, 1)})
    wrong = tuple(side + (place == fault + 1) for place, side in enumerate(shape(size)))
    assert used == {"n", "m"} and case.holds(pattern, shape(size)) == (1 <= size <= 1000)
    assert not case.holds(pattern, wrong)


def test_a_size_that_no_dimension_gives_has_no_pattern():
    with pytest.raises(NoPattern):
        generalise([({"n": n}, TensorSpec("float32", (n * n,), (0,))) for n in (1, 2, 5, 9)])


@given(st.recursive(st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(), st.lists))
def test_a_literal_comes_back_from_its_text(value):
    assert repr(read_literal(repr(value), float)) == repr(value)


@pytest.mark.parametrize("text", ["ReLU()", "tensor([1.])", "<function f at 0x1>", "os.sep", "torch.nn.ReLU", "{[]}"])
def test_what_is_no_literal_is_refused(text):
    with pytest.raises(ValueError):
        read_literal(text, str)
