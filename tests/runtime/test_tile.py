"""Compiling CUDA Tile C++, and finding its compiler."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelkiln.evaluator.gpu.known_gpus import known_gpu
from kernelkiln.records import Kernel
from kernelkiln.runtime import CompileError, DeviceFacts, Kernels, LaunchError, ToolchainError, nvcc, tile
from kernelkiln.runtime.compiler import compile_kernel
from kernelkiln.runtime.launch import Launch
from kernelkiln.runtime.sources import Source

TEXT = """\
#include <cuda_bf16.h>
#include <cuda_tile.h>
namespace ct = cuda::tiles;
template <class T, int N> __tile_global__ void fill(T* __restrict__ y, float value) {
    ct::store(y + ct::iota<ct::tile<int, ct::shape<N>>>(), ct::full<ct::tile<T, ct::shape<N>>>(T(value * SCALE)));
}
template __tile_global__ void fill<float, 64>(float*, float);
extern "C" __tile_global__ void plain(const int* x, long long count, bool flag) {}
__tile_global__ void plain_too(double* x) {}
namespace inner { __tile_global__ void plain_too() {} }
__global__ void simt(float* y) {}
"""
SOURCE = Source("kernel.cu", TEXT, ("-DSCALE=2.f", "-O3"))


@pytest.mark.tile
@pytest.mark.parametrize(
    ("name", "symbol", "parameters"),
    [
        ("fill<__nv_bfloat16, 4 * 2>", "_Z4fillI13__nv_bfloat16Li8EEvPT_f", "bfloat16*, float32"),
        ("plain", "plain", "int32*, int64, bool"),
        ("plain_too", "_Z9plain_tooPd", "float64*"),
        ("inner::plain_too", "_ZN5inner9plain_tooEv", ""),
    ],
)
def test_the_launched_kernel_is_told_from_the_others_in_its_cubin(name, symbol, parameters):
    binary = compile_kernel(SOURCE, name, "sm_90a")
    assert (binary.symbol, ", ".join(map(str, binary.parameters))) == (symbol, parameters)
    assert binary.cubin.startswith(b"\x7fELF") and b"/tmp" not in binary.cubin


@pytest.mark.tile
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("simt", "must name one __tile_global__ function"),
        ("absent", 'the launched name: error: identifier "absent" is undefined'),
        ("fill<float, 100>", r"^kernel\.cu\(5\): error"),
    ],
)
def test_an_error_names_the_models_line_and_no_path(name, message):
    with pytest.raises(CompileError, match=message) as caught:
        compile_kernel(SOURCE, name, "sm_90a")
    assert "launched.cu" not in str(caught.value) and "/include" not in str(caught.value)


@pytest.mark.tile
def test_a_gpu_that_is_too_old_is_not_the_kernels_fault():
    with pytest.raises(ToolchainError, match="fails on a test kernel for sm_75"):
        compile_kernel(SOURCE, "plain", "sm_75")


@pytest.mark.parametrize("flag", ["-ccbin=/bin/sh", "-Xcompiler", "--run", "-DA=`id`", "-DA=1 -I/", "-DA=1\n", "-I."])
def test_no_flag_can_name_a_program_or_reach_a_shell(flag):
    with pytest.raises(CompileError, match="Remove the flag"):
        tile.checked_flags([flag])


@pytest.mark.parametrize(
    ("banner", "has_assembler", "version"),
    [("V13.3.9", True, "13.3.9"), ("V14.0.1", True, "14.0.1"), ("V13.0.88", True, None), ("V13.4.1", False, None)],
)
def test_only_a_new_and_whole_toolkit_will_do(tmp_path, monkeypatch, banner, has_assembler, version):
    (program := tmp_path / "nvcc").write_text(f"#!/bin/sh\necho 'Cuda compilation tools, {banner}'\n")
    program.chmod(0o755)
    if has_assembler:
        (tmp_path / "tileiras").touch()
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv(nvcc.VARIABLE, str(program))
    if version:
        assert nvcc.find_nvcc.__wrapped__() == nvcc.Nvcc(program, version)
    else:
        with pytest.raises(ToolchainError, match=r"KERNELKILN_NVCC names .* which is not nvcc 13\.3 or newer"):
            nvcc.find_nvcc.__wrapped__()


def test_the_install_command_fills_a_folder_that_is_searched(tmp_path, monkeypatch):
    monkeypatch.delenv(nvcc.VARIABLE, raising=False)
    monkeypatch.setattr("sys.prefix", str(tmp_path / "my venv"))
    monkeypatch.setattr(nvcc, "_version", lambda program: "13.4" if program.is_relative_to(tmp_path) else None)
    with pytest.raises(ToolchainError, match=r"pip install --upgrade --target '.*/my venv/share/kernelkiln/nvcc' "):
        nvcc.find_nvcc.__wrapped__()
    (program := tmp_path / "my venv/share/kernelkiln/nvcc/nvidia/cu13/bin/nvcc").parent.mkdir(parents=True)
    program.touch(0o755)
    assert nvcc.find_nvcc.__wrapped__().program == program


@pytest.mark.parametrize(
    "change",
    [{"block": (128, 1, 1)}, {"shared_bytes": 16}, {"cluster": (2, 1, 1)}, {"cooperative": True}, {"dependent": True}],
)
def test_a_tile_launch_takes_only_a_grid(change):
    facts = DeviceFacts(**known_gpu("H100").model_dump())
    fields = {"grid": (6, 1, 1), "block": (1, 1, 1), "shared_bytes": 0, "cluster": None, "cooperative": False}
    Launch(SOURCE, "k", (), **fields).check_limits(facts)
    with pytest.raises(LaunchError, match="takes only grid"):
        Launch(SOURCE, "k", (), **fields | change).check_limits(facts)


def test_a_plain_launch_still_needs_its_block(tmp_path, monkeypatch):
    monkeypatch.setattr("kernelkiln.runtime.kernels._backend", object())
    (tmp_path / "kernel.cu").write_text("// no __tile_global__ here\n__global__ void k() {}")
    with pytest.raises(LaunchError, match="give block="):
        Kernels(tmp_path / "kernel.cu").launch("k", grid=1)


@given(st.lists(st.sampled_from(["__tile_global__", "__global__", "//", "/*", "*/", "\n", " "])).map("".join))
def test_the_records_and_the_runtime_agree_on_what_is_tile(text):
    assert (Kernel(files={"kernel.cu": text}).language == "tile") == Source("kernel.cu", text).is_tile
