import contextlib
import json
import subprocess
import sys

import pytest
from fake_endpoint import completion
from samples import LEAKY_SOURCE, kernel, write_kernel

import kernelkiln
from kernelkiln.evaluator.gpu.hardware import GpuHardware
from kernelkiln.pipeline.scheduling import job_dispatcher

pytestmark = pytest.mark.gpu

CUDA = """\
template <int FAULT>
__global__ void leaky(const float* x, float* y, int count) {
    static_assert(FAULT != 1);
    if (FAULT == 2) *reinterpret_cast<volatile float*>(8) = 0;
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
        y[i] = x[i] > 0.f ? x[i] : 0.1f * x[i];
}
"""
BODY = """\
from kernelkiln.runtime import tune
y = torch.empty_like(x)
kernels.launch(f"leaky<{tune('fault', 0, 1, 2)}>", x, y, x.numel(), grid=tune("blocks", 16, 4096), block=256)
return y"""
MEMORY_HOLDER = """
import sys, torch
held = torch.empty(torch.cuda.mem_get_info()[0] - 3 * 2**30, dtype=torch.uint8, device="cuda")
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture
def large(leaky_file):
    leaky_file.write_text(LEAKY_SOURCE.replace("rows = 64", "rows = 2**17"))
    return leaky_file


@pytest.mark.essential
@pytest.mark.exclusive
def test_a_seed_is_tuned_diagnosed_for_the_next_prompt_and_exported(large, tmp_path):
    folder, seed = tmp_path / "run", write_kernel(tmp_path / "seed", kernel(BODY, CUDA))
    kernelkiln.run(large, folder, seeds=seed, batch=True, attempts=2, patience=0)
    request = json.loads((folder / "requests.jsonl").read_text())
    result = {"custom_id": request["custom_id"], "response": {"status_code": 200, "body": completion("No code.")}}
    (tmp_path / "results.jsonl").write_text(json.dumps(result))
    run = kernelkiln.run([], folder, replies=tmp_path / "results.jsonl")

    first, tuned, _, asked = run.attempts
    assert (first.verdict.tuning.chosen, len(first.verdict.tuning.failures)) == ({"default": "blocks=4096"}, 3)
    assert "SMs idle" in str(first.verdict.diagnoses)
    assert run.task("leaky").winner == tuned and tuned.time_us < first.time_us / 2
    assert "4096 blocks of 256 threads" in asked.prompt.user
    if GpuHardware().find_tool("ncu"):
        assert "- Nsight Compute: `leaky<0>`: Of their peaks: DRAM" in asked.prompt.user

    script = """
import sys; sys.modules["kernelkiln"] = None
import torch
from out.leaky import Model
x = torch.randn(2**17, 129, device="cuda")
with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
    assert torch.equal(Model()(x), torch.where(x > 0, x, 0.1 * x))
profile.export_chrome_trace("trace.json")
"""
    out = kernelkiln.export(run, tmp_path / "out", allow_slower=True).folder
    subprocess.run([sys.executable, "-c", script], cwd=out, check=True)
    events = json.loads((out / "trace.json").read_text())["traceEvents"]
    assert [event["args"]["grid"] for event in events if "leaky<" in event.get("name", "")] == [[4096, 1, 1]]


@contextlib.contextmanager
def memory_held():
    with subprocess.Popen(
        [sys.executable, "-c", MEMORY_HOLDER], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        assert holder.stdout.readline()
        yield


@pytest.mark.exclusive
def test_a_full_gpu_leaves_the_attempt_waiting(large, tmp_path, monkeypatch):
    """It takes all the memory, so it needs the GPU to itself."""
    monkeypatch.setattr(job_dispatcher, "MEMORY_REST_SECONDS", 0)
    monkeypatch.setattr(job_dispatcher, "MEMORY_PATIENCE_SECONDS", 0)
    hungry = BODY.replace("y = ", "torch.empty(2**32, dtype=torch.uint8, device=x.device)\ny = ")
    options = {"attempts": 0, "tune": 0, "profile": False}
    kernelkiln.run(large, tmp_path / "run", **options)
    with memory_held():
        seed = write_kernel(tmp_path / "seed", kernel(hungry, CUDA))
        part = kernelkiln.run(large, tmp_path / "run", seeds=seed).task("leaky")
    assert part.attempts[0].status == "needs_build" and "Another process holds" in part.stopped
    assert kernelkiln.run([], tmp_path / "run").attempt(1).status == "passed"
