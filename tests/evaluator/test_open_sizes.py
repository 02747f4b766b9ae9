"""A task without ranges gets them inferred, and kernels are held to them."""

import pytest
from exported import task_from
from samples import judge, kernel, stand_in_kernel, with_made_up_baselines

from kernelkiln.evaluator.faults import Fault
from kernelkiln.evaluator.service import jobs
from kernelkiln.records import FloatRange, SizeRange

SMALL_GPU_BYTES = 2**26


def task(sizes, expression, inputs, arguments="x", constructor="pass", parameters="", init="", **fields):
    source = f"""
        {sizes}

        class Model(nn.Module):
            def __init__(self, {parameters}):
                super().__init__()
                {constructor}

            def forward(self, {arguments}):
                return {expression}

        def get_inputs():
            return [{inputs}]

        def get_init_inputs():
            return [{init}]
    """
    return task_from(source, **fields)


ROWS = task("rows, cols = 10, 6", "x.relu()", "torch.randn(rows, cols)")
NORM = task(
    "rows, cols = 10, 6",
    "x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps) * self.gain",
    "torch.randn(rows, cols)",
    constructor="self.gain, self.eps = nn.Parameter(torch.ones(cols)), eps",
    parameters="cols, eps=1e-6",
    init="cols",
)
INFERRED = {
    "a width is open, and may be compiled in": (ROWS, {"rows": (1, 2560, 1, False), "cols": (1, 12, 1, True)}),
    "a weight fixes its size": (NORM, {"rows": (1, 2560, 1, False)}),
    "a table of positions bounds the length": (
        task(
            "length = 40",
            "x + self.table[: len(x)]",
            "torch.randn(length, 8)",
            constructor="self.table = nn.Parameter(torch.ones(100, 8))",
        ),
        {"length": (1, 100, 1, False)},
    ),
    "a branch on the size bounds it": (
        task("rows = 100", "x * 2 if x.shape[0] < 300 else x * 3", "torch.randn(rows, 3)"),
        {"rows": (1, 299, 1, False)},
    ),
    "a view asks for multiples": (
        task("count = 64", "x.view(-1, 8).sum(1)", "torch.randn(count)"),
        {"count": (8, 16384, 8, False)},
    ),
    "a window asks for a least size": (
        task("length = 20", "nn.functional.max_pool1d(x, 5)", "torch.randn(2, 3, length)"),
        {"length": (5, 5120, 1, False)},
    ),
    "a cache must hold the tokens": (
        task(
            "tokens, capacity = 8, 32",
            "cache.index_put((slots,), x)",
            "torch.randn(tokens, 3), torch.randn(capacity, 3), torch.randperm(capacity)[:tokens]",
            arguments="x, cache, slots",
        ),
        {"tokens": (1, 32, 1, False), "capacity": (32, 8192, 1, False)},
    ),
    "a size that Model reads stays": (task("rows = 10", "x / rows", "torch.randn(rows, 3)"), {}),
    "a constructor's argument stays": (task("n = 10", "x * 2", "torch.randn(n)", parameters="n", init="n"), {}),
    "a list's length stays": (task("n = 3", "sum(x)", "[torch.randn(4) for _ in range(n)]"), {}),
}


@pytest.mark.parametrize("name", INFERRED)
def test_ranges_are_inferred_for_the_sizes_that_nothing_ties(without_gpu, name):
    given, expected = INFERRED[name]
    found = without_gpu.with_inferred_ranges(given)
    assert {name: tuple(dict(allowed).values()) for name, allowed in found.ranges.items()} == expected
    assert found.as_requested == given


def test_an_epsilon_is_open_in_the_constructor_or_in_forward(without_gpu):
    in_forward = task("", "x + eps * scale", "torch.randn(4), 0.01, 2.0", arguments="x, eps, scale")
    assert without_gpu.with_inferred_ranges(NORM).float_ranges == {"eps": FloatRange(min=1e-12, max=1e-3)}
    assert without_gpu.with_inferred_ranges(in_forward).float_ranges == {"eps": FloatRange(min=1e-12, max=0.01)}


def test_declared_ranges_and_fixed_sizes_are_left_as_they_are(without_gpu):
    declared = ROWS.model_copy(update={"ranges": {"rows": SizeRange(min=2, max=20)}})
    assert without_gpu.with_inferred_ranges(declared) == declared
    assert without_gpu.with_inferred_ranges(declared.as_set({"fixed_sizes": True})).ranges == {}


def test_a_float_range_must_name_a_float(without_gpu):
    with pytest.raises(Fault, match=r"float_ranges names epss, which is no float .* Did you mean eps"):
        without_gpu.inspect(NORM.model_copy(update={"float_ranges": {"epss": FloatRange(min=0.1, max=1)}}))


def test_inferred_ranges_are_narrowed_where_the_reference_is_unsound(on_stand_in, monkeypatch):
    monkeypatch.setattr(on_stand_in, "memory_bytes", SMALL_GPU_BYTES)
    monkeypatch.setattr(on_stand_in, "baselines", lambda _, facts: with_made_up_baselines(on_stand_in, facts))
    variance = task("rows = 10", "x.var(0)", "torch.randn(rows, 300)")
    prepared = jobs.Prepare(task=variance, infers_ranges=True).run(on_stand_in)
    assert prepared.task.ranges["rows"].min == 4 and prepared.task.as_requested == variance
    assert prepared.notes[0].startswith("kernels must be right for rows from 4 to ")


def test_the_reference_runs_all_over_the_ranges_of_a_cache_and_its_tokens(on_stand_in, monkeypatch):
    monkeypatch.setattr(on_stand_in, "memory_bytes", SMALL_GPU_BYTES)
    given = on_stand_in.with_inferred_ranges(INFERRED["a cache must hold the tokens"][0])
    assert len(given.ranges) == 2 and on_stand_in.checked(given, on_stand_in.inspect(given))[0] == given


def ranged(given, **ranges):
    return given.model_copy(update={"ranges": {"rows": SizeRange(min=1, max=300), **ranges}})


def test_a_kernel_that_is_wrong_only_in_the_range_is_refused_with_that_code(verdict_of):
    verdict = verdict_of(stand_in_kernel("y = x.relu()\ny[256:] = 0\nreturn y"), ranged(ROWS))
    assert (verdict.status, verdict.code) == ("incorrect", "in_range") and "from index [256, " in verdict.reason


@pytest.mark.parametrize(("eps", "status"), [("self.eps", "passed"), ("1e-6", "incorrect")])
def test_a_kernel_must_follow_another_epsilon(verdict_of, eps, status):
    members = "def __init__(self, cols, eps=1e-6):\n    super().__init__()\n    self.eps = eps\n"
    members += "    self.gain = torch.nn.Parameter(torch.ones(cols))\n"
    body = f"return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + {eps}) * self.gain"
    given = NORM.model_copy(update={"float_ranges": {"eps": FloatRange(min=1e-12, max=1e-3)}})
    verdict = verdict_of(stand_in_kernel(body, members=members), given)
    assert verdict.status == status and (status == "passed" or "at eps=1e-12" in verdict.reason)


@pytest.mark.parametrize(
    ("argument", "status"),
    [("x.shape[0]", "rejected"), ("x.shape[1]", "needs_gpu"), ("x.shape[0].bit_length()", "needs_gpu")],
)
def test_a_kernel_may_not_be_compiled_for_each_size_of_a_batch(without_gpu, argument, status):
    body = f'kernels.launch(f"idle<{{{argument}}}>", grid=1, block=1)\nreturn x.relu()'
    given = ranged(ROWS, cols=SizeRange(min=1, max=300, compile_time=True))
    verdict = judge(without_gpu, kernel(body, "template <int N> __global__ void idle() {}\n"), given)
    assert verdict.status == status and ("a new kernel for each value of rows" in verdict.reason) == verdict.refused


@pytest.mark.parametrize("machine_name", ["on_stand_in", pytest.param("on_gpu", marks=pytest.mark.gpu)])
def test_a_kernel_that_ships_is_timed_over_its_range(request, machine_name):
    evaluator, given, own = request.getfixturevalue(machine_name), ranged(ROWS), stand_in_kernel("return x.relu()")
    facts = evaluator.inspect(given, with_neighbours=False)
    verdict = evaluator.evaluate(given, facts, own, 60, with_made_up_baselines(evaluator, facts))
    job = jobs.Sanitize(task=given, facts=facts, kernel=own, timeout=60, verdict=verdict, times_sizes=True)
    timings = job.run(evaluator).verdicts[0].size_timings
    assert [timing.shape.sizes.get("rows") for timing in timings] == [None, 1, 11, 31, 97, 300]
    assert not any(timing.replayed_wall_us for timing in timings)  # its launcher calls a torch operator
