"""The reading of a kernel's machine code, on listings of real cubins."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import CHECKOUT

from kernelkiln.evaluator.tools import nsight, sass
from kernelkiln.evaluator.tools.replay.runner import _write_kernels
from kernelkiln.runtime.launch import Launch
from kernelkiln.runtime.sources import Source

MATMUL = (CHECKOUT / "kernelkiln/prompts/wgmma_example/kernel.cu").read_text()
INDEXED = """
__global__ void histogram(const int* x, int* y, int count) {
    int counts[64] = {};
#pragma unroll 1
    for (int i = 0; i < count; ++i) ++counts[x[i] % 64];
    *y = counts[count % 64];
}
__global__ void straight(int* y) { *y = 1; }
"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    disassembler = Path(pytest.importorskip("triton").__file__).parent / "backends/nvidia/bin/nvdisasm"
    monkeypatch.chdir(tmp_path)

    def read(text, *kernels):
        launches = [Launch(Source("k.cu", text), name, (), (1, 1, 1), (1, 1, 1), 0, None, False) for name in kernels]
        _write_kernels(0, launches, "sm_90a")
        return nsight.read_machine_code(str(disassembler), 0)

    return read


def test_the_main_loop_of_a_matmul_is_the_one_over_k(read):
    (line,) = read(MATMUL, "matmul<256, 4>")
    assert line.startswith("`matmul<256, 4>`: Its main loop has") and " 4 HGMMA" in line
    assert "STSM" not in line and "waited for" not in line and "spills" not in line


def test_wgmmas_that_ptxas_has_serialised_are_named(read):
    touched = MATMUL.replace("k > 0 || i > 0);", "k > 0 || i > 0);\nsums[0] *= rows;")
    assert touched != MATMUL and "Each wgmma is waited for" in read(touched, "matmul<256, 4>")[0]


def test_local_memory_in_the_loop_is_named_and_a_kernel_without_a_loop_is_not(read):
    (line,) = read(INDEXED, "histogram", "straight")
    assert line.startswith("`histogram`") and "2 of them load or store local memory" in line


LINES = [
    ".L_x_0:",
    ".L_x_1:",
    "/*0010*/ @P0 BRA `(.L_x_0) ;",
    "/*0020*/ BRA `(.L_x_1);",
    "/*0030*/ EXIT ;",
    "/*0*/ HMMA.16 R0 ;",
]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(LINES) | st.text(max_size=8), max_size=20))
def test_a_main_loop_ends_in_a_branch_and_holds_no_exit(lines):
    loop = sass.main_loop(sass.read_instructions("\n".join(["", ".text.k:", *lines]), "k"))
    assert not loop or (loop[-1].opcode == "BRA" and "EXIT" not in [one.opcode for one in loop])
