import os
import subprocess
import sys
from pathlib import Path

import pytest
from exported import as_winner, run_without_kernelkiln
from samples import AFFINE, LEAKY, OTHER_FORMS, REAL_RUN, TILE_RUN, TRAINING_RUN, judge, kernel, run_with_seeds

import kernelkiln

pytestmark = pytest.mark.gpu
HERE = Path(__file__).parent


def installed(run, folder, *tasks, **options):
    written = kernelkiln.export(run, folder / "winners", tasks, **options)
    assert written.self_test == "passed", written.notes
    install = ["install", "-q", "--no-index", "--no-deps", "--no-build-isolation", "--target", folder / "site"]
    subprocess.run([sys.executable, "-m", "pip", *install, written.folder], check=True)
    return folder / "site"


@pytest.mark.parametrize(
    ("run", "name", "ragged"),
    [
        (REAL_RUN, "huber", (3001, 2999)),
        (REAL_RUN, "log_weighted_sum_exp", (4099, 3001)),
        (TRAINING_RUN, "softmax", (4099, 3001)),
    ],
)
@pytest.mark.essential
def test_a_real_winner_holds_up_without_kernelkiln(tmp_path, run, name, ragged):
    script = (
        f"import checks_on_gpu, winners\nchecks_on_gpu.operation(winners, {name!r}, (128, 512), {ragged})\nprint('ok')"
    )
    assert run_without_kernelkiln(script, installed(run, tmp_path, name), HERE, cwd=tmp_path / "site").endswith("ok\n")


@pytest.mark.parametrize("run", [REAL_RUN, TRAINING_RUN], ids=["forward only", "with a backward"])
@pytest.mark.essential
def test_a_model_trains_along_the_references_loss_curve(tmp_path, run):
    script = "import checks_on_gpu, winners\nchecks_on_gpu.training(winners)"
    print(output := run_without_kernelkiln(script, installed(run, tmp_path, "softmax"), HERE, cwd=tmp_path / "site"))
    assert output.count("apart") == 2


@pytest.mark.parametrize(
    ("tasks", "check"),
    [
        (["layernorm", "cross_entropy"], "training_on_tokens(winners)"),
        # The shape at which its Tile kernel does both passes.
        (["softmax"], "training(winners, (4099, 3001))"),
    ],
    ids=["forward only", "with a backward"],
)
def test_tile_kernels_train_without_their_compiler(tmp_path, monkeypatch, tasks, check):
    monkeypatch.setenv("KERNELKILN_NVCC", os.fspath(tmp_path / "none"))
    script = f"import checks_on_gpu, winners\nchecks_on_gpu.{check}"
    print(output := run_without_kernelkiln(script, installed(TILE_RUN, tmp_path, *tasks), HERE, cwd=tmp_path / "site"))
    assert output.count("apart") == 2


@pytest.mark.parametrize("form", OTHER_FORMS)
def test_other_forms_export_and_run_on_any_stream_without_nvcc(tmp_path, on_gpu, form, monkeypatch):
    verdict = judge(on_gpu, OTHER_FORMS[form])
    assert verdict.status == "passed", verdict.reason
    assert verdict.follows_the_stream == (verdict.probes[0].outcome == "right") == (form == "triton")
    run = run_with_seeds(tmp_path / "run", on_gpu, LEAKY, as_winner(verdict), seed=OTHER_FORMS[form])
    site = installed(run, tmp_path, allow_slower=True)
    monkeypatch.setenv("CUDA_HOME", os.fspath(tmp_path / "none"))
    script = "import runpy\nsys.argv[1:] = ['test']\nrunpy.run_module('winners', run_name='__main__')"
    assert run_without_kernelkiln(script, site, cwd=site).count("ok: forward, another stream") == 2


def test_packed_weights_are_followed_in_a_graph_too(tmp_path, on_gpu):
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
import torch, winners
winners.set_strict()
torch.set_grad_enabled(False)
model, x = winners.affine.Model(48).cuda(), torch.randn(7, 48, device="cuda")
x.argmax(1) ** 2
random_state = torch.cuda.get_rng_state()
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    y, _ = model(x, 2)
for gain in (2.0, 3.0):
    model.load_state_dict({"gain": torch.full((48,), gain)})
    graph.replay()
    print(torch.equal(model(x, 2)[0], x * gain), torch.equal(y, x * gain))
print(torch.equal(random_state, torch.cuda.get_rng_state()))
"""
    assert (
        run_without_kernelkiln(script, installed(run, tmp_path, allow_slower=True), cwd=tmp_path / "site").split()
        == ["True"] * 5
    )


def test_a_contest_entrys_runner_passes(tmp_path):
    entries = kernelkiln.export(TRAINING_RUN, tmp_path / "out", formats="gpucodeforces", test=False).formats
    script = "import runpy\nrunpy.run_path('run_code.py', run_name='__main__')"
    assert "The results agree." in run_without_kernelkiln(script, cwd=entries["gpucodeforces"] / "softmax")
