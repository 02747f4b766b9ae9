import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from exported import as_winner, example, load, run_without_kernelkiln, with_imports, won
from library_kernels import dependent_kernel
from samples import AFFINE, LEAKY, OTHER_FORMS, REAL_RUN, TILE_RUN, TRAINING_RUN, judge, kernel, run_with_seeds, task_of

import kernelkiln
from kernelkiln.runtime.dropout import DropoutMode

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


@pytest.mark.essential
def test_dependent_launches_and_a_workspace_work_in_a_package_and_in_one_file(tmp_path, on_gpu):
    run = run_with_seeds(tmp_path / "run", on_gpu, LEAKY, won(LEAKY), seed=dependent_kernel())
    written = kernelkiln.export(run, tmp_path / "winners", formats="kernelbench", test=False)
    script = f"""
import runpy, torch, winners
winners.set_strict()
torch.set_grad_enabled(False)
x = torch.randn(64, 129, device="cuda")
for model in (winners.leaky.Model(), runpy.run_path("{written.formats["kernelbench"]}/leaky.py")["ModelNew"]()):
    results = [model(x) for _ in range(20)]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results.append(model(x))
    graph.replay(), graph.replay()
    print(all(torch.equal(y, torch.nn.functional.leaky_relu(x, 0.1)) for y in results))
"""
    assert run_without_kernelkiln(script, written.folder, cwd=tmp_path).split() == ["True"] * 2


def test_a_contest_entrys_runner_passes(tmp_path):
    entries = kernelkiln.export(TRAINING_RUN, tmp_path / "out", formats="gpucodeforces", test=False).formats
    script = "import runpy\nrunpy.run_path('run_code.py', run_name='__main__')"
    assert "The results agree." in run_without_kernelkiln(script, cwd=entries["gpucodeforces"] / "softmax")


DROPOUT_TASK = task_of("(kept := nn.functional.dropout(x, 0.25)) * kept").as_set(
    {"backward": True, "autocast": "bfloat16"}
)
DROPOUT_KERNEL = kernel(
    """
    state, kept, y, count = philox_state(x.device), torch.empty_like(x), torch.empty_like(x), x.numel()
    kernels.launch("drop", x, state, kept, y, count, grid=count // 256 + 1, block=256)
    save_for_backward(state=state, kept=kept)
    return y
    """,
    """#include <kernelkiln_dropout.h>
__global__ void drop(const float* x, const int64_t* state, float* kept, float* y, int count) {
    int i = blockIdx.x * 256 + threadIdx.x;
    if (i < count) kept[i] = kiln::Dropout(state, 0.25f).keep(i) * x[i] / 0.75f, y[i] = kept[i] * kept[i];
}
__global__ void back(const float* dy, const int64_t* state, const float* kept, float* dx, int count) {
    int i = blockIdx.x * 256 + threadIdx.x;
    if (i < count) dx[i] = kiln::Dropout(state, 0.25f).keep(i) * 2 * dy[i] * kept[i] / 0.75f;
}
""",
    members="""
def backward(self, dy, state, kept):
    dx, count = torch.empty_like(dy), dy.numel()
    kernels.launch("back", dy, state, kept, dx, count, grid=count // 256 + 1, block=256)
    return dx
""",
)
APPEND_KERNEL = kernel(
    'kernels.launch("append", k, v, cache.keys, cache.values, slots, k.stride(0), grid=len(k), block=64)',
    """#include <cuda_bf16.h>
using T = __nv_bfloat16;
__global__ void append(const T* k, const T* v, T* keys, T* values, const int64_t* slots, int stride) {
    int from = blockIdx.x * stride + threadIdx.x, to = slots[blockIdx.x] * 64 + threadIdx.x;
    keys[to] = k[from], values[to] = v[from];
}
""",
    arguments="k, v, *, cache, slots",
)


def self_tested(written, name):
    """The task's module, in this process and in strict mode, after the package's test has passed."""
    package = load(written.folder / written.package)
    module = getattr(package, name)
    assert importlib.import_module(f"{package.__name__}._kiln.selftest").run([module.Model])
    torch.compiler.reset()
    return module


def test_dropout_keeps_one_fresh_mask_for_both_passes_in_inductors_graphs(write):
    module = self_tested(write(DROPOUT_TASK, with_imports(DROPOUT_KERNEL), test=False), "made")
    x, masks = (torch.rand(64, 129, device="cuda") + 1).requires_grad_(), []
    compiled = torch.compile(lambda x: module.made(x * 1), fullgraph=True, mode="reduce-overhead")
    with torch.autocast("cuda", torch.bfloat16):
        torch.library.opcheck(module.op, module.op_arguments(x))
        torch.manual_seed(0)
        y = module.made(x)
        torch.manual_seed(0)
        with DropoutMode().active():
            torch.testing.assert_close(y, module.reference.Model()(x))
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        with torch.autocast("cuda", torch.bfloat16):
            y = compiled(x)
        values = y.detach().clone()
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * values / x.detach())
        masks.append(values > 0)
    assert all(0.7 < mask.float().mean() < 0.8 for mask in masks) and len(torch.stack(masks).unique(dim=0)) == 4


def test_a_cache_is_written_in_inductors_graphs(write):
    module = self_tested(write(example("kv_append"), APPEND_KERNEL, test=False), "kv_append")
    pages = [torch.zeros(3, 16, 1, 64, dtype=torch.bfloat16, device="cuda") for _ in range(4)]
    ours, theirs = module.reference.PagedCache(*pages[:2]), module.reference.PagedCache(*pages[2:])
    for tensor in pages[:2]:
        torch._dynamo.mark_static_address(tensor)

    def step(model, qkv, cache, slots):
        _, k, v = (qkv * 2).split([2, 1, 1], dim=1)
        model(k, v, cache=cache, slots=slots)

    compiled, model = torch.compile(step, fullgraph=True, mode="reduce-overhead"), module.Model()
    for _ in range(4):
        qkv, slots = torch.randn(5, 4, 64, device="cuda").bfloat16(), torch.randperm(48, device="cuda")[:5]
        compiled(model, qkv, ours, slots)
        step(module.reference.Model(), qkv, theirs, slots)
        assert torch.equal(ours.keys, theirs.keys) and torch.equal(ours.values, theirs.values)
