"""A kernel is captured in a CUDA graph and replayed: on a GPU, and in the emulator's recording of one."""

import pytest
from samples import LAUNCH, LEAKY, LEAKY_CUDA, kernel, with_made_up_baselines

TWO_SLOTS = (
    LEAKY_CUDA
    + """
// Adds to one slot, and clears the other for the next call.
__global__ void count(float* slots, int slot) { slots[slot] += 1, slots[1 - slot] = 0; }
"""
)
SLOTS = "def prepare(self):\n    self.slots = torch.zeros(2, device='cuda')\n"
START = f"y = torch.empty_like(x)\n{LAUNCH}\n"
COUNT = 'kernels.launch("count", self.slots, {0}, grid=1, block=1)\nreturn y * self.slots[{0}]'
# A launcher's body, its status, and whether it can be captured.
CASES = {
    "resets on the GPU": (START + "self.slots.zero_()\n" + COUNT.format(0), "passed", True),
    "alternates slots on the host": (START + "self.calls += 1\n" + COUNT.format("self.calls % 2"), "incorrect", True),
    "reads a value": (START + "return y * (float(x[0, 0]) != 12345)", "passed", False),
}


def check(evaluator, name):
    body, status, capturable = CASES[name]
    facts = evaluator.inspect(LEAKY)
    code = kernel(body, TWO_SLOTS, members=SLOTS)
    verdict = evaluator.evaluate(LEAKY, facts, code, 60, with_made_up_baselines(evaluator, facts))
    assert verdict.status == (status if evaluator.environment else status.replace("passed", "needs_gpu")), (
        verdict.reason
    )
    assert ("of a CUDA graph" in verdict.reason and "runs no Python" in verdict.reason) == verdict.refused
    return verdict, capturable


@pytest.mark.parametrize("name", CASES)
def test_replays_are_checked_in_emulation(without_gpu, name):
    verdict, _ = check(without_gpu, name)
    assert verdict.emulated


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_replays_are_checked_on_a_gpu(on_gpu, name):
    verdict, capturable = check(on_gpu, name)
    assert ("no CUDA graph" not in verdict.marks) == capturable
    assert verdict.refused or verdict.probes[0].outcome == "right", "a new process takes over after a failed capture"
