import contextlib
from types import SimpleNamespace

import pytest
import torch
from samples import LEAKY, judge, kernel, passed

from kernelkiln.evaluator import Fault
from kernelkiln.evaluator.tools import sanitizer
from kernelkiln.evaluator.tools.replay.initcheck import LIBRARY_OPERATOR, mark_tensor_maps
from kernelkiln.evaluator.tools.replay.job import ReplayJob
from kernelkiln.evaluator.tools.sanitizer import SanitizerOutcome, cases_to_sanitize, conclude, first_finding
from kernelkiln.records import Probe, SizeRange
from kernelkiln.runtime import TensorMap

# As compute-sanitizer of CUDA 13.0 prints them.
OUTPUT = """\
========= COMPUTE-SANITIZER
========= Uninitialized __global__ memory read of size 4 bytes
=========     at _Z3getPKfi+0x50 in /tmp/a.cu:5
=========     by thread (0,0,0) in block (0,0,0)
=========         Device Frame: _Z4initPf+0x20 in a.cu:9
=========\x20
a line that the kernel printed
========= Warning: Race reported between Write access at _Z4warpPf+0xa0 in a.cu:8
=========     and Read access at _Z4warpPf+0xb0 in a.cu:8 [128 hazards]
=========\x20
========= ERROR SUMMARY: 64 errors
"""


def outcome(finished, finding=None, started=True):
    return SanitizerOutcome(started=started, shapes_finished=finished, finding=finding, why_stopped="it ran past 60 s")


def test_only_findings_in_the_candidates_kernels_count():
    assert first_finding(OUTPUT, ["_Z4initPf"]).splitlines()[:2] == [
        "Uninitialized __global__ memory read of size 4 bytes",
        "at _Z3getPKfi+0x50 in a.cu:5",
    ]
    assert first_finding(OUTPUT, ["_Z4warpPf"]).startswith("Warning: Race reported")
    assert first_finding(OUTPUT, ["_Z4init"]) is None
    assert first_finding("========= COMPUTE-SANITIZER\n========= ERROR SUMMARY: 0 errors\n", []) is None


@pytest.mark.parametrize(
    ("declared", "extra", "state", "text"),
    [
        (outcome(2), outcome(1), "passed", "were run at small; large; odd."),
        (outcome(1), outcome(1), "passed", "racecheck did not get through large: it ran past 60 s"),
        (outcome(2), outcome(0, "Race"), "passed", "At the undeclared shape odd, racecheck found: Race"),
        (outcome(0), outcome(0), "incomplete", "did not get through small; large"),
        (outcome(0, started=False), outcome(0, started=False), "unavailable", "could not run here"),
    ],
)
def test_what_was_not_covered_is_said(declared, extra, state, text):
    found = conclude(["small", "large"], {"racecheck": declared}, ["odd"], {"racecheck": extra})
    assert found.state == state and text in found.detail


@pytest.mark.parametrize(("declared", "extra"), [(outcome(2, "Race"), outcome(1)), (outcome(0), outcome(1, "Race"))])
def test_a_finding_refuses_the_kernel(declared, extra):
    with pytest.raises(Fault, match="racecheck found a fault"):
        conclude(["small", "large"], {"racecheck": declared}, ["odd"], {"racecheck": extra})


def test_a_tool_that_stops_early_goes_on_from_there(monkeypatch):
    tries = {tool: [] for tool in sanitizer.TOOL_OPTIONS}

    def run(program, tool, job, seconds):
        tries[tool].append(job.shapes)
        if tool == "racecheck":
            return outcome(1) if len(tries[tool]) == 1 else outcome(1, "Race")
        return outcome(0 if tool == "memcheck" else len(job.shapes))

    monkeypatch.setattr(sanitizer, "start_tool_worker", lambda *_: contextlib.nullcontext())
    monkeypatch.setattr(sanitizer, "UntrustedWorker", lambda *_: SimpleNamespace(api=SimpleNamespace(run=run)))
    (found,) = sanitizer.run_tools(None, "", ReplayJob.model_construct(task=LEAKY), [("small", "large")])
    assert (found["racecheck"].shapes_finished, found["racecheck"].finding) == (2, "Race")
    assert tries["racecheck"] == [("small", "large"), ("large",)]
    assert (len(tries["memcheck"]), len(tries["initcheck"])) == (2, 1)


def test_small_and_ragged_shapes_come_first(without_gpu):
    def names(task, *right):
        verdict = passed(1).model_copy(
            update={"probes": [Probe(name="", shape=name, outcome="right") for name in right]}
        )
        return [[case.name for case in cases] for cases in cases_to_sanitize(task, without_gpu.inspect(task), verdict)]

    small, single = "main with cols=37, rows=37", LEAKY.model_copy(update={"shapes": LEAKY.shapes[:1]})
    assert names(LEAKY, small) == [["tiny", "main"], []]
    assert names(single, small) == [["main"], [small]]
    ranged = single.model_copy(update={"ranges": {"rows": SizeRange(min=2, max=3)}})
    assert names(ranged) == [["main with rows=2", "main with rows=3", "main"], []]


@pytest.mark.parametrize(
    ("name", "is_marked"),
    [
        *((name, True) for name in ("mm", "addmm", "addmm_", "_addmm_activation", "_scaled_mm", "convolution")),
        *((name, False) for name in ("empty", "empty_like", "cummax", "gamma", "view", "as_strided")),
    ],
)
def test_only_libraries_results_are_marked_as_written_for_initcheck(name, is_marked):
    assert bool(LIBRARY_OPERATOR.search(name)) == is_marked


def test_a_shape_that_is_left_to_memcheck_is_named_and_missed_only_by_that():
    outcomes = {"memcheck": outcome(1), "racecheck": outcome(1)}
    detail = conclude(["small", "large"], outcomes, [], {}, too_long=["large"]).detail
    assert "Only memcheck was run at large" in detail and detail.count("did not get through") == 1


def test_only_tensor_maps_of_new_tensors_are_rewritten_for_initcheck_and_keep_their_values(monkeypatch):
    monkeypatch.setattr(TensorMap, "_problem", lambda _: None)
    given, made, plain = (torch.arange(12.0).view(3, 4) for _ in range(3))
    arguments = TensorMap(given[1:], (1, 4)), TensorMap(made[:, :2], (1, 2)), plain, 7
    mark_tensor_maps(SimpleNamespace(arguments=arguments), [given])
    copied = []
    monkeypatch.setattr(torch.Tensor, "copy_", lambda span, _: copied.append((span.data_ptr(), span.nbytes)))
    mark_tensor_maps(SimpleNamespace(arguments=arguments), [given])
    assert copied == [(made.data_ptr(), 40)] and torch.equal(made, plain)


THROUGH_TMA = """
#include <kernelkiln_tma.h>
using namespace kiln;

// One warp copies x to `out` by TMA, 128 bytes at a time, and then another kernel reads it.
template <int ARRIVALS> __global__ void stage(const float* x, const __grid_constant__ CUtensorMap out, int pieces) {
    __shared__ alignas(128) float in[32], staged[32];
    __shared__ Pipeline<1> pipeline;
    if (threadIdx.x == 0) pipeline.init(ARRIVALS);
    __syncthreads();
    for (int i = 0; threadIdx.x == 32 && i < pieces; ++i) bulk_load(in, x + 32 * i, 128, pipeline.acquire(i, 128));
    for (int i = 0; threadIdx.x < 32 && i < pieces; ++i) {
        pipeline.wait(i);
        staged[threadIdx.x] = in[threadIdx.x];
        fence_async();
        sync_warps(1, 32);
        if (threadIdx.x < ARRIVALS) pipeline.release(i);
        if (threadIdx.x == 0) tma_store(out, staged, 0, i), store_commit(), store_wait<0>();
        sync_warps(1, 32);
    }
}
__global__ void leaky(float* y) {
    float& value = y[32 * blockIdx.x + threadIdx.x];
    value = value > 0.f ? value : 0.1f * value;
}
"""
THROUGH_TMA_BODY = """
from kernelkiln.runtime import TensorMap
y, pieces = torch.empty_like(x := x.contiguous()), x.numel() // 32
kernels.launch("stage<{}>", x, TensorMap(y.view(pieces, 32), (1, 32)), pieces, grid=1, block=64)
kernels.launch("leaky", y, grid=pieces, block=32)
return y
"""


@pytest.mark.gpu
@pytest.mark.essential
@pytest.mark.parametrize("arrivals", [32, 1])
def test_tma_stores_count_as_writes_and_an_arrival_for_a_whole_warp_is_explained(on_gpu, arrivals):
    if on_gpu.gpu.capability < (9, 0) or not on_gpu.has_sanitizer:
        pytest.skip("needs compute capability 9.0 and compute-sanitizer")
    task = LEAKY.model_copy(update={"shapes": LEAKY.shapes[:1]})
    candidate, facts = kernel(THROUGH_TMA_BODY.format(arrivals), THROUGH_TMA), on_gpu.inspect(task, False)
    verdict = on_gpu.sanitize(task, facts, candidate, passed(1), 60)
    if arrivals == 32:
        assert verdict.status == "passed" and verdict.sanitizer.state == "passed", verdict.reason
    else:
        assert verdict.code == "racecheck" and "arrive itself" in verdict.reason, verdict.reason


def test_the_kernel_with_tma_stores_builds(without_gpu):
    task = LEAKY.model_copy(update={"shapes": LEAKY.shapes[:1]})
    assert judge(without_gpu, kernel(THROUGH_TMA_BODY.format(32), THROUGH_TMA), task).reason.startswith("It builds")
