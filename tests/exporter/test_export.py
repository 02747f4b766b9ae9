import subprocess
import sys

import pytest
from samples import AFFINE, LEAKY, REAL_RUN, judge, kernel, passed, run_with_seeds, stand_in_kernel, write_kernel

import kernelkiln
from kernelkiln import InputError, Verdict
from kernelkiln.exporter.imports import with_carried_runtime
from kernelkiln.records import Sanitized

WITHOUT_KERNELKILN = """
import importlib, sys, warnings
sys.modules["kernelkiln"] = None  # so that importing it fails
import torch
warnings.filterwarnings("error", ".*runs the PyTorch reference")

def falls_back(model, *inputs):
    model._kiln_warned = False
    try:
        model(*inputs)
    except UserWarning as warning:
        return str(warning)
"""


def as_winner(verdict):
    return verdict.model_copy(update={"confirmed_in": 1, "sanitizer": Sanitized(state="unavailable", detail="")})


def test_a_winner_in_another_dtype_is_exported_for_that_dtype(tmp_path, on_stand_in):
    task = LEAKY.model_copy(update={"dtype": "float16"})
    run = run_with_seeds(tmp_path / "run", on_stand_in, task, as_winner(judge(on_stand_in, stand_in_kernel(), task)))
    text = (kernelkiln.export(run, tmp_path / "out", allow_slower=True).folder / "out/leaky/__init__.py").read_text()
    assert "_kiln_dtype = 'float16'" in text and "('float16', (64, 129)" in text


def run_beside(folder, script):
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_KERNELKILN + script], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_off_the_gpu_an_export_is_the_reference_with_one_warning(tmp_path, without_gpu):
    run = run_with_seeds(tmp_path / "run", without_gpu, AFFINE, passed(1, shape="default"))
    written = kernelkiln.export(run, tmp_path / "My-Kernels")
    assert written.modules == {"affine": "my_kernels.affine"}
    script = """
from my_kernels.affine import Model, reference
model, original, x = Model(cols=48), reference.Model(48), torch.randn(7, 48)
torch.nn.init.normal_(original.gain)
model.load_state_dict(original.state_dict())
print(falls_back(model, x, 2))
model(x, power=2)[0].sum().backward()
assert torch.equal(model(x, 2)[0], original(x, 2)[0]) and torch.allclose(model.gain.grad, x.sum(0))
with torch.no_grad():
    for inputs in [(x, 2), (x, 3), (x[:3], 2), (x.double(), 2), (x.t().contiguous().t(), 2)]:
        print(falls_back(model, *inputs))
"""
    gradients, host, *unverified = run_beside(written.folder, script).splitlines()
    assert "gradients are needed" in gradients and "not all on one GPU" in host
    assert len(unverified) == 4 and all("not verified for these shapes" in line for line in unverified)


@pytest.mark.parametrize(
    ("verdict", "words"),
    [(Verdict(status="needs_gpu", reason=""), "no kernel has passed on a GPU"), (passed(20), "--allow-slower")],
)
def test_only_a_real_winner_is_exported(tmp_path, without_gpu, verdict, words):
    with pytest.raises(InputError, match=words):
        kernelkiln.export(run_with_seeds(tmp_path / "run", without_gpu, LEAKY, verdict), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("fault", "alignment"), [("0", 16), ("x.data_ptr() % 64", 512)])
def test_a_silent_error_on_a_probe_narrows_what_the_export_accepts(
    tmp_path, machine, on_stand_in, leaky_file, fault, alignment
):
    machine(on_stand_in)
    seed = write_kernel(tmp_path / "k", stand_in_kernel(f"return torch.where(x > 0, x, 0.1 * x) + {fault}"))
    run = kernelkiln.run(leaky_file, tmp_path / "run", attempts=0, seeds=seed)
    folder = kernelkiln.export(run, tmp_path / "out", allow_slower=True).folder
    assert run_beside(folder, "from out.leaky import Model; print(Model._kiln_alignment)") == f"{alignment}\n"
    assert ("silently wrong on: inputs aligned" in (folder / "README.md").read_text()) == (alignment > 16)


def test_names_become_identifiers_that_hide_nothing(tmp_path, without_gpu):
    run = run_with_seeds(tmp_path / "run", without_gpu, LEAKY.model_copy(update={"name": "19_ReLU"}), passed(20))
    written = kernelkiln.export(run, tmp_path / "torch", allow_slower=True)
    assert written.modules == {"19_ReLU": "torch_kernels.task_19_relu"}


def test_nothing_is_overwritten(tmp_path):
    (tmp_path / "pyproject.toml").write_text("mine")
    with pytest.raises(InputError, match="overwrites nothing"):
        kernelkiln.export(REAL_RUN, tmp_path)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("pyproject.toml", "mine")]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("from kernelkiln.runtime import (\n  Kernels as K,\n)  # é", "from .._kiln.runtime import Kernels as K  # é"),
        ("from kernelkiln import runtime", "from .._kiln import runtime"),
        ("import os, kernelkiln.runtime as rt", "import os; from .._kiln import runtime as rt"),
        ("if 'é': import kernelkiln.runtime", "if 'é': from .. import _kiln as kernelkiln"),
        ("x = 'import kernelkiln'\nimport kernelkilns", "x = 'import kernelkiln'\nimport kernelkilns"),
    ],
)
def test_only_imports_of_kernelkiln_are_rewritten(before, after):
    assert with_carried_runtime(before) == after


@pytest.mark.gpu
def test_the_real_runs_winners_are_right_without_kernelkiln(tmp_path):
    import torch

    run = kernelkiln.open_run(REAL_RUN)
    if torch.cuda.get_device_capability() != run.environment.gpu.capability:
        pytest.skip("the winners were verified on another architecture")
    written = kernelkiln.export(run, tmp_path / "winners")
    cases = [(module, shape.sizes) for name, module in written.modules.items() for shape in run.task(name).task.shapes]
    script = f"""
models = {{}}
for name, sizes in {cases!r} * 2:
    module = importlib.import_module(name)
    vars(module.reference).update(sizes)
    with torch.device("cuda"):
        inputs = module.reference.get_inputs()
    exact = module.reference.Model()(*(tensor.double() for tensor in inputs))
    output = models.setdefault(name, module.Model())(*inputs)
    torch.testing.assert_close(output.double(), exact, rtol=2e-5, atol=2e-5 * float(exact.abs().mean()))
    print("right")
"""
    assert run_beside(written.folder, script).split() == ["right"] * 24


@pytest.mark.gpu
def test_an_export_follows_its_weights_and_declines_what_was_not_verified(tmp_path, on_gpu):
    seed = kernel(
        'y = torch.empty_like(x)\nkernels.launch("scale", x, self.packed, y, grid=7, block=48)\n'
        "return y, x.argmax(1) ** power",
        "__global__ void scale(float* x, float* gain, float* y) {\n"
        "    int i = blockIdx.x * 48 + threadIdx.x; y[i] = x[i] * gain[threadIdx.x]; }",
        arguments="x, power",
        members="""
def __init__(self, cols):
    super().__init__()
    self.gain = torch.nn.Parameter(torch.rand(cols))
def prepare(self):
    self.packed = self.gain.clone()
""",
    )
    verdict = judge(on_gpu, seed, AFFINE)
    assert verdict.status == "passed", verdict.reason
    run = run_with_seeds(tmp_path / "run", on_gpu, AFFINE, as_winner(verdict), seed=seed)
    script = """
from out.affine import Model
torch.set_grad_enabled(False)
model, x = Model(48).cuda(), torch.randn(7, 48, device="cuda")
random_state = torch.cuda.get_rng_state()
for gain in (2.0, 3.0):
    model.load_state_dict({"gain": torch.full((48,), gain)})
    assert torch.equal(model(x, 2)[0], x * gain)
assert torch.equal(random_state, torch.cuda.get_rng_state())
with torch.cuda.stream(torch.cuda.Stream()):
    assert torch.equal(model(x, 2)[0], x * 3)
print(falls_back(model, torch.randn(7 * 48 + 1, device="cuda")[1:].view(7, 48), 2))
"""
    assert "not aligned" in run_beside(kernelkiln.export(run, tmp_path / "out", allow_slower=True).folder, script)
