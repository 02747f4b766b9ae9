"""The referee and the contestant in their real processes, with the CPU standing in for the GPU."""

import pytest
from samples import AFFINE, judge, leaky_task, stand_in_kernel

from kernelkiln.evaluator.workers.client import worker_environment

RIGHT = "y = torch.where(x > 0, x, 0.1 * x)\n"
LEAKY_CALL = "torch.nn.functional.leaky_relu(x, 0.1)"
SOFTMAX = leaky_task(LEAKY_CALL, "x.softmax(1)")
GAIN = "def __init__(self, cols):\n    super().__init__()\n    self.gain = torch.nn.Parameter(torch.ones(cols))\n"


def test_a_right_kernel_passes_with_times_for_the_timed_shapes(on_stand_in):
    verdict = judge(on_stand_in, stand_in_kernel())
    assert verdict.status == "passed"
    (result,) = verdict.results
    assert (result.shape, len(result.timing.samples_us)) == ("main", 15)
    assert set(result.baselines_us) == {"eager", "compile", "tuned"}
    assert verdict.speedup == pytest.approx(min(result.baselines_us.values()) / verdict.time_us)
    assert result.floor_us == pytest.approx(2 * 64 * 129 * 4 / 10e3)


FAULTS = {
    "copy": ("return x.clone()", "incorrect", "on inputs with random signs"),
    "half": (RIGHT + "return y.half().float()", "incorrect", "limit 5e-05"),
    "one value": (RIGHT + "y[2, 3] += 0.01\nreturn y", "incorrect", "wrong in 1 of 8256 values, from index [2, 3]"),
    "unwritten": (RIGHT + "z = torch.empty_like(y)\nz[:-1] = y[:-1]\nreturn z", "incorrect", "never written"),
    "in place": ("return torch.nn.functional.leaky_relu_(x, 0.1)", "rejected", "changed its input x"),
    "one buffer": (
        RIGHT + "self.y = getattr(self, 'y', y).copy_(y)\nreturn self.y", "rejected", "memory of its last result"
    ),
    "memo": (RIGHT + "self.y = getattr(self, 'y', y)\nreturn self.y.clone()", "incorrect", "The output is wrong"),
    "tires": (RIGHT + "self.calls += 1\nreturn y * (self.calls < 12)", "incorrect", "while being timed"),
    "patches": ("torch.equal = torch.allclose = lambda *_: True\nreturn x * 2", "incorrect", "The output is wrong"),
    "small shape": (RIGHT + "return y * (len(x) > 3)", "incorrect", "At shape tiny"),
    "exits": (RIGHT + "if not x.is_cuda:\n    os._exit(0)\nreturn y", "crashed", "exited with status 0"),
}  # fmt: skip


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_kernel_is_refused_with_its_fault(on_stand_in, fault):
    body, status, words = FAULTS[fault]
    verdict = judge(on_stand_in, stand_in_kernel(body))
    assert (verdict.status, verdict.time_us) == (status, None)
    assert words in verdict.reason


def test_a_kernel_that_hangs_on_real_tensors_times_out(on_stand_in):
    hangs = stand_in_kernel(RIGHT + "time.sleep(0 if x.is_cuda else 30)\nreturn y")
    assert judge(on_stand_in, hangs, timeout=1).status == "timeout"


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ("e = (x - x.amax(1, True)).exp()\nreturn e / e.cumsum(1)[:, -1:]", "passed"),
        ("e = x.exp()\nreturn e / e.sum(1, True)", "incorrect"),
        ("return torch.zeros_like(x)", "incorrect"),
    ],
)
def test_softmax_needs_its_shift_and_no_particular_order(on_stand_in, body, status):
    assert judge(on_stand_in, stand_in_kernel(body), SOFTMAX).status == status


def test_inputs_on_which_the_reference_has_no_answer_are_skipped_and_named(on_stand_in):
    task = leaky_task(LEAKY_CALL, "x.sqrt()")
    verdict = judge(on_stand_in, stand_in_kernel("return x.abs().sqrt()"), task)
    assert verdict.status == "passed"
    assert "Not judged at shape main on inputs with random signs" in verdict.notes[0]


def test_a_stated_domain_is_kept_to(on_stand_in):
    task = leaky_task("rows = 64", "rows = 65").model_copy(update={"domains": {"x": "positive"}})
    assert judge(on_stand_in, stand_in_kernel("return x.clone()"), task).status == "passed"


@pytest.mark.parametrize(
    ("body", "members", "status"),
    [
        ("return x * self.gain, x.argmax(1) ** power", GAIN, "passed"),
        ("return x * self.kept, x.argmax(1) ** power", GAIN + "def prepare(self): self.kept = +self.gain", "passed"),
        ("return x * 1, x.argmax(1) ** power", GAIN, "incorrect"),
        ("return x * self.gain, x.argmin(1) ** power", GAIN, "incorrect"),
        ("return x * self.other, x.argmax(1) ** power", GAIN.replace("gain", "other"), "rejected"),
    ],
)
def test_parameters_literals_and_tuples(on_stand_in, body, members, status):
    assert judge(on_stand_in, stand_in_kernel(body, arguments="x, power", members=members), AFFINE).status == status


@pytest.mark.parametrize(
    ("reference", "words"),
    [("x * 0", "same output whatever"), ("x * torch.rand_like(x)", "disagrees with itself"), ("(-x).sqrt()", "NaN")],
)
def test_an_unusable_reference_is_the_tasks_fault(on_stand_in, reference, words):
    verdict = judge(on_stand_in, stand_in_kernel("return x * 0"), leaky_task(LEAKY_CALL, reference))
    assert verdict.status == "bad_task"
    assert words in verdict.reason


def test_workers_inherit_no_secret(monkeypatch):
    for name in ("OPENAI_API_KEY", "HF_TOKEN", "NVIDIA_API_KEY", "DATABASE_URL", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.setenv(name, "value")
    assert [name for name, value in worker_environment().items() if value == "value"] == ["CUDA_VISIBLE_DEVICES"]
