"""What the prompts say of CUDA Tile C++, against its compiler and its header."""

import re

import pytest
from samples import LEAKY, kernel, reply_with, tile_kernel

from kernelkiln.errors import InputError
from kernelkiln.evaluator.gpu.known_gpus import known_gpu
from kernelkiln.prompts.parse import read_kernel_from
from kernelkiln.prompts.render import TEMPLATES, TILE_EXAMPLE, PromptContext, PromptRenderer
from kernelkiln.records import Reply
from kernelkiln.runtime.compiler import compile_kernel
from kernelkiln.runtime.nvcc import find_nvcc
from kernelkiln.runtime.sources import Source

GUIDE = "\n".join((TEMPLATES / name).read_text() for name in ("tile.md.j2", "tile_guide.md.j2"))
BLOCK = re.compile(r"```cuda\n(.*?)```", re.DOTALL)
HEAD, *SNIPPETS = BLOCK.findall(GUIDE)
# The guide's inline code, each piece in a kernel that has a tile `t` of 4x64 floats and pointers `p` to as many.
INLINE = """
using T = ct::tile<float, ct::shape<4, 64>>;
[[cutile::hint(0, occupancy = 2)]] __tile_global__ void pieces(float* __restrict__ pointer, int size, int64_t far) {
    auto p = ct::assume_aligned<16>(pointer) + far + ct::iota<ct::tile<int, ct::shape<4, 64>>>();
    T t = ct::load(p), a = ct::zeros<T>(), b = ct::full<T>(INFINITY);
    auto mask = t > 2.f;
    a = a + ct::select(mask, a, b) + ct::load_masked(p, mask, 0.f) + pointer[ct::assume_divisible<8>(size)];
    a = a + ct::sum(t, 1_ic) + ct::reduce_max(t, 1_ic) + ct::reduce_min(t, 1_ic) + ct::prod(t, 1_ic);
    a = a + ct::element_cast<float>(ct::max_element(t, 1_ic)) + ct::partial_sum(t, 1_ic);
    mask = mask & ct::any_of(ct::isnan(t), 1_ic) & ct::all_of(ct::isinf(t), 1_ic);
    a = ct::exp(ct::exp2(ct::log(ct::log2(ct::sqrt(ct::rsqrt(ct::tanh(ct::sin(ct::cos(ct::pow(a, t))))))))));
    a = ct::fma(ct::abs(ct::floor(ct::ceil(a))), ct::min(a, t), ct::max(a, 0.f)) * ct::rsqrt(pointer[0]);
    a = ct::tanh(ct::element_bitcast<float>(ct::element_bitcast<int>(a)), ct::round_approximate_t{});
    auto cube = ct::permute(ct::reshape(a, ct::shape<4, 8, 8>{}), ct::dimension_map<0, 2, 1>{});
    ct::store(p, a = ct::reshape(cube, ct::shape<4, 64>{}));
    auto half = ct::extract(ct::transpose(ct::transpose(a)), ct::shape<4, 32>{}, 0, 1);
    auto twice = [](auto x) { return x * 2.f; };
    a = twice(ct::cat(half, half, 1_ic)) + ct::broadcast(ct::sum(t, 0_ic), ct::shape<4, 64>{});
    ct::store_masked(p, a, mask);
}
"""


@pytest.mark.tile
@pytest.mark.parametrize("snippet", SNIPPETS, ids=lambda snippet: re.search(r"void (\w+)", snippet)[1])
def test_each_snippet_compiles_as_it_says(snippet):
    name = re.search(r"Launch as (\w+<.*?>)", snippet)[1]
    assert name.partition("<")[0] in compile_kernel(Source("kernel.cu", HEAD + snippet), name, "sm_90a").symbol


@pytest.mark.tile
def test_the_example_and_the_inline_code_compile():
    example = Source("kernel.cu", (TILE_EXAMPLE / "kernel.cu").read_text())
    assert len(compile_kernel(example, "scale<1024>", "sm_90a").parameters) == 4
    assert len(compile_kernel(Source("kernel.cu", HEAD + INLINE), "pieces", "sm_90a").parameters) == 3


@pytest.mark.tile
def test_each_name_is_in_the_header_and_in_code_that_is_compiled():
    header = (find_nvcc().program.resolve().parent.parent / "include/crt/cuda_tile.h").read_text()
    lists = [line for line in GUIDE.splitlines() if line.startswith(("- **Reductions", "- **Functions", "- **Shapes"))]
    names = set(re.findall(r"ct::(\w+)", GUIDE)) | set(re.findall(r"`([a-z_0-9]+)[`(<]", " ".join(lists)))
    names -= {"float", "erf"}
    assert len(names) > 50 and not re.search(r"\berf\b", header)
    assert [name for name in names if not re.search(rf"\b{name}\b", header)] == []
    assert [name for name in names if not re.search(rf"ct::{name}\b", "".join([HEAD, INLINE, *SNIPPETS]))] == []


def test_each_language_gets_only_its_own_advice(without_gpu):
    brief = PromptContext("propose", LEAKY, without_gpu.inspect(LEAKY), known_gpu("H100"))
    plain, tile = (
        PromptRenderer().render(PromptContext(**vars(brief) | {"language": name})) for name in ("cuda", "tile")
    )
    assert (plain.language, tile.language) == ("cuda", "tile") and "Tile" not in plain.system + plain.user
    assert all(snippet in tile.system for snippet in SNIPPETS) and "ct::assume_aligned" in tile.user
    assert not re.search("NVRTC|TensorMap|block=|__ldg|warp", tile.system + tile.user)
    with pytest.raises(InputError, match="do not ask for Tile"):
        PromptRenderer({"system.md.j2": "Write CUDA."}).render(PromptContext(**vars(brief) | {"language": "tile"}))


def test_a_reply_is_read_in_the_language_that_it_is_in():
    tile, plain = (Reply(text=reply_with(own), source="batch") for own in (tile_kernel(), kernel()))
    assert read_kernel_from(tile, None, "tile") == tile_kernel()
    assert read_kernel_from(plain, tile_kernel(), "tile") == kernel()
    assert read_kernel_from(tile, None) == tile_kernel()
    both = Reply(text=f"{tile.text}\n\nIn plain CUDA:\n```cuda\n{kernel().files['kernel.cu']}```", source="batch")
    assert read_kernel_from(both, None, "tile") == tile_kernel()
