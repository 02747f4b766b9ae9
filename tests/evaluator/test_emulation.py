import gc
import random
import re
from types import SimpleNamespace

import pytest
import torch
from builtin_tasks import SIXTEEN
from emulated import FAULTS, FEATURES, ROWS, feature_pair, rows_kernel
from samples import LAUNCH, LEAKY, LEAKY_CUDA, judge, kernel, leaky_task, task_of, with_made_up_baselines

from kernelkiln.evaluator.correctness import kernel_checks, redzones
from kernelkiln.evaluator.emulation.program import translate
from kernelkiln.records import SizeRange
from kernelkiln.tasks.finder import builtin_names
from kernelkiln.tasks.task_reader import read_task, read_task_seeds

RIGHT = {"rows": (rows_kernel(), ROWS), **{name: feature_pair(name) for name in FEATURES}}
HUGE = leaky_task("rows = 64", "rows = 2**20").model_copy(update={"shapes": LEAKY.shapes[:1]})


def leaky(old, new):
    assert old in LEAKY_CUDA
    return kernel(cuda=LEAKY_CUDA.replace(old, new))


def test_a_tensor_that_only_holds_the_bytes_of_old_redzones_is_not_trimmed():
    with redzones.RedZones(torch.device("cpu"), 2**20):
        guarded = torch.empty(100)
    gc.collect()
    assert redzones.allocation_of(guarded) == range(guarded.data_ptr(), guarded.data_ptr() + 400)
    reused = torch.full([3 * redzones.REDZONE_BYTES], redzones.REDZONE, dtype=torch.uint8)
    assert len(redzones.allocation_of(reused)) == reused.nbytes


@pytest.mark.parametrize("name", SIXTEEN)
def test_the_seed_kernels_are_right_and_get_no_time(name, without_gpu, monkeypatch):
    # The draws are seeded, since about one in 200 puts a right softmax gradient past the limit: see docs/judge.md.
    monkeypatch.setattr(kernel_checks, "secrets", SimpleNamespace(randbits=random.Random(0).getrandbits))
    verdict = judge(without_gpu, read_task_seeds(name)[0].kernel, read_task(name).as_set({"fixed_sizes": True}))
    assert (verdict.status, verdict.emulated, verdict.advice, verdict.time_us) == ("needs_gpu", True, (), None)
    right = verdict.reason.partition("matches the reference at ")[2].removesuffix(".").split("; ")
    forward = "; ".join(shape for shape in right if "backward" not in shape)
    assert re.fullmatch(r"tiny; small; ragged with [^;(]+; large with [^;(]+", forward)
    assert sum("backward" in shape for shape in right) == 4 * read_task(name).backward


@pytest.mark.parametrize("name", RIGHT)
def test_plain_cudas_features_are_emulated(name, without_gpu):
    verdict = judge(without_gpu, *RIGHT[name])
    assert verdict.reason.endswith("it matches the reference at default."), verdict.reason
    assert not verdict.advice


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_refused_with_its_place(name, without_gpu):
    old, new, phrase = FAULTS[name]
    verdict = judge(without_gpu, rows_kernel(old, new), ROWS)
    assert (verdict.refused, verdict.emulated) == (True, True), verdict.reason
    assert re.search(phrase, verdict.reason), verdict.reason


@pytest.mark.parametrize(
    ("old", "new", "phrase"),
    [
        (
            "sum = warp_sum(sum);",
            "if (own < 8) sum = warp_sum(sum);",
            "line 6: .* a lane in its mask that waits at line 30",
        ),
        (
            "__syncthreads();  // read",
            "if (own % 2) __syncthreads();\nelse __syncthreads();",
            "line 30: .* waits at line 31",
        ),
    ],
)
def test_a_divergent_barrier_is_refused(old, new, phrase, without_gpu):
    """These could hang a GPU, so they are not among the faults above."""
    verdict = judge(without_gpu, rows_kernel(old, new), ROWS)
    assert (
        verdict.status == "rejected" and "a divergent barrier" in verdict.reason and re.search(phrase, verdict.reason)
    )


@pytest.mark.parametrize(
    ("old", "new", "phrase"),
    [
        ("    if (i", '    asm volatile("" ::: "memory");\n    if (i', "inline PTX (kernel.cu, line 3)"),
        ("__global__", "#include <mma.h>\nusing nvcuda::wmma::fragment;\n__global__", "tensor cores"),
        ("    if (i", "    __shared__ volatile int s[256];\n    s[threadIdx.x] = 0;\n    if (i", "volatile shared"),
        ("    if (i", "    for (int n = 0; n < 5000 && *(volatile float*)x != 2;) ++n;\n    if (i", "waiting for"),
        ("0.1f * x[i]", "__fmul_rz(0.1f, x[i])", "__fmul_rz (kernel.cu, line 3)"),
        ("i < count", "i < count && (1u << (count + 32)) != 5", "a shift"),
    ],
)
def test_an_unsupported_feature_needs_a_gpu_and_says_why(old, new, phrase, without_gpu):
    verdict = judge(without_gpu, leaky(old, new))
    assert (verdict.status, verdict.emulated) == ("needs_gpu", False)
    assert f"It was not emulated: the emulator does not cover {phrase}" in verdict.reason


def test_clusters_and_launchers_that_need_a_gpu(without_gpu):
    for launch, phrase in {
        LAUNCH.replace("block=256", "block=256, cluster=1"): "does not cover clusters",
        f"torch.cuda.Stream()\n{LAUNCH}": "needs a GPU to be checked",
    }.items():
        verdict = judge(without_gpu, kernel(f"y = torch.empty_like(x)\n{launch}\nreturn y"))
        assert (verdict.status, phrase in verdict.reason) == ("needs_gpu", True), verdict.reason


def test_a_launcher_cannot_hide_a_fault_by_catching_it(without_gpu):
    body = f"y = torch.empty_like(x)\ntry:\n    {LAUNCH}\nexcept Exception:\n    pass\nreturn x.maximum(0.1 * x)"
    verdict = judge(without_gpu, kernel(body, LEAKY_CUDA.replace("i < count", "i <= count")))
    assert (verdict.status, "out of bounds" in verdict.reason) == ("incorrect", True)


def test_a_pointer_inside_a_struct_may_be_followed(without_gpu):
    cuda = "struct Both { const float* x; float* y; };\n" + LEAKY_CUDA.replace(
        "const float* x, float* y, int count) {", "Both both, int count) {\n    auto [x, y] = both;"
    )
    launch = LAUNCH.replace("x, y,", 'struct.pack("PP", x.data_ptr(), y.data_ptr()),')
    verdict = judge(without_gpu, kernel(f"import struct\ny = torch.empty_like(x)\n{launch}\nreturn y", cuda))
    assert verdict.reason.endswith("matches the reference at tiny; main.")


def test_a_kernel_that_was_stopped_part_way_starts_afresh(without_gpu):
    cuda = "__device__ int busy;\n" + LEAKY_CUDA.replace(
        "    if (i < count) y[i] =",
        '    if (i == 0) {\n        if (atomicAdd(&busy, 1)) return;\n        if (count < 99) asm("");\n'
        "        busy = 0;\n    }\n    if (i < count) y[i] =",
    )
    verdict = judge(without_gpu, kernel(cuda=cuda))
    assert "matches the reference at main. It was not emulated at tiny" in verdict.reason and not verdict.advice


def test_past_its_budget_of_steps_the_emulator_says_how_far_it_came(without_gpu, monkeypatch):
    for steps, phrase in {600_000: "default (on only some kinds of input)", 1000: "too much work"}.items():
        monkeypatch.setattr("kernelkiln.evaluator.emulation.emulator.STEPS", steps)
        verdict = judge(without_gpu, rows_kernel(), ROWS)
        assert (verdict.status, verdict.advice, phrase in verdict.reason) == ("needs_gpu", (), True), verdict.reason


def test_a_mismatch_at_a_shrunk_shape_is_advice(without_gpu):
    verdict = judge(without_gpu, leaky("0.1f", "0.2f"), HUGE)
    assert (verdict.status, verdict.emulated) == ("needs_gpu", True)
    assert re.match(r"At shape main with rows=\d+, on inputs with random signs: The output is wrong", verdict.advice[0])


def test_a_fault_inside_a_declared_range_is_refused(without_gpu):
    ranged = HUGE.model_copy(update={"ranges": {"rows": SizeRange(min=1, max=2**20)}})
    verdict = judge(without_gpu, leaky("i < count", "i < count - (count < 200)"), ranged)
    assert (verdict.status, "At shape main with rows=1," in verdict.reason) == ("incorrect", True)


@pytest.mark.parametrize(
    ("old", "new", "phrase"),
    [
        (
            "    if (i < count) y[i] =",
            "    if (i == 0) y[count - 1] = 7;\n    if (i < count) y[i] =",
            "depends on the order",
        ),
        (
            "    if (i",
            "    for (unsigned n = 1; n != 0 && x[0] != n + 2.5f; n += 2 * (count > 0)) {}\n    if (i",
            "never to end",
        ),
        ("    if (i", "    if (i % 2) __syncthreads();\n    if (i", "line 3: a divergent barrier: thread 1 waits here"),
    ],
    ids=["order of threads", "endless loop", "skipped barrier"],
)
def test_undefined_behaviour_that_a_gpu_may_tolerate_is_advice(old, new, phrase, without_gpu):
    verdict = judge(without_gpu, leaky(old, new))
    assert (verdict.status, phrase in verdict.advice[0]) == ("needs_gpu", True)


def test_an_update_that_should_be_atomic_is_advice(without_gpu):
    body = 'y = x.new_zeros(len(x))\nkernels.launch("add", x, y, grid=len(x), block=129)\nreturn y'
    cuda = "__global__ void add(float* x, float* y) { y[blockIdx.x] += x[blockIdx.x * 129 + threadIdx.x]; }"
    (advice,) = judge(without_gpu, kernel(body, cuda), task_of("x.sum(1)")).advice
    assert "line 1: a race: thread 1 reads byte 0 of argument 2" in advice


def test_a_wrong_result_on_some_draws_is_not_blamed_on_a_race(without_gpu):
    task = task_of("x[n]", "torch.randn(8), (8 * torch.rand(1)).long()", "x, n")
    cuda = "__global__ void pick(const float* x, const int64_t* n, float* y) { *y = x[*n % 5]; }"
    wrong = kernel(
        'y = x.new_empty(1)\nkernels.launch("pick", x, n, y, grid=1, block=1)\nreturn y', cuda, arguments="x, n"
    )
    for verdict in (judge(without_gpu, wrong, task) for _ in range(3)):
        assert (verdict.status, verdict.advice) == ("incorrect", ()), verdict
        assert not re.search("order|stream|shared memory|address", verdict.reason)


def test_a_task_that_does_not_shrink_needs_a_gpu(without_gpu):
    verdict = judge(without_gpu, kernel(), task_of("x.relu()", "torch.rand(2**15, 2**10)"))
    assert (verdict.status, "does not shrink" in verdict.reason) == ("needs_gpu", True)


def test_a_missing_host_compiler_is_named(without_gpu, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "needs g++" in judge(without_gpu, kernel(), leaky_task("rows = 64", "rows = 63")).reason


@pytest.mark.parametrize(
    "text",
    [
        "extern __shared__ float s[];",
        "extern\n__shared__ __align__(sizeof(float4))\nunsigned char\ns [ ] ;",
        "extern __align__(16) __shared__ typename T::type s[][33];",
        "__shared__ extern int s[];",
    ],
)
def test_translation_keeps_line_numbers(text):
    translated = translate(f"{text}\nasm\nvolatile (x);\nextern int other[];")
    assert translated.split("\n").index("extern int other[];") == text.count("\n") + 3
    assert "(*const s)" in translated and "__shared__" not in translated and "KILN_PTX(" in translated


def judge_and_sanitize(evaluator, native, task):
    """Judges a kernel and then sanitizes it, since only the sanitizer finds some of the emulator's faults."""
    if not evaluator.has_sanitizer:
        pytest.skip("needs compute-sanitizer")
    facts = evaluator.inspect(task)
    verdict = evaluator.evaluate(task, facts, native, 60, with_made_up_baselines(evaluator, facts))
    verdict = verdict if verdict.refused else evaluator.sanitize(task, facts, native, verdict, 60)
    print(verdict.status, verdict.reason, verdict.sanitizer)
    return verdict


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*RIGHT, *builtin_names()])
def test_a_gpu_passes_the_same_kernels(name, on_gpu):
    verdict = judge_and_sanitize(on_gpu, *RIGHT.get(name) or (read_task_seeds(name)[0].kernel, read_task(name)))
    assert verdict.status == "passed", verdict.reason


@pytest.mark.gpu
@pytest.mark.parametrize("name", FAULTS)
def test_a_gpu_refuses_the_same_kernels(name, on_gpu):
    verdict = judge_and_sanitize(on_gpu, rows_kernel(*FAULTS[name][:2]), ROWS)
    assert verdict.refused and verdict.status not in ("compile_error", "bad_task"), verdict.reason
