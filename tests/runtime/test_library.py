"""What the device library's headers promise without a GPU: where they compile, and what prompts and exports get."""

import re
import subprocess
from pathlib import Path

import pytest
from library_kernels import DEPENDENT_CUDA, PRODUCTS, product_name
from samples import ENVIRONMENT, LEAKY, judge, kernel, task_of

from kernelkiln.evaluator.gpu.known_gpus import known_gpu
from kernelkiln.exporter.one_file import model_new
from kernelkiln.prompts.device_library import HEADERS, library_summary, read_header
from kernelkiln.prompts.render import WGMMA_EXAMPLE, PromptContext, PromptRenderer, count_tokens
from kernelkiln.runtime import CompileError
from kernelkiln.runtime.compiler import compile_kernel
from kernelkiln.runtime.nvcc import find_nvcc
from kernelkiln.runtime.sources import Source
from kernelkiln.runtime.toolchain import INCLUDE_FOLDER

pytestmark = pytest.mark.slow
SOURCES = {file.stem: file.read_text() for file in Path(__file__).with_name("library").iterdir()}
ARCHITECTURES = {(7, 5): "sm_75", (8, 0): "sm_80", (9, 0): "sm_90a", (10, 0): "sm_100a", (12, 0): "sm_120a"}
MATMUL = task_of("a @ b.T", "torch.randn(256, 64).bfloat16(), torch.randn(128, 64).bfloat16()", "a, b")


def compiles(text, name, arch="sm_90a", flags=()):
    return bool(compile_kernel(Source("kernel.cu", text, flags), name, arch).cubin)


@pytest.mark.parametrize("topic", [*HEADERS, "philox"])
def test_a_header_compiles_alone_on_the_architectures_that_it_names_and_no_other(topic):
    header = read_header(topic)
    text = f"#include <{header.name}>\n__global__ void idle() {{}}"
    for capability, arch in ARCHITECTURES.items():
        if header.works_on(capability):
            assert compiles(text, "idle", arch)
        else:
            with pytest.raises(CompileError, match="needs compute capability"):
                compiles(text, "idle", arch)


@pytest.mark.parametrize(
    ("source", "name", "arch"),
    [
        *(
            ("portable", f"convert<{kind}>", arch)
            for kind in ("__half", "__nv_bfloat16")
            for arch in ("sm_75", "sm_120a")
        ),
        ("ampere", "product<__nv_bfloat16, true>", "sm_80"),
        ("ampere", "copy<8>", "sm_100a"),
        ("hopper", "move_box<128, 0, 1, 2, 3, 4>", "sm_90a"),
        *(("hopper", product_name(product), "sm_90a") for product in PRODUCTS[::4]),
    ],
)
def test_the_gpu_tests_kernels_compile(source, name, arch):
    assert compiles(SOURCES[source], name, arch)


def test_a_bounded_wait_leaves_a_warpgroup_the_registers_that_it_asked_for():
    """With __trap() in the wait, ptxas keeps `chained` to the 168 registers that it starts with."""
    flags = ("-Xptxas", "--warn-on-spills", "-Xptxas", "--warning-as-error")
    assert compiles(SOURCES["hopper"], "chained", flags=flags)
    assert compiles((WGMMA_EXAMPLE / "kernel.cu").read_text(), "matmul<256, 4>", flags=flags)
    with pytest.raises(CompileError, match="spill"):
        compiles(SOURCES["hopper"].replace("staged.wait(0);", "if (!out) __trap();"), "chained", flags=flags)


def test_a_width_that_wgmma_lacks_is_named():
    with pytest.raises(CompileError, match="must be 8 or a multiple of 16"):
        compiles(SOURCES["hopper"], "product<__half, 24, 128, K_MAJOR, K_MAJOR>")


def test_the_summary_has_each_documented_declaration_and_each_is_tested():
    summary = library_summary((9, 0), has_matmuls=True)
    tested = "".join([*SOURCES.values(), DEPENDENT_CUDA, (WGMMA_EXAMPLE / "kernel.cu").read_text()])
    declarations = [line for line in summary.splitlines() if line.strip()[:2] not in ("", "//", "#i", "};")]
    texts = [(INCLUDE_FOLDER / read_header(topic).name).read_text() for topic in HEADERS]
    assert len(declarations) == sum(len(re.findall(r"///.*\n(?! *///)", text)) for text in texts)
    names = {re.search(r"(\w+)(\(| \{|;)", line)[1] for line in declarations}
    assert {name for name in names if name not in tested} == {"arrive_at", "in_block"}  # others call these
    assert "struct Pipeline {\n    // As Barrier::init. " in summary and "asm" not in summary
    assert summary.count("{\n") == summary.count("\n};") and count_tokens(summary) < 4000


@pytest.mark.parametrize(
    ("task", "gpu", "options", "expected"),
    [
        (LEAKY, "H100", {}, {"block_reduce", "cluster_reduce"}),
        (LEAKY, "A100", {}, {"block_reduce"}),
        (MATMUL, "A100", {}, {"block_reduce", "ldmatrix"}),
        (MATMUL, "B200", {}, {"block_reduce", "cluster_reduce", "ldmatrix", "tma_load"}),
        (MATMUL, "H100", {}, {"block_reduce", "cluster_reduce", "ldmatrix", "tma_load", "k_major", "matmul"}),
        (MATMUL, "H100", {"guided": False}, {"block_reduce", "cluster_reduce", "ldmatrix", "tma_load", "k_major"}),
        (MATMUL, "H100", {"guided": False, "short": True}, set()),
        (MATMUL, "H100", {"language": "triton"}, set()),
    ],
)
def test_a_prompt_teaches_what_its_task_and_its_gpu_can_use(without_gpu, task, gpu, options, expected):
    text = PromptRenderer().render(PromptContext("propose", task, without_gpu.inspect(task), known_gpu(gpu), **options))
    names = ("block_reduce", "cluster_reduce", "ldmatrix", "tma_load", "k_major", "matmul")
    assert {name for name in names if f"{name}(" in text.user} == expected


def test_a_template_of_nothing_leaves_the_library_out(without_gpu):
    brief = PromptContext("propose", MATMUL, without_gpu.inspect(MATMUL), ENVIRONMENT.gpu)
    assert "kiln" not in PromptRenderer({"library.md.j2": "{# nothing #}"}).render(brief).user


@pytest.mark.tile
def test_a_one_file_export_holds_each_header_once_and_nvcc_builds_it(tmp_path):
    example = (WGMMA_EXAMPLE / "kernel.cu").read_text()
    cuda = "\n".join([SOURCES["hopper"], example, "#include <kernelkiln_mma.h>", "auto used = matmul<128, 6>;"])
    exec(model_new(LEAKY, kernel(cuda=cuda), 1, ""), names := {})
    assert names["CUDA_SOURCE"].count("struct Barrier {") == 1 and "#include <kernelkiln" not in names["CUDA_SOURCE"]
    (tmp_path / "one.cu").write_text("#include <cstdint>\n#include <cstring>\n" + names["CUDA_SOURCE"])
    command = [find_nvcc().program, "-c", "-std=c++20", "-gencode=arch=compute_90a,code=sm_90a", "one.cu"]
    subprocess.run(command, cwd=tmp_path, check=True)


def test_the_emulator_leaves_a_kernel_that_uses_the_library_to_a_gpu(without_gpu):
    cuda = """#include <kernelkiln_reduce.h>
__global__ void total(const float* x, float* y) {
    const float sum = kiln::block_reduce(x[32 * blockIdx.x + threadIdx.x], kiln::Sum{});
    if (threadIdx.x == 0) y[blockIdx.x] = sum;
}"""
    body = 'y = x.new_empty(len(x))\nkernels.launch("total", x, y, grid=len(x), block=32)\nreturn y'
    verdict = judge(without_gpu, kernel(body, cuda), task_of("x.sum(1)", "torch.rand(5, 32)"))
    assert verdict.status == "needs_gpu" and "does not cover the device library" in verdict.reason
