"""The limit does not rest on one lucky run of PyTorch."""

import pytest
import torch
from function_reference import refusal

from kernelkiln.numerics import decision


def softmax_backward(x, grad):
    y = x.softmax(1)
    return y * (grad - (y * grad).sum(1, True))


def in_another_order(x, grad):
    y = x.softmax(1)
    return y * grad - y * (y * grad).flip(1).sum(1, True)


def with_a_narrow_sum(x, grad):
    y = x.softmax(1)
    return y * (grad - (y * grad).sum(1, True).half().float())


def refused(kernel, draws):
    """Counts refusals on sharp rows, where the gradient of the largest value is a difference of nearly equal terms."""
    count = 0
    for seed in range(draws):
        torch.manual_seed(seed)
        x = torch.randn(2, 7)
        x[:, 0] += 10
        count += bool(refusal(softmax_backward, kernel, [x, torch.randn(2, 7)]))
    return count


def test_a_right_softmax_backward_passes_where_one_run_would_refuse_it():
    assert refused(in_another_order, 150) == 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decision, "NEARBY_RUNS", 0)
        assert refused(in_another_order, 150) > 0


def test_a_sum_in_half_precision_is_still_refused():
    assert refused(with_a_narrow_sum, 10) == 10
