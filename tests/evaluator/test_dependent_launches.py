"""A dependent launch may start before the kernel ahead of it ends, and must wait before it uses its tensors."""

import pytest
import torch
from samples import LEAKY, kernel, with_made_up_baselines

from kernelkiln.evaluator.correctness.dependent_launches import MAX_DELAYS_A_KERNEL, EarlyStarts
from kernelkiln.runtime.launch import Launch
from kernelkiln.runtime.sources import Source

CUDA = """
#include <kernelkiln_grid.h>

template <bool WAITS_FIRST> __global__ void leaky(const float* x, float* y, int count, float slope, int* counter) {
    int i = min(int(blockIdx.x * blockDim.x + threadIdx.x), count - 1);
    if (WAITS_FIRST) kiln::wait_for_previous_kernel();
    float value = *static_cast<const volatile float*>(x + i);
    kiln::wait_for_previous_kernel();
    y[i] = value > 0.f ? value : slope * value;
    if (kiln::is_last_block(counter, gridDim.x) && *static_cast<volatile int*>(counter)) y[0] = NAN;
}
"""
BODY = """
x = x.contiguous()
between, y, count = torch.empty_like(x), torch.empty_like(x), x.numel()
grid = dict(grid=count // 256 + 1, block=256)
kernels.launch("leaky<{}>", x, between, count, 1.0, kernels.workspace(1), **grid, dependent={})
kernels.launch("leaky<{}>", between, y, count, 0.1, kernels.workspace(1), **grid, dependent=True)
return y
"""


def launch(name, dependent):
    return Launch(Source("k.cu", ""), name, (), (1, 1, 1), (1, 1, 1), 0, None, False, dependent)


def test_inputs_are_held_back_until_an_ordinary_launch_has_waited_for_them():
    strided, made, delayed = torch.zeros(4, 6)[1:, :2], torch.zeros(5, dtype=torch.int16), []
    listener = EarlyStarts([strided], lambda: [made, made[:0]], delayed.append)
    for name, dependent in [("a", True), ("b", False), *[("c", True)] * 5]:
        listener(launch(name, dependent))
    spans = [[(span.data_ptr(), span.nbytes) for span in spans] for spans in delayed]
    own = (made.data_ptr(), 10)
    assert spans == [[(strided.data_ptr(), 4 * 14), own], *[[own]] * MAX_DELAYS_A_KERNEL]


def test_without_a_gpu_such_a_kernel_builds_and_waits_for_one(without_gpu):
    verdict = without_gpu.evaluate(LEAKY, without_gpu.inspect(LEAKY), kernel(BODY.format(1, True, 1), CUDA), 60)
    assert verdict.status == "needs_gpu" and verdict.reason.startswith("It builds"), verdict.reason


@pytest.mark.gpu
@pytest.mark.essential
@pytest.mark.parametrize(
    ("first_waits", "first_is_dependent", "second_waits", "passes"),
    [(1, True, 1, True), (0, False, 1, True), (0, True, 1, False), (1, False, 0, False)],
)
def test_a_read_before_the_wait_is_refused(on_gpu, first_waits, first_is_dependent, second_waits, passes):
    if on_gpu.gpu.capability < (9, 0):
        pytest.skip("needs compute capability 9.0")
    facts, candidate = on_gpu.inspect(LEAKY), kernel(BODY.format(first_waits, first_is_dependent, second_waits), CUDA)
    verdict = on_gpu.evaluate(LEAKY, facts, candidate, 60, with_made_up_baselines(on_gpu, facts))
    if passes:
        assert verdict.status == "passed" and not verdict.not_capturable, verdict.reason
    else:
        assert verdict.status == "incorrect" and "dependent launch" in verdict.reason, verdict.reason
