import re

import pytest

from kernelkiln.runtime import CompileError, ToolchainError, compiler, headers
from kernelkiln.runtime.compiler import compile_kernel
from kernelkiln.runtime.sources import Source

ARCH = "sm_90a"


def build(text, kernel="k", flags=(), arch=ARCH):
    return compile_kernel(Source("kernel.cu", text, flags), kernel, arch)


def signature(text, kernel="k"):
    return [str(parameter) for parameter in build(text, kernel).parameters]


def test_parameters_come_from_the_real_signature():
    text = """
    #include <cuda_bf16.h>
    #include <cuda_fp16.h>
    struct Pair { int a; double b; };
    enum Mode { A, B };
    __global__ void k(const float* __restrict__ a, __half* b, volatile __nv_bfloat16* c, const void* d,
        int64_t e, size_t f, bool g, double h, Pair i, float4* j, Mode m, unsigned char n) {}
    """
    assert signature(text) == [
        "float32*", "float16*", "bfloat16*", "1-byte struct*", "int64", "uint64", "bool", "float64",
        "16-byte struct", "16-byte struct*", "int32", "uint8",
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("text", "kernel", "expected"),
    [
        ('extern "C" __global__ void k(long* p, long n) {}', "k", ["int64*", "int64"]),
        ("template <int N, class T> __global__ void k(T* p) {}", "k<4, double>", ["float64*"]),
        ("namespace a { __global__ void k() {} }", "a::k", []),
        ("static __global__ void __launch_bounds__(64) k(int a, int b) {}", "k", ["int32", "int32"]),
        ("#include <cuda.h>\n__global__ void k(const __grid_constant__ CUtensorMap m) {}", "k", ["128-byte struct"]),
    ],
)
def test_ways_to_declare_a_kernel(text, kernel, expected):
    assert signature(text, kernel) == expected


def test_every_stand_in_header_compiles_together_with_the_rest():
    includes = "".join(f"#include <{name}>\n" for name in headers.STAND_INS)
    assert build(includes + "__global__ void k() {}").cubin.startswith(b"\x7fELF")


HABITS = {
    "constants": ("", "constexpr float low = -INFINITY; *y = low + NAN + FLT_MAX + INT_MAX + M_PI + UINT32_MAX;"),
    "integers": ("", "int64_t a = n; long b = 2; uint c = 1; uintptr_t p = 0; *y = min(a, b) + max(b, a) + c + p;"),
    "std math": ("<cmath>", "*y = std::exp(*y) + std::sqrt(*y) + std::isnan(*y) + isinf(*y) + expf(*y);"),
    "std limits": ("<limits>", "*y = std::numeric_limits<float>::infinity() + std::size_t(1) + std::int32_t(1);"),
    "std traits": ("<type_traits>", "if constexpr (std::is_same_v<int, int>) *y = std::is_same<int, long>::value;"),
    "std algorithm": ("<algorithm>", "*y = std::min(*y, 1.f) + std::clamp(n, 0, 3); std::swap(y[0], y[1]);"),
    "std utility": ("<utility>", "auto p = std::make_pair(1, 2.f); *y = std::move(p.second);"),
    "printf": ("<stdio.h>", 'printf("%d", n); assert(n);'),
    "runtime": ("<cuda_runtime.h>", "*y = make_float4(1, 2, 3, 4).x;"),
    "math constants": ("<math_constants.h>", "*y = CUDART_INF_F;"),
    "pipeline": ("<cuda_pipeline.h>", "__shared__ float s[4]; __pipeline_memcpy_async(s, y, 16);"),
    "mma": ("<mma.h>", "nvcuda::wmma::fragment<nvcuda::wmma::accumulator, 16, 16, 16, float> f; *y = f.x[0];"),
    "groups": ("<cooperative_groups.h>", "cooperative_groups::this_grid().sync();"),
    "cub": ("<cub/block/block_reduce.cuh>", "*y = cub::BlockReduce<float, 64>().Sum(*y);"),
    "hopper ptx": ("", 'asm volatile("wgmma.fence.sync.aligned;");'),
}


@pytest.mark.parametrize("habit", HABITS)
@pytest.mark.slow
def test_what_nvcc_users_write_compiles(habit):
    header, body = HABITS[habit]
    include = f"#include {header}\n" if header else ""
    assert signature(f"{include}__global__ void k(float* y, int n) {{ {body} }}") == ["float32*", "int32"]


def test_a_source_may_define_the_constants_and_types_itself():
    text = """
    #define INFINITY __int_as_float(0x7f800000)
    typedef unsigned int uint32_t;
    typedef long long int64_t;
    __global__ void k(float* y) { *y = INFINITY; }
    """
    assert signature(text) == ["float32*"]


def test_an_error_names_the_users_line():
    with pytest.raises(CompileError, match=r'kernel\.cu\(2\): error: identifier "nope" is undefined'):
        build("__global__ void k(float* y) {\n *y = nope; }")


def test_an_unknown_kernel_is_explained_without_the_probe():
    with pytest.raises(CompileError, match="'other' must name one __global__ function") as caught:
        build("__global__ void k() {}", "other")
    assert "kernelkiln_signature" not in str(caught.value)


@pytest.mark.parametrize(
    ("header", "advice"), [("torch/extension.h", "device code only"), ("cub/cub.cuh", "block_reduce.cuh")]
)
def test_an_unusable_header_is_answered_with_its_replacement(header, advice):
    with pytest.raises(CompileError, match=advice) as caught:
        build(f"#include <{header}>\n__global__ void k() {{}}")
    assert not re.search(r"/\S*site-packages", str(caught.value))


def test_flags_reach_the_compiler_and_habitual_ones_are_harmless():
    text = "__global__ void k(TYPE* y) {}"
    flags = ("-DTYPE=short", "-O3", "--use_fast_math", "-std=c++17", "--expt-relaxed-constexpr")
    assert str(build(text, flags=flags).parameters[0]) == "int16*"
    with pytest.raises(CompileError, match="Remove the flag -I/tmp"):
        build(text, flags=("-I/tmp",))
    with pytest.raises(CompileError, match="nonsense"):
        build(text, flags=("--nonsense",))


@pytest.mark.parametrize("flags", [("-Xptxas", "-O3"), ("-O3", "-Xptxas", "-O3", "-O2"), ("-Xptxas",)])
def test_a_flag_for_ptxas_stays_with_it(flags):
    assert build("__global__ void k(float* y) { *y = 1; }", flags=flags).cubin.startswith(b"\x7fELF")


@pytest.mark.parametrize(("flag", "message"), [("-dlto", "no machine code"), ("-D", "invalid macro")])
def test_a_flag_that_builds_nothing_or_lacks_its_value_is_refused(flag, message):
    with pytest.raises(CompileError, match=message):
        build("__global__ void k(float* y) { *y = 1; }", flags=(flag,))


def test_an_architecture_that_nvrtc_lacks_is_not_the_kernels_fault():
    with pytest.raises(ToolchainError, match="sm_35"):
        build("__global__ void k() {}", arch="sm_35")


class TestCache:
    TEXT = "__global__ void k(int* y) { *y = 1; }"

    @pytest.fixture
    def compilations(self, monkeypatch, tmp_path):
        calls = []
        real = compiler._run_nvrtc
        monkeypatch.setenv("KERNELKILN_CACHE", str(tmp_path))
        monkeypatch.setattr(compiler, "_run_nvrtc", lambda *args: calls.append(args) or real(*args))
        return calls

    def build_as_a_new_process(self, text=TEXT, **options):
        compile_kernel.cache_clear()
        return build(text, **options)

    def test_the_same_build_is_read_from_disk(self, compilations):
        assert self.build_as_a_new_process() == self.build_as_a_new_process()
        assert len(compilations) == 1

    def test_source_flags_architecture_and_toolchain_are_all_in_the_key(self, compilations, monkeypatch):
        self.build_as_a_new_process()
        self.build_as_a_new_process(self.TEXT + " ")
        self.build_as_a_new_process(flags=("--use_fast_math",))
        self.build_as_a_new_process(arch="sm_80")
        found = compiler.find_toolchain()
        monkeypatch.setattr(compiler, "find_toolchain", lambda: type(found)("99.0", found.include_dirs, "new"))
        self.build_as_a_new_process()
        assert len(compilations) == 5

    def test_a_damaged_entry_is_rebuilt(self, compilations, tmp_path):
        first = self.build_as_a_new_process()
        (entry,) = (tmp_path / "cubins").iterdir()
        entry.write_bytes(entry.read_bytes()[:-100])
        assert self.build_as_a_new_process().parameters == first.parameters
        assert len(compilations) == 2

    def test_a_cache_that_cannot_be_written_is_done_without(self, compilations, tmp_path):
        (tmp_path / "cubins").write_text("a file in the way")
        assert self.build_as_a_new_process().symbol == "_Z1kPi"
