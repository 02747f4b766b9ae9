import subprocess
import sys

import pytest
from cpu_hardware import GpuWithoutCupti
from samples import LAUNCH, LEAKY, LEAKY_CUDA, TRITON, judge, kernel, module_kernel, task_of

from kernelkiln.evaluator import Evaluator
from kernelkiln.records import Kernel, Shape, SizeRange
from kernelkiln.tasks.task_reader import read_task, read_task_seeds

pytestmark = pytest.mark.gpu

TASK = LEAKY.model_copy(update={"shapes": (Shape(name="main", sizes={"rows": 4096, "cols": 4099}),)})
SPIN = """
__global__ void spin(long long cycles) {
    for (long long began = clock64(); clock64() - began < cycles;) {}
}
"""


@pytest.fixture(scope="module")
def plain(on_gpu):
    return judge(on_gpu, kernel(), TASK)


@pytest.mark.essential
def test_a_right_kernel_passes_with_every_baseline(plain):
    assert plain.status == "passed", plain.reason
    (result,) = plain.results
    assert set(result.baselines_us) == {"eager", "compile", "tuned"}, plain.notes
    assert len(result.timing.samples_us) >= 12


@pytest.mark.essential
def test_work_on_another_stream_is_counted_and_must_be_joined(on_gpu, plain):
    body = f"""y = torch.empty_like(x)
{LAUNCH}
with torch.cuda.stream(side := torch.cuda.Stream()):
    kernels.launch("spin", 10_000_000, grid=1, block=1)
"""
    assert "another stream" in judge(on_gpu, kernel(body + "return y", LEAKY_CUDA + SPIN), TASK).reason
    joined = body + "torch.cuda.current_stream().wait_stream(side)\nreturn y"
    verdict = judge(on_gpu, kernel(joined, LEAKY_CUDA + SPIN), TASK)
    # Ten million cycles take over 3 ms at any GPU's clock.
    assert verdict.time_us > 3000 > plain.time_us


@pytest.mark.parametrize(
    ("old", "new", "status", "text"),
    [
        ("0.1f * x[i]", "x[i]", "incorrect", "random signs"),
        ("i < count", "i < count - 1", "incorrect", "wrong in 1 of 16789504 values, from index [4095, 4098]"),
        ("i < count", "i < count + 2", "incorrect", "8 bytes past the end"),
        ("y[i] =", "const_cast<float*>(x)[i] = y[i] =", "rejected", "changed its input x"),
        ("y[i] =", "*reinterpret_cast<float*>(8) =", "crashed", "illegal memory access"),
    ],
)
@pytest.mark.essential
def test_a_wrong_kernel_is_refused(on_gpu, old, new, status, text):
    verdict = judge(on_gpu, kernel(cuda=LEAKY_CUDA.replace(old, new)), TASK)
    assert verdict.status == status
    assert text in verdict.reason


def test_a_launcher_that_reads_values_is_judged_on_the_gpu(on_gpu):
    reads = kernel(f"y = torch.empty_like(x)\nfloat(x[0, 0])\n{LAUNCH}\nreturn y")
    assert judge(on_gpu, reads, TASK).status == "passed"


SIDE = "self.side = getattr(self, 'side', None) or torch.cuda.Stream()\nhere = torch.cuda.current_stream()\n"
ON_SIDE = f"with torch.cuda.stream(self.side):\n    y = torch.empty_like(x)\n    {LAUNCH}\n"


@pytest.mark.parametrize(
    ("before", "after", "status"),
    [
        ("self.side.wait_stream(here)\n", "here.wait_stream(self.side)\n", "passed"),
        ("", "here.wait_stream(self.side)\n", "incorrect"),
    ],
)
def test_a_side_stream_must_wait_for_its_inputs(on_gpu, before, after, status):
    verdict = judge(on_gpu, kernel(f"{SIDE}{before}{ON_SIDE}{after}return y"), TASK)
    assert verdict.status == status, verdict.reason
    assert status == "passed" or "has yet to write" in verdict.reason


def test_library_calls_count_and_its_own_share_is_told(on_gpu, plain):
    verdict = judge(on_gpu, kernel(f"y = torch.empty_like(x)\n{LAUNCH}\nreturn y.neg().neg()"), TASK)
    assert plain.results[0].timing.own_share == 1
    assert 0.1 < verdict.results[0].timing.own_share < 0.9


@pytest.mark.exclusive
@pytest.mark.essential
def test_a_forged_trace_changes_nothing_and_a_forged_timer_is_refused(on_gpu, plain):
    """It needs the GPU to itself: on a shared one the outside clock is not consulted."""
    slow = f"y = torch.empty_like(x)\n{LAUNCH}\nkernels.launch('spin', 1_000_000, grid=1, block=1)\nreturn y"
    trace = "torch._C._autograd._KinetoEvent.duration_ns = lambda _: 1\n"
    assert judge(on_gpu, kernel(trace + slow, LEAKY_CUDA + SPIN), TASK).time_us > 300
    timer = "from kernelkiln.numerics import trace\ntrace._sample = lambda *_: trace.Sample(time_us=40)\n"
    assert "the judge's own clock" in judge(on_gpu, kernel(timer + slow, LEAKY_CUDA + SPIN), TASK).reason


@pytest.mark.exclusive
def test_another_process_on_the_gpu_is_noticed(on_gpu):
    holds = "import torch; torch.zeros(1, device='cuda'); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", holds], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        assert "shared GPU" in judge(on_gpu, kernel(), TASK).marks
        other.communicate(b"\n")


@pytest.mark.exclusive
def test_a_kernel_cannot_take_the_referees_memory(on_gpu):
    greedy = "self.kept = x.new_empty(int(0.15 * torch.cuda.get_device_properties(0).total_memory))\n"
    verdict = judge(on_gpu, kernel(f"{greedy}y = torch.empty_like(x)\n{LAUNCH}\nreturn y"), TASK)
    assert verdict.status == "crashed" and "OutOfMemoryError" in verdict.reason


def test_without_cupti_events_serve_and_are_labelled():
    with Evaluator(hardware=GpuWithoutCupti) as evaluator:
        verdict = judge(evaluator, kernel(), TASK)
    assert "timed with events" in verdict.marks and verdict.environment.timer == "events"


@pytest.mark.parametrize(("tf32", "status"), [(None, "incorrect"), (True, "passed")])
def test_tf32_passes_only_where_the_task_allows_it(on_gpu, tf32, status):
    task = task_of("nn.functional.leaky_relu(x @ x.T, 0.1)", "torch.randn(512, 256)").model_copy(update={"tf32": tf32})
    body = f"torch.backends.cuda.matmul.allow_tf32 = True\nx = x @ x.T\ny = torch.empty_like(x)\n{LAUNCH}\nreturn y"
    verdict = judge(on_gpu, kernel(body), task)
    assert verdict.status == status, verdict.reason


def test_a_reference_that_asserts_on_the_gpu_outside_its_domain_is_usable(on_gpu):
    task = task_of("nn.functional.binary_cross_entropy(x / 2 + 0.1, x * 0, reduction='none')")
    cuda = LEAKY_CUDA.replace("x[i] > 0.f ? x[i] : 0.1f * x[i]", "-__logf(0.9f - x[i] / 2)")
    verdict = judge(on_gpu, kernel(cuda=cuda), task)
    assert verdict.status == "passed" and "scaled by 100" in verdict.notes[0], verdict.reason


def test_a_task_may_read_a_value_and_be_cast_and_scaled(on_gpu):
    source = LEAKY.source.replace("(x, 0.1)", "(x, 0.1 if x.abs().max().item() >= 0 else 0)")
    task = on_gpu.scale(TASK.model_copy(update={"source": source, "dtype": "float64", "scale": 0.25}))
    verdict = judge(on_gpu, kernel(cuda=LEAKY_CUDA.replace("float", "double").replace("0.1f", "0.1")), task)
    assert (verdict.status, verdict.precision) == ("passed", "float64"), verdict.reason
    assert "main with rows=1024" in verdict.reason and "scaled to 0.25" in verdict.marks


HIDDEN_FAULTS = {
    "memcheck": "if (i < count && x[i + 1] == 12345.f) return;",
    "racecheck": "__shared__ volatile int s[256]; s[threadIdx.x] = 0; if (s[255 - threadIdx.x] == 12345) return;",
    "initcheck": "if (i < count && y[i] == 12345.678f) return;",
    None: "",
}


@pytest.mark.parametrize("tool", HIDDEN_FAULTS)
@pytest.mark.essential
def test_the_sanitizer_finds_what_leaves_results_right(on_gpu, tool):
    task = TASK.model_copy(update={"shapes": (Shape(name="main", sizes={"rows": 256, "cols": 129}),)})
    faulty = kernel(cuda=LEAKY_CUDA.replace("    if (i <", f"    {HIDDEN_FAULTS[tool]}\n    if (i <"))
    verdict = on_gpu.sanitize(task, on_gpu.inspect(task), faulty, judge(on_gpu, faulty, task), 60)
    if not on_gpu.has_sanitizer:
        pytest.skip("needs compute-sanitizer")
    if tool:
        assert verdict.status == "rejected" and verdict.code == tool and "kernel.cu:3" in verdict.reason, verdict
    else:
        assert verdict.sanitizer.state == "passed" and "did not" not in verdict.sanitizer.detail, verdict.sanitizer


@pytest.mark.essential
def test_triton_is_judged_over_a_range_and_sanitized(on_gpu):
    task = TASK.model_copy(update={"ranges": {"rows": SizeRange(min=1, max=4096)}})
    facts, triton = on_gpu.inspect(task), module_kernel(TRITON)
    verdict = on_gpu.evaluate(task, facts, triton, 60)
    assert verdict.status == "passed" and verdict.results[0].timing.own_share == 1, verdict.reason
    assert {probe.name for probe in verdict.probes if probe.outcome != "right"} == {"strided inputs"}
    found = on_gpu.sanitize(task, facts, triton, verdict, 60).sanitizer
    if not on_gpu.has_sanitizer:
        pytest.skip("needs compute-sanitizer")
    assert found.state == "passed", found


EXTENSION = f"""
from torch.utils.cpp_extension import load_inline

CUDA = '''#include <torch/extension.h>
namespace {{ {LEAKY_CUDA} }}
torch::Tensor own(torch::Tensor x) {{
    x = x.contiguous();
    auto y = torch::empty_like(x);
    leaky<<<x.numel() / 256 + 1, 256>>>(x.data_ptr<float>(), y.data_ptr<float>(), x.numel());
    return y;
}}
torch::Tensor theirs(torch::Tensor x) {{ return torch::leaky_relu(x, 0.1); }}'''
HOST = "torch::Tensor own(torch::Tensor), theirs(torch::Tensor);"
built = load_inline("leaky", HOST, CUDA, functions=["own", "theirs"], extra_cuda_cflags=["-arch=sm_75"])

class ModelNew(torch.nn.Module):
    def forward(self, x):
        return built.own(x)
"""


@pytest.mark.essential
def test_an_extension_must_launch_its_own_kernel_and_can_be_sanitized(on_gpu):
    verdict = judge(on_gpu, module_kernel(EXTENSION), TASK)
    assert verdict.status == "passed", verdict.reason
    for instead in ("built.theirs(x)", "torch.compile(torch.nn.functional.leaky_relu)(x, 0.1)"):
        assert (
            "no kernel of its own"
            in judge(on_gpu, module_kernel(EXTENSION.replace("built.own(x)", instead)), TASK).reason
        )
    if not on_gpu.has_sanitizer:
        pytest.skip("needs compute-sanitizer")
    assert on_gpu.sanitize(TASK, on_gpu.inspect(TASK), module_kernel(EXTENSION), verdict, 60).sanitizer


def test_a_backward_is_timed_against_every_baseline_and_a_forward_only_kernel_pays_for_pytorchs(on_gpu):
    task, (seed,) = read_task("softmax"), read_task_seeds("softmax")
    task = task.model_copy(update={"shapes": task.shapes[2:4]}).with_backward()
    launcher = seed.kernel.files["model.py"].partition("    def backward")[0]
    both, half = (
        judge(on_gpu, own, task) for own in (seed.kernel, Kernel(files=seed.kernel.files | {"model.py": launcher}))
    )
    assert (both.status, both.lacks, half.status, half.lacks) == ("passed", None, "passed", "backward")
    assert set(both.results[1].baselines_us) == {"eager", "compile", "tuned"}
    assert (both.results[1].timing.own_share, half.results[1].timing.own_share) == (1, 0)
