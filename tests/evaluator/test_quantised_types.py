"""float8, float4 and packed integers, as inputs, outputs, caches and weights."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import judge, stand_in_kernel, task_of

from kernelkiln.evaluator.correctness import weights
from kernelkiln.evaluator.correctness.redzones import bits
from kernelkiln.numerics.storage_types import decoded, snapped

E4M3, E5M2, E8M0, FP4 = (f"torch.{n}" for n in ("float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "float4_e2m1fn_x2"))
X = "torch.randn(64, 128).bfloat16()"
SCALE = "(s := x.float().abs().amax(1, True).clamp(min=1e-9) / 448)"
QUANTISED = f"(x.float() / {SCALE}).to({E4M3}), s"
TRUNCATED = f"((x.float() / {SCALE}).view(torch.int32) & -(2**20)).view(torch.float32).to({E4M3}), s"
EXPONENTS = f"(x.float().abs().amax(1) + 1).log2().ceil().exp2().to({E8M0})"
MATMUL_INPUTS = f"torch.randn(32, 64).to({E4M3}), torch.randn(48, 64).to({E4M3}), torch.rand(32, 1), torch.rand(1, 48)"
MATMUL = "torch._scaled_mm(x, w.T, a, b, out_dtype=torch.bfloat16)"
BYTES = "torch.randint(256, (16, 32), dtype=torch.uint8)"
NIBBLES = "torch.stack([x.view(torch.uint8) & 15, x.view(torch.uint8) >> 4], -1).float()"
CODES = "(x.abs() * 3).clamp(max=7).nan_to_num(0).byte()"
CACHE_INPUTS = f"torch.randn(4, 64).bfloat16(), torch.randn(500, 64).to({E4M3}), torch.randint(500, (4,))"
STORE = f"cache.__setitem__(at, (x.float() / 3).clamp(-448, 448).to({E4M3}))"
# A reference, its inputs and their names, what a kernel returns, and a phrase of the refusal or None.
CASES = {
    "e4m3 by a reciprocal": (QUANTISED, X, "x", f"(x.float() * (1 / {SCALE})).to({E4M3}), s", None),
    "e4m3 truncated": (QUANTISED, X, "x", TRUNCATED, "100% of them nearer to zero"),
    "e4m3 with a scale 3% off": (QUANTISED, X, "x", f"(x.float() / {SCALE} * 0.97).to({E4M3}), s", "check the scale"),
    "e4m3 with a row unwritten": (
        QUANTISED, X, "x",
        f"(q := torch.empty_like(x, dtype={E4M3}), q[1:].copy_((x.float() / {SCALE})[1:]))[0], s", "never written",
    ),
    "e5m2 rounded twice": (f"(x.float() * 0.3).to({E5M2})", X, "x", f"(x * 0.3).to({E5M2})", None),
    "e8m0": (EXPONENTS, X, "x", EXPONENTS, None),
    "e8m0 rounded down": (EXPONENTS, X, "x", EXPONENTS.replace("ceil", "floor"), "one step from the reference's"),
    "e8m0 input": (
        "x * (s.view(torch.uint8).to(x.dtype) - 127).exp2()", f"{X}, (torch.rand(64, 1) * 9 + 1).to({E8M0})", "x, s",
        "x * s.to(x.dtype)", None,
    ),
    "scaled matmul": (MATMUL, MATMUL_INPUTS, "x, w, a, b", "(x.float() @ w.float().T * a * b).bfloat16()", None),
    "scaled matmul with one scale": (
        MATMUL, MATMUL_INPUTS, "x, w, a, b", "(x.float() @ w.float().T * a * b.mean()).bfloat16()", "is wrong",
    ),
    "float4 input": (NIBBLES, f"{BYTES}.view({FP4})", "x", NIBBLES, None),
    "float4 input, swapped": (NIBBLES, f"{BYTES}.view({FP4})", "x", f"{NIBBLES}.flip(-1)", "is wrong"),
    "float4 output": (f"({CODES} * 17).view({FP4})", X, "x", f"({CODES} * 16 + {CODES}).view({FP4})", None),
    "float4 output, one half": (f"({CODES} * 17).view({FP4})", X, "x", f"{CODES}.view({FP4})", "is wrong"),
    "uint32": (
        "(x.long() >> 4).to(torch.uint32)", "torch.randint(2**32, (9, 9), dtype=torch.uint32)", "x",
        "(x.long() // 16).to(torch.uint32)", None,
    ),
    "uint32 read as signed": (
        "(x.long() >> 4).to(torch.uint32)", "torch.randint(2**32, (9, 9), dtype=torch.uint32)", "x",
        "(x.view(torch.int32) >> 4).view(torch.uint32)", "is wrong",
    ),
    "uint64 with one bit wrong": (
        "x.clone()", "torch.randint(2**62, (9, 9)).view(torch.uint64)", "x",
        "(x.view(torch.int64) | 1).view(torch.uint64)", "is wrong",
    ),
    "the bits of a float": ("x.view(torch.int16) >> 7", X, "x", "x.view(torch.int16) // 128", None),
    "cache": (STORE, CACHE_INPUTS, "x, cache, at", STORE.replace("at, (x.float()", "at.flip(0), (x.flip(0)"), None),
    "cache, scale 5% off": (STORE, CACHE_INPUTS, "x, cache, at", STORE.replace("/ 3", "/ 3.15"), "check the scale"),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_inputs_outputs_and_caches(on_stand_in, name):
    reference, inputs, arguments, returned, phrase = CASES[name]
    kernel = stand_in_kernel(f"return {returned}", arguments=arguments)
    verdict = judge(on_stand_in, kernel, task_of(reference, inputs, arguments))
    assert verdict.status == ("incorrect" if phrase else "passed"), verdict.reason
    assert (phrase or "") in verdict.reason


def test_quantising_and_a_scaled_matmul_on_either_device(verdict_of):
    reference, inputs, arguments, returned, _ = CASES["scaled matmul"]
    kernel = stand_in_kernel(f"return {returned}, {CASES['e4m3 by a reciprocal'][3]}", arguments=arguments)
    verdict = verdict_of(kernel, task_of(f"{reference}, {QUANTISED}", inputs, arguments))
    assert verdict.status == "passed" and not any("float64" in note for note in verdict.notes), verdict.reason


def buffer(name, value):
    return f"self.register_buffer('{name}', {value}); "


FP8_WEIGHT = f"self.w = torch.nn.Parameter(torch.randn(40, 32).to({E4M3}), requires_grad=False); "
INT4 = buffer("qweight", "torch.zeros(40, 16, dtype=torch.uint8)") + buffer("scales", "torch.full([40, 1], 0.01)")
UNPACKED = "(torch.cat([self.qweight & 15, self.qweight >> 4], 1).to(x.dtype) - 8)"
FP4_BYTES = "self.w.view(torch.uint8)"
FP4_WEIGHT = buffer("w", f"torch.zeros(40, 32, dtype=torch.uint8).view({FP4})")
# The task's constructor and weight, the kernel's, and how they are matched or None for a refusal.
WEIGHTS = {
    "float8": (FP8_WEIGHT, "self.w.to(x.dtype)", FP8_WEIGHT, "self.w.float()", "by_name"),
    "float8 held as bytes": (
        FP8_WEIGHT, "self.w.to(x.dtype)", buffer("raw", f"torch.randn(40, 32).to({E4M3}).view(torch.uint8)"),
        f"self.raw.view({E4M3}).float()", "by_value",
    ),
    "float8 expanded": (FP8_WEIGHT, "self.w.to(x.dtype)", FP8_WEIGHT + "self.f = self.w.float()", "self.f", "packed"),
    "float4": (FP4_WEIGHT, f"{FP4_BYTES}.to(x.dtype)", FP4_WEIGHT, f"{FP4_BYTES} * 1.0", "by_name"),
    "int4": (INT4, f"{UNPACKED} * self.scales", INT4, f"self.scales * {UNPACKED}", "by_name"),
    "int4 ignored": (INT4, f"{UNPACKED} * self.scales", INT4, "-8 * self.scales.expand(40, 32)", None),
    "int4's scales ignored": (INT4, f"{UNPACKED} * self.scales", INT4, f"0.01 * {UNPACKED}", None),
}  # fmt: skip


@pytest.mark.parametrize("name", WEIGHTS)
def test_quantised_weights(on_stand_in, name):
    constructor, weight, own_constructor, own_weight, matched = WEIGHTS[name]
    task = task_of(f"x @ ({weight}).T", "torch.randn(5, 32)", constructor=constructor)
    members = f"def __init__(self):\n    super().__init__()\n    {own_constructor}"
    kernel = stand_in_kernel(f"return x @ ({own_weight}).T", members=members)
    verdict = judge(on_stand_in, kernel, task.model_copy(update={"dtype": "float32"}))
    if matched:
        assert (verdict.status, verdict.weights) == ("passed", matched), verdict.reason
    else:
        assert verdict.reason.startswith("It ignores weights")


# A buffer's name, its values, and whether it is varied.
BUFFERS = [
    ("table", lambda: torch.randint(256, (64, 64), dtype=torch.uint8), True),
    ("b", lambda: torch.randint(-(2**31), 2**31, (64, 8), dtype=torch.int32), True),
    ("qweight", lambda: torch.zeros(8, 8, dtype=torch.uint32), True),
    ("w", lambda: torch.randint(-8, 8, (4, 4), dtype=torch.int8), True),
    ("weight_scale", lambda: torch.full([8, 4], 127, dtype=torch.uint8), True),
    ("exponents", lambda: torch.ones(64).to(torch.float8_e8m0fnu), True),
    ("codes", lambda: torch.full([64], 448).to(torch.float8_e4m3fn), True),
    ("mask", lambda: torch.ones(64, 64, dtype=torch.uint8).tril(), False),
    ("keep", lambda: torch.randint(2, (64, 64), dtype=torch.uint8), False),
    ("buckets", lambda: (torch.arange(64)[:, None] - torch.arange(64)).abs().to(torch.uint8), False),
    ("squares", lambda: (torch.arange(256) ** 2).to(torch.uint8), False),
    ("g_idx", lambda: torch.randperm(4096, dtype=torch.int32), False),
    ("step", lambda: torch.zeros((), dtype=torch.int32), False),
    ("scale", lambda: torch.full([8], 0.125), False),
]


@pytest.mark.parametrize(("name", "make", "is_varied"), BUFFERS, ids=[name for name, *_ in BUFFERS])
def test_quantised_buffers_are_varied_and_masks_and_tables_stay(name, make, is_varied):
    torch.manual_seed(0)
    module, before = torch.nn.Module(), make()
    module.register_buffer(name, after := before.clone())
    weights.randomise(module, kept=set())
    assert torch.equal(bits(after), bits(before)) != is_varied and decoded(after).isfinite().all()


@given(st.sampled_from([torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2]))
def test_exactly_the_neighbours_of_a_quantised_value_are_set_aside(dtype):
    values = decoded(torch.arange(256, dtype=torch.uint8).view(dtype))
    values = values[values.isfinite()].float().unique().bfloat16()
    got, exact = torch.meshgrid(values, values, indexing="ij")
    places = torch.arange(len(values))
    assert torch.equal(snapped(got, exact, dtype) == exact, (places[:, None] - places).abs() <= 1)
