"""A dependent launch may start before the kernel ahead of it ends, and must wait before it uses its tensors."""

import pytest
import torch
from library_kernels import dependent_kernel
from samples import LEAKY, with_made_up_baselines

from kernelkiln.evaluator.correctness.dependent_launches import MAX_DELAYS_A_KERNEL, EarlyStarts
from kernelkiln.runtime.launch import Launch
from kernelkiln.runtime.sources import Source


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
    verdict = without_gpu.evaluate(LEAKY, without_gpu.inspect(LEAKY), dependent_kernel(), 60)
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
    facts, candidate = on_gpu.inspect(LEAKY), dependent_kernel(first_waits, first_is_dependent, second_waits)
    verdict = on_gpu.evaluate(LEAKY, facts, candidate, 60, with_made_up_baselines(on_gpu, facts))
    if passes:
        assert verdict.status == "passed" and not verdict.not_capturable, verdict.reason
    else:
        assert verdict.status == "incorrect" and "dependent launch" in verdict.reason, verdict.reason
