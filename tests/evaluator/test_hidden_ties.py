"""Sampling and routing through the whole judge, with its varied inputs and special values."""

import pytest
from samples import judge, stand_in_kernel, task_of

SORT = "x.float().softmax(1).sort(descending=True)"
FROM_THE_END = (
    "(lambda v, i: (v, x.shape[1] - 1 - i))(*x.float().softmax(1).flip(1).sort(descending=True, stable=True))"
)
SAMPLE = (
    "(lambda probs, order: order.gather(1, ((sums := (probs * (probs.cumsum(1) - probs < 0.9)).cumsum(1))"
    " > u[:, None] * sums[:, -1:]).int().argmax(1, True)))(*{})"
)
LOGITS = "(2 * torch.randn(12, 900)).bfloat16(), torch.rand(12)"
ROUTE = "(lambda top, at: (top.softmax(1)[..., None] * u[at]).sum(1))(*{})"
EXPERTS = "torch.randn(300, 16).bfloat16(), torch.randn(16, 24).bfloat16()"
SHUFFLED = "(lambda p: (lambda v, i: (v, p[i]))(*x[:, p].topk(3)))(torch.randperm(16, device=x.device))"
CAPACITY = "(lambda hot: hot * (hot.cumsum(0) <= 10))((x.float() == x.float().amax(1, True)).float())"
# A reference, its inputs, what a kernel returns, and whether that is right.
CASES = {
    "top-p": (SAMPLE.format(SORT), LOGITS, SAMPLE.format(FROM_THE_END), True),
    "top-p at 0.92": (SAMPLE.format(SORT), LOGITS, SAMPLE.format(FROM_THE_END).replace("0.9", "0.92"), False),
    "top-p with no shift": (
        SAMPLE.format(SORT), LOGITS,
        SAMPLE.format("((e := x.float().exp()) / e.sum(1, True)).sort(descending=True)"), False,
    ),
    "routing": (ROUTE.format("x.topk(3)"), EXPERTS, ROUTE.format(SHUFFLED), True),
    "routing without the last expert": (ROUTE.format("x.topk(3)"), EXPERTS, ROUTE.format("x[:, :15].topk(3)"), False),
    "capacity off by one": (CAPACITY, EXPERTS, CAPACITY.replace("<=", "<"), False),
}  # fmt: skip


def pair(name):
    reference, inputs, returned, _ = CASES[name]
    task = task_of(reference, inputs, "x, u").model_copy(update={"domains": {"u": "as_given"}})
    return stand_in_kernel(f"return {returned}", arguments="x, u"), task


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case[3]])
def test_another_order_among_ties_passes(verdict_of, name):
    verdict = verdict_of(*pair(name))
    assert verdict.status == "passed", verdict.reason


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case[3]])
def test_other_faults_are_refused(on_stand_in, name):
    assert judge(on_stand_in, *pair(name)).status == "incorrect"


def test_routing_by_rounded_scores_is_a_sound_task(on_stand_in):
    gate = "self.gate = torch.nn.Parameter(torch.randn(16, 16).bfloat16())"
    task = task_of(ROUTE.format("(x @ self.gate).topk(3)"), EXPERTS, "x, u", gate)
    in_float32 = ROUTE.format("(x.float() @ self.gate.float()).topk(3)")
    members = f"def __init__(self):\n    super().__init__()\n    {gate}"
    verdict = judge(
        on_stand_in, stand_in_kernel(f"return {in_float32}.bfloat16()", arguments="x, u", members=members), task
    )
    assert verdict.status == "passed", verdict.reason
