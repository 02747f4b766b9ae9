"""Runs each part of the device library. Products are of small integers, so that every type gives them exactly."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from library_kernels import PRODUCTS, TYPES, product_name
from samples import judge, task_of

from kernelkiln.prompts.render import WGMMA_EXAMPLE
from kernelkiln.runtime import Kernels, TensorMap, device_facts
from kernelkiln.tasks.kernel_reader import read_kernel

pytestmark = [pytest.mark.gpu, pytest.mark.essential]

portable, ampere, hopper = (Kernels(f"library/{name}.cu") for name in ("portable", "ampere", "hopper"))
HALVES = [torch.float16, torch.bfloat16]


@pytest.fixture(autouse=True)
def on_the_gpu():
    torch.manual_seed(0)
    with torch.device("cuda"):
        yield


@pytest.fixture
def from_ampere():
    if device_facts().capability < (8, 0):
        pytest.skip("needs compute capability 8.0")


@pytest.fixture
def on_hopper():
    if device_facts().capability != (9, 0):
        pytest.skip("needs compute capability 9.0")


def small(*shape, dtype=torch.float32):
    return torch.randint(-3, 4, shape).to(dtype)


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def same(found, expected):
    torch.testing.assert_close(found.double(), expected.double().expand_as(found), rtol=0, atol=0, equal_nan=True)


def replayed(launch, times=3):
    """Launches once, and then from a CUDA graph."""
    launch()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        launch()
    for _ in range(times - 1):
        graph.replay()


@pytest.mark.parametrize("dtype", HALVES)
def test_conversions_are_torchs(dtype):
    data, values, out = torch.arange(1024).to(torch.uint8), 100 * torch.randn(256, 4), ints(256, 10)
    values[0] = torch.tensor([1e4, -torch.inf, torch.nan, 1e-3])
    portable.launch(f"convert<{TYPES[dtype]}>", data.view(torch.int32), values, out, grid=1, block=256)
    nibbles = torch.stack([data & 15, data >> 4], -1).view(256, 2, 4).mT.flatten(1)
    same(out[:, :4].view(dtype), nibbles.int() - 8)
    same(out[:, 4:6].view(dtype), data.view(torch.float8_e4m3fn).float().view(256, 4))
    same(out[:, 6:7].view(dtype), values[:, :2].to(dtype))
    same(out[:, 7:9].view(torch.float32), values[:, :2].to(dtype))
    same(out[:, 9:].view(torch.float8_e4m3fn).float(), values.clamp(-448, 448).to(torch.float8_e4m3fn).float())


@pytest.mark.parametrize("threads", [32, 96, 160, 992, 1024])
def test_every_thread_gets_a_reductions_result_with_any_nan(threads):
    x, out = small(3, threads) + 10, torch.empty(3, threads, 4)
    x[1, -1], x[2, -2] = torch.nan, -50
    portable.launch("reduce", x, out, grid=3, block=threads)
    same(out[..., 0].unflatten(1, (-1, 8)), x.unflatten(1, (-1, 8)).sum(-1, keepdim=True))
    same(out[..., 1:], torch.stack([x.sum(1), x.amax(1), x.amin(1)], -1)[:, None])


@pytest.mark.parametrize("blocks", [1, 5, 1000])
def test_a_grids_reduction_leaves_its_counter_ready_for_a_replay(blocks):
    x, partials, counter, total = small(blocks, 96) + 1, torch.empty(blocks), ints(1), torch.zeros(())
    replayed(lambda: portable.launch("reduce_grid", x, partials, counter, total, grid=blocks, block=96))
    assert (total.item(), counter.item()) == (3 * x.sum().item(), 0)


@pytest.mark.parametrize("blocks", [1, 7, 100])
def test_each_tile_is_visited_once_in_grouped_order(blocks):
    visits, counter = ints(11, 3), ints(1)
    replayed(lambda: portable.launch("visit_tiles", visits, counter, 11, 3, 4, grid=blocks, block=1))
    order = torch.cat([part.view(3, -1).T for part in torch.arange(1, 34).split(12)])
    assert torch.equal(visits, 3 * order.int()) and counter.item() == 0


def test_a_grid_synchronises_again_and_again():
    blocks, counter = device_facts().sm_count, ints(1)
    values = torch.arange(blocks, dtype=torch.int32)
    replayed(lambda: portable.launch("rotate", values, counter, 25, grid=blocks, block=64, cooperative=True))
    same(values, torch.arange(blocks).roll(-75))


def test_one_warp_hands_aligned_shared_memory_to_another():
    portable.launch("hand_over", out := ints(32), grid=1, block=64, shared=4 + 1024)
    assert out.tolist() == [7] * 32


def test_philox_gives_its_published_answers():
    """Both are from Random123's known-answer vectors."""
    portable.launch("draw", zeros := ints(4), 0, 0, 0, grid=1, block=1)
    portable.launch("draw", ones := ints(4), -1, -1, -1, grid=1, block=1)
    found = [f"{word % 2**32:08x}" for word in (*zeros.tolist(), *ones.tolist())]
    assert " ".join(found) == "6627e8d5 e169c58d bc57ac4c 9b00dbd8 408f276d 41c83b0e a20bc7c6 6d5451fd"


def test_a_wait_that_nothing_ends_stops_its_kernel():
    script = f"""
import torch
from kernelkiln.runtime import Kernels
kernels = Kernels({str(Path(__file__).with_name("library") / "portable.cu")!r}, ["-DKILN_WAIT_TICKS=1"])
kernels.launch("wait_for", torch.zeros(1, dtype=torch.int32, device="cuda"), grid=1, block=32)
torch.cuda.synchronize()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=90)
    assert "illegal memory access" in done.stderr


@pytest.mark.parametrize("size", [4, 8, 16])
def test_an_asynchronous_copy_fills_with_zeros(from_ampere, size):
    x, out = torch.randint(1, 256, (32, size), dtype=torch.uint8), torch.ones(32, size, dtype=torch.uint8)
    ampere.launch(f"copy<{size}>", x, out, 20, grid=1, block=32)
    assert torch.equal(out[:20], x[:20]) and not out[20:].any()


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("is_k_by_n", [False, True])
def test_a_warps_product_has_the_documented_layouts(from_ampere, dtype, is_k_by_n):
    a, b, out = small(16, 16, dtype=dtype), small(16, 16, dtype=dtype), torch.empty(16, 16)
    ampere.launch(f"product<{TYPES[dtype]}, {int(is_k_by_n)}>", a, b, out, grid=1, block=32)
    same(out, a.double() @ (b if is_k_by_n else b.T).double())


def test_bulk_copies_go_both_ways(on_hopper):
    x, out = torch.arange(100, dtype=torch.int32), ints(100)
    hopper.launch("bulk_increment", x, out, grid=1, block=100, shared=6144)
    same(out, x + 1)


@pytest.mark.parametrize(("rank", "swizzle"), [(1, 0), (2, 32), (2, 128), (3, 64), (4, 0), (5, 128)])
def test_a_box_over_the_tensors_edge_is_loaded_with_zeros_and_stored_without_them(on_hopper, rank, swizzle):
    width = (swizzle or 64) // 4
    shape, box, start = (own[-rank:] for own in ([3, 2, 4, 9, width], [2, 1, 2, 8, width], [1, 1, 2, 3, 4]))
    x, found = torch.randint(1, 1000, shape, dtype=torch.int32), ints(*box)
    stored, window = torch.zeros_like(x), tuple(slice(at, at + side) for at, side in zip(start, box, strict=True))
    name = f"move_box<{swizzle}, {', '.join(map(str, reversed(start)))}>"
    maps = (TensorMap(own, box, swizzle) for own in (x, stored))
    hopper.launch(name, *maps, found, grid=1, block=found.numel(), shared=6144)
    same(found, torch.nn.functional.pad(x, [0, 4] * rank)[window])
    assert torch.equal(stored[window], x[window]) and stored.sum() == x[window].sum()


def test_a_pipeline_multicasts_over_a_cluster(on_hopper):
    x, sums = torch.randint(1000, (500, 64), dtype=torch.int32), ints(6, 64)
    hopper.launch("multicast_rows", TensorMap(x, (1, 32)), sums, 500, grid=6, block=96, cluster=2, shared=2048)
    same(sums, x.sum(0))


@pytest.mark.parametrize("blocks", [1, 3, 8])
def test_every_thread_gets_its_clusters_result(on_hopper, blocks):
    x, out = small(2, blocks * 96), torch.empty(2, blocks * 96, 2)
    x[1, -1] = 9
    hopper.launch("reduce_cluster", x, out, grid=2 * blocks, block=96, cluster=blocks)
    same(out, torch.stack([x.sum(1), x.amax(1)], -1)[:, None])


@pytest.mark.parametrize("product", PRODUCTS, ids=product_name)
def test_a_warpgroups_product_has_the_documented_layouts(on_hopper, product):
    k = product.swizzle // product.dtype.itemsize
    a, b, out = small(64, k), small(product.n, k), torch.empty(64, product.n)
    hopper.launch(product_name(product), a.to(product.dtype), b.to(product.dtype), out, grid=1, block=128, shared=41984)
    same(out, a.double() @ b.T.double())


def test_one_products_sums_are_the_next_ones_operand(on_hopper):
    a, b, out = small(64, 64, dtype=torch.half), small(256, 64, dtype=torch.half), torch.empty(2, 64, 64)
    hopper.launch("chained", a, b, out, 3, grid=1, block=384, shared=41984)
    same(out, 3 * a.double() @ b.T.double() @ b.double())


@pytest.mark.parametrize("tile", ["(256, 4)", "(128, 6)"])
def test_the_prompts_example_passes_the_judge_and_the_sanitizer(on_hopper, on_gpu, tile):
    """The sizes leave part of a tile in each dimension, and give some blocks two tiles."""
    task = task_of("a @ b.T", "torch.randn(2200, 328).bfloat16(), torch.randn(2056, 328).bfloat16()", "a, b")
    example = read_kernel(WGMMA_EXAMPLE)
    launcher = example.files["model.py"].replace("(256, 4), (128, 6)", tile)
    example = example.model_copy(update={"files": example.files | {"model.py": launcher}})
    verdict = judge(on_gpu, example, task)
    assert verdict.status == "passed", verdict.reason
    verdict = on_gpu.sanitize(task, on_gpu.inspect(task), example, verdict, 60)
    assert verdict.status == "passed" and verdict.sanitizer.state in ("passed", "unavailable"), verdict
