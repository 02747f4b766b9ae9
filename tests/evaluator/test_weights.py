"""How a task's weights reach a kernel's module."""

import pytest
from samples import AFFINE, GAIN_CONSTRUCTOR, judge, stand_in_kernel, task_of
from samples import GAIN as GAIN_TASK

NORMED = task_of(
    "self.norm(self.fc(x))",
    "torch.rand(9, 12)",
    constructor="self.fc = nn.Linear(12, 12); self.norm = nn.BatchNorm1d(12)",
)
SAME = "self.fc = torch.nn.Linear(12, 12); self.norm = torch.nn.BatchNorm1d(12)"
LOCAL = "fc = torch.nn.Linear(12, 12); self.norm = torch.nn.BatchNorm1d(12)"
RENAMED = (
    "fc = torch.nn.Linear(12, 12); self.w, self.b = fc.weight, fc.bias; self.register_buffer('mean', torch.zeros(12)); "
    "self.var = torch.ones(12); self.beta, self.gamma = (torch.nn.Parameter(torch.full([12], v)) for v in (0., 1.))"
)
BY_HAND = "(x @ self.w.T + self.b - self.mean) / (self.var + 1e-5).sqrt() * self.gamma + self.beta"
FOLDED = "; self.scale = self.norm.weight / (self.norm.running_var + 1e-5).sqrt()"

# A constructor, what forward returns, and how the weights are matched.
RIGHT = {
    "same names": (SAME, "self.norm(self.fc(x))", "by_name"),
    "another init": (SAME + "; torch.nn.init.normal_(self.fc.weight)", "self.norm(self.fc(x))", "by_name"),
    "scratch space": (SAME + "; self.scratch = torch.empty(99)", "self.norm(self.fc(x))", "by_name"),
    "renamed": (RENAMED, BY_HAND, "by_value"),
    "packed": (SAME + "; self.wt = self.fc.weight.T.contiguous()", "self.norm(x @ self.wt + self.fc.bias)", "packed"),
    "folded": (SAME + FOLDED, "(self.fc(x) - self.norm.running_mean) * self.scale + self.norm.bias", "packed"),
    "only packed": (
        LOCAL + "; self.wt, self.b = fc.weight.T.contiguous(), fc.bias", "self.norm(x @ self.wt + self.b)", "same_seed"
    ),
}  # fmt: skip
WRONG = {
    "no statistics": (SAME, "self.fc(x) / (1 + 1e-5) ** 0.5 * self.norm.weight + self.norm.bias"),
    "no norm at all": ("self.fc = torch.nn.Linear(12, 12)", "self.fc(x) / (1 + 1e-5) ** 0.5"),
    "packs, and no norm": (SAME + "; self.wt = self.fc.weight.T.contiguous()", "x @ self.wt + self.fc.bias"),
}


def with_constructor(constructor, expression):
    return stand_in_kernel(
        f"return {expression}", members=f"def __init__(self):\n    super().__init__()\n    {constructor}"
    )


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_kernel_passes_however_it_keeps_its_weights(on_stand_in, name):
    constructor, expression, matched = RIGHT[name]
    verdict = judge(on_stand_in, with_constructor(constructor, expression), NORMED)
    assert (verdict.status, verdict.weights) == ("passed", matched), verdict.reason
    assert any("weights" in note for note in verdict.notes) == (matched != "by_name")


@pytest.mark.parametrize("name", WRONG)
def test_a_kernel_that_ignores_weights_is_told_so(on_stand_in, name):
    verdict = judge(on_stand_in, with_constructor(*WRONG[name]), NORMED)
    assert verdict.status == "incorrect" and verdict.reason.startswith("It ignores weights")


GAIN = "def __init__(self, cols):\n    super().__init__()\n    self.gain = torch.nn.Parameter(torch.ones(cols))\n"


@pytest.mark.parametrize(
    ("body", "members", "status"),
    [
        ("return x * self.gain, x.argmax(1) ** power", GAIN, "passed"),
        ("return x * self.kept, x.argmax(1) ** power", GAIN + "def prepare(self): self.kept = +self.gain", "passed"),
        ("return x * 1, x.argmax(1) ** power", GAIN, "incorrect"),
        ("return x * self.gain, x.argmin(1) ** power", GAIN, "incorrect"),
    ],
)
def test_parameters_literals_and_tuples(on_stand_in, body, members, status):
    assert judge(on_stand_in, stand_in_kernel(body, arguments="x, power", members=members), AFFINE).status == status


@pytest.mark.parametrize(("training", "status"), [(False, "incorrect"), (True, "passed")])
def test_the_mode_is_eval_unless_the_task_says(on_stand_in, training, status):
    batchwise = "self.norm.train()(self.fc(x))"
    task = NORMED.model_copy(update={"training": training})
    assert judge(on_stand_in, with_constructor(SAME, batchwise), task).status == status


def test_a_kernel_that_fails_on_some_weights_only_is_not_said_to_ignore_them(on_stand_in):
    body = "ModelNew.calls += 1\nreturn (x + self.shift) * self.gain + (ModelNew.calls == 1)"
    verdict = judge(on_stand_in, stand_in_kernel(body, members=GAIN_CONSTRUCTOR), GAIN_TASK.with_backward(False))
    assert verdict.status == "incorrect" and verdict.reason.startswith("At shape"), verdict.reason
