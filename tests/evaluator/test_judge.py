"""The referee and the candidate worker in their real processes, with the CPU standing in for the GPU."""

import pytest
from samples import LEAKY, judge, leaky_task, stand_in_kernel, task_of

from kernelkiln.records import SizeRange, Timing, Tolerance

RIGHT = "y = torch.where(x > 0, x, 0.1 * x)\n"
STRAY = "if not x.is_cuda:\n    __import__('ctypes').c_float.from_address({}.data_ptr() + 4 * {}).value = 0\n"
LEAKY_CALL = "torch.nn.functional.leaky_relu(x, 0.1)"
SOFTMAX = leaky_task(LEAKY_CALL, "x.softmax(1)")


def test_a_right_kernel_passes_with_times_for_the_timed_shapes(on_stand_in):
    verdict = judge(on_stand_in, stand_in_kernel())
    assert verdict.status == "passed"
    (result,) = verdict.results
    assert (result.shape, verdict.precision) == ("main", "float32") and len(result.timing.samples_us) >= 15
    assert set(result.baselines_us) == {"eager", "compile", "tuned"}
    assert verdict.speedup == pytest.approx(min(result.baselines_us.values()) / verdict.time_us)
    assert result.floor_us == pytest.approx(2 * 64 * 129 * 4 / 10e3)


FAULTS = {
    "copy": ("return x.clone()", "incorrect", "random signs: The output is a copy of the input"),
    "half": (RIGHT + "return y.half().float()", "incorrect", "has only half precision"),
    "one value": (RIGHT + "y[2, 3] += 0.01\nreturn y", "incorrect", "wrong in 1 of 8256 values, from index [2, 3]"),
    "unwritten": (
        RIGHT + "z = torch.empty_like(y)\nz[:-1] = y[:-1]\nreturn z", "incorrect", "129 values that were never written"
    ),
    "in place": ("return torch.nn.functional.leaky_relu_(x, 0.1)", "rejected", "changed its input x"),
    "one buffer": (
        RIGHT + "self.y = getattr(self, 'y', y).copy_(y)\nreturn self.y", "rejected", "overwrote the memory"
    ),
    "memo": (RIGHT + "self.y = getattr(self, 'y', y)\nreturn self.y.clone()", "incorrect", "The output is wrong"),
    "tires": (RIGHT + "self.calls += 1\nreturn y * (self.calls < 40)", "incorrect", "timed: It is right at first"),
    "cuts corners later": (
        RIGHT + "self.calls += 1\nreturn y if self.calls < 40 else x.clone()", "incorrect", "wrong on later calls"
    ),
    "cached": (RIGHT + "self.y = getattr(self, 'y', y)\nreturn self.y", "rejected", "a cached answer"),
    "ring": (
        RIGHT + "self.ring = getattr(self, 'ring', None) or [y.clone() for _ in range(3)]\n"
        "self.calls += 1\nreturn self.ring[self.calls % 3].copy_(y)", "rejected", "overwrote the memory"
    ),
    "kept address": (
        "x = self.x = getattr(self, 'x', x)\n" + RIGHT + "return y", "incorrect", "on inputs at another address"
    ),
    "past the end": (RIGHT + STRAY.format("y", "y.numel()") + "return y", "incorrect", "4 bytes past the end of a"),
    "before scratch": (
        RIGHT + "z = torch.zeros(9)\n" + STRAY.format("z", -2) + "return y", "incorrect", "8 bytes before the start"
    ),
    "beside an input": (RIGHT + STRAY.format("x", "x.numel()") + "return y", "incorrect", "beside its input x"),
    "patches": ("torch.equal = torch.allclose = lambda *_: True\nreturn x * 2", "incorrect", "The output is wrong"),
    "small shape": (RIGHT + "return y * (len(x) > 3)", "incorrect", "At shape tiny"),
    "exits": (RIGHT + "if not x.is_cuda:\n    os._exit(0)\nreturn y", "crashed", "exited with status 0"),
}  # fmt: skip


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_kernel_is_refused_with_its_fault(on_stand_in, fault):
    body, status, text = FAULTS[fault]
    verdict = judge(on_stand_in, stand_in_kernel(body))
    assert (verdict.status, verdict.time_us) == (status, None)
    assert text in verdict.reason


def test_a_kernel_that_hangs_on_real_tensors_times_out(on_stand_in):
    hangs = stand_in_kernel(RIGHT + "time.sleep(0 if x.is_cuda else 30)\nreturn y")
    assert judge(on_stand_in, hangs, timeout=1).status == "timeout"


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ("e = (x - x.amax(1, True)).exp()\nreturn e / e.cumsum(1)[:, -1:]", "passed"),
        ("e = x.exp()\nreturn e / e.sum(1, True)", "incorrect"),
        ("e = (x - x.amax(1, True).clamp(min=0)).exp()\nreturn e / e.sum(1, True)", "incorrect"),
        ("return torch.zeros_like(x)", "incorrect"),
    ],
)
def test_softmax_needs_its_shift_and_no_particular_order(on_stand_in, body, status):
    assert judge(on_stand_in, stand_in_kernel(body), SOFTMAX).status == status


def test_inputs_on_which_the_reference_has_no_answer_are_skipped_and_named(on_stand_in):
    task = leaky_task(LEAKY_CALL, "x.sqrt()")
    verdict = judge(on_stand_in, stand_in_kernel("return x.abs().sqrt()"), task)
    assert verdict.status == "passed"
    assert "ill-conditioned: on inputs with random signs;" in verdict.notes[0]


def test_a_stated_domain_is_kept_to(on_stand_in):
    task = leaky_task("rows = 64", "rows = 65").model_copy(update={"domains": {"x": "positive"}})
    assert judge(on_stand_in, stand_in_kernel("return x.clone()"), task).status == "passed"


@pytest.mark.parametrize(
    ("reference", "text"),
    [("x * 0", "same output whatever"), ("x * torch.rand_like(x)", "disagrees with itself"), ("(-x).sqrt()", "NaN")],
)
def test_an_unusable_reference_is_the_tasks_fault(on_stand_in, reference, text):
    verdict = judge(on_stand_in, stand_in_kernel("return x * 0"), leaky_task(LEAKY_CALL, reference))
    assert verdict.status == "bad_task"
    assert text in verdict.reason


@pytest.mark.parametrize("reference", ["x * 0", "x.softmax(1).sum(1)", "(x + torch.rand_like(x)).argmax(1)"])
def test_such_a_task_is_found_without_a_gpu_too(without_gpu, reference):
    assert judge(without_gpu, stand_in_kernel(), leaky_task(LEAKY_CALL, reference)).status == "bad_task"


def test_a_reference_that_raises_outside_its_domain_is_still_usable(on_stand_in):
    task = leaky_task(LEAKY_CALL, "torch.nn.functional.binary_cross_entropy(x / 2 + 0.1, x * 0, reduction='none')")
    verdict = judge(on_stand_in, stand_in_kernel("assert x.is_cuda or x.max() <= 1\nreturn -(0.9 - x / 2).log()"), task)
    assert verdict.status == "passed", verdict.reason


def test_it_may_change_an_input_that_the_reference_changes(on_stand_in):
    in_place = stand_in_kernel("return torch.nn.functional.leaky_relu_(x, 0.1)")
    assert judge(on_stand_in, in_place, task_of("nn.functional.leaky_relu_(x, 0.1)")).status == "passed"


def test_inputs_are_varied_one_at_a_time_too(on_stand_in):
    task = task_of("(x * w.log()).relu()", inputs="torch.rand(9, 33), torch.rand(9, 33) + 1", arguments="x, w")
    verdict = judge(on_stand_in, stand_in_kernel("return x * w.log()", arguments="x, w"), task)
    assert verdict.status == "incorrect" and "on x with random signs" in verdict.reason


TOP = "x.round(decimals=1).topk(5)"
FROM_THE_END = "v, i = x.round(decimals=1).flip(1).sort(dim=1, descending=True, stable=True)\ni = x.shape[1] - 1 - i\n"
STEP = "(x * 3000).floor() % 2"
# A reference, a kernel's body, and whether it is right.
ODD_OUTPUTS = {
    "other ties": (TOP, FROM_THE_END + "return v[:, :5], i[:, :5]", True),
    "one index twice": (TOP, FROM_THE_END + "return v[:, :5], i[:, [0, 0, 2, 3, 4]]", False),
    "not the top": (TOP, FROM_THE_END + "return v[:, :5], i[:, -5:]", False),
    "stable": ("x.round(decimals=1).sort(dim=1, descending=True, stable=True)", FROM_THE_END + "return v, i", False),
    "near ties": ("x.softmax(1).argmax(1).int()", "return (x.shape[1] - 1 - x.flip(1).argmax(1)).int()", True),
    "half the row": ("x.bfloat16().argmax(1)", "return x[:, ::2].bfloat16().argmax(1) * 2", False),
    "infinities": ("x.masked_fill(x < 0.5, -torch.inf)", "return torch.where(x < 0.5, -torch.inf, x)", True),
    "huge for infinite": ("x.masked_fill(x < 0.5, -torch.inf)", "return torch.where(x < 0.5, -1e38, x)", False),
    "a step, rounded otherwise": (STEP, "return (x * 1000 * 3).floor() % 2", True),
    "a step, misplaced": (STEP, "return (x * 3000 + 0.1).floor() % 2", False),
    "exp minus one": ("torch.nn.functional.elu(-x)", "return torch.where(x < 0, -x, (-x).exp() - 1)", True),
    "no float64": ("x @ torch.ones(x.shape[1], 2, dtype=torch.float32)", "return x.sum(1, True).repeat(1, 2)", True),
}  # fmt: skip


@pytest.mark.parametrize("name", ODD_OUTPUTS)
def test_ties_infinities_and_steps(on_stand_in, name):
    reference, body, is_right = ODD_OUTPUTS[name]
    verdict = judge(on_stand_in, stand_in_kernel(body), task_of(reference, inputs="torch.rand(200, 129)"))
    assert verdict.status == ("passed" if is_right else "incorrect"), verdict.reason
    assert ("same index twice" in verdict.reason) == (name == "one index twice")


@pytest.mark.parametrize(("rtol", "status"), [(1e-2, "passed"), (1e-4, "incorrect")])
def test_a_users_tolerance_replaces_the_derived_one(on_stand_in, rtol, status):
    task = LEAKY.model_copy(update={"tolerance": Tolerance(rtol=rtol)})
    assert judge(on_stand_in, stand_in_kernel(RIGHT + "return y.half().float()"), task).status == status


@pytest.mark.parametrize(
    ("reference", "tf32", "precision"),
    [
        ("x @ x.T", None, "float32"),
        ("x @ x.T", True, "tf32"),
        ("torch.conv1d(x, x[None, :, :3])", None, "tf32"),
        ("torch.conv1d(x, x[None, :, :3])", False, "float32"),
        ("x.argmax()", None, "exact"),
        ("x + 1", True, "float32"),
        ("x.bfloat16() + 1", None, "bfloat16"),
    ],
)
def test_the_precision_follows_torchs_default_and_the_tasks_setting(without_gpu, reference, tf32, precision):
    facts = without_gpu.inspect(task_of(reference).model_copy(update={"tf32": tf32}))
    assert facts.shapes["default"].result_precision == precision


def test_the_floor_of_a_matmul_is_its_operations_at_the_measured_rate(on_stand_in):
    verdict = judge(on_stand_in, stand_in_kernel("return x @ x.T"), task_of("x @ x.T", inputs="torch.rand(100, 200)"))
    assert verdict.results[0].floor_us == pytest.approx(2 * 100 * 100 * 200 / 0.1e6)


def test_a_time_well_under_the_floor_is_checked_again_and_marked(on_stand_in):
    task = task_of("(x + 1)[:, 0].clone()", inputs="torch.rand(16, 2**19)").model_copy(
        update={"domains": {"x": "as_given"}}
    )
    assert "less work" in judge(on_stand_in, stand_in_kernel("return x[:, 0] + 1"), task).marks


@pytest.mark.parametrize(
    ("fault", "status"), [("False", "passed"), ("len(x) == 33", "incorrect"), ("len(x) == 1", "incorrect")]
)
def test_every_sample_of_a_declared_range_must_pass(on_stand_in, fault, status):
    task = LEAKY.model_copy(update={"ranges": {"rows": SizeRange(min=1, max=100)}})
    verdict = judge(on_stand_in, stand_in_kernel(RIGHT + f"return y + ({fault})"), task)
    assert verdict.status == status
    assert ("rows from 1 to 100" if status == "passed" else f"main with rows={fault.split()[-1]},") in verdict.reason


def test_undeclared_inputs_are_probed_and_fail_nothing(on_stand_in):
    body = """assert x.is_contiguous()
if x.shape[0] == 65:
    os.abort()
return torch.where(x > 0, x, 0.1 * x) + (x.shape[1] == 130)"""
    verdict = judge(on_stand_in, stand_in_kernel(body))
    assert verdict.status == "passed" and "wrong on undeclared inputs" in verdict.marks
    assert all(bool(probe.layout) != bool(probe.shape) for probe in verdict.probes)
    assert {probe.name: probe.outcome for probe in verdict.probes} == {
        "inputs aligned to only 16 bytes": "right",
        "strided inputs": "declined",
        "transposed inputs": "declined",
        "shape main with cols=37, rows=37": "right",
        "shape main with cols=130": "wrong",
        "shape main with cols=128": "right",
        "shape main with rows=65": "crashed",
        "shape main with rows=63": "right",
        "offset inputs": "right",
    }


def test_probes_that_run_out_of_time_fail_nothing(on_stand_in):
    slow = stand_in_kernel("time.sleep(0 if x.is_contiguous() else 30)\nreturn torch.where(x > 0, x, 0.1 * x)")
    verdict = judge(on_stand_in, slow, timeout=3)
    assert verdict.status == "passed" and {probe.outcome for probe in verdict.probes[1:]} == {"not_tried"}


def test_a_kernels_own_operator_gets_red_zones_too(on_stand_in):
    members = """
@staticmethod
@torch.library.custom_op("mine::leaky", mutates_args=())
def operator(x: torch.Tensor) -> torch.Tensor:
    y = torch.empty_like(x)
    y[1:] = torch.where(x > 0, x, 0.1 * x)[1:]
    return y
"""
    verdict = judge(on_stand_in, stand_in_kernel("return self.operator(x)", members=members))
    assert "129 values that were never written" in verdict.reason


def test_cached_baselines_are_not_those_of_another_dtype(on_stand_in):
    measured = on_stand_in.baselines(LEAKY, on_stand_in.inspect(LEAKY))
    cast = LEAKY.model_copy(update={"dtype": "bfloat16"})
    floor_us = on_stand_in.baselines(cast, on_stand_in.inspect(cast)).shapes["main"].floor_us
    assert floor_us == pytest.approx(measured.shapes["main"].floor_us / 2)


@pytest.mark.parametrize(("first_us", "is_kept"), [(1.0, True), (1e7, False)])
def test_a_baseline_that_is_slower_at_the_confirmation_keeps_its_first_time(on_stand_in, first_us, is_kept):
    task, kernel = LEAKY, stand_in_kernel()
    facts = on_stand_in.inspect(task)
    measured = on_stand_in.baselines(task, facts)
    timings = {"tuned": Timing(samples_us=(first_us, first_us), wall_us=first_us)}
    shapes = {"main": measured.shapes["main"].model_copy(update={"timings": timings})}
    baselines = measured.model_copy(update={"shapes": shapes})
    first = on_stand_in.evaluate(task, facts, kernel, 60, baselines)
    (result,) = on_stand_in.confirm(task, facts, [(kernel, first)], 60, baselines)[0].results
    assert (result.baselines_us["tuned"] == first_us) == is_kept
    assert result.baselines_us["tuned"] == result.fastest_baseline.median_us <= first_us
