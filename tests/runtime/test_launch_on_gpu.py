import ctypes
import threading

import pytest
import torch

from kernelkiln.runtime import Kernels, LaunchError, TensorMap, device_facts

pytestmark = [pytest.mark.gpu, pytest.mark.essential]

kernels = Kernels("features.cu")


@pytest.fixture
def hopper():
    if device_facts().capability < (9, 0):
        pytest.skip("needs compute capability 9.0")


def zeros(count, dtype=torch.float32):
    return torch.zeros(count, dtype=dtype, device="cuda")


def test_every_kind_of_argument_arrives_whole():
    class Pair(ctypes.Structure):
        _fields_ = [("a", ctypes.c_int), ("b", ctypes.c_double)]

    y = zeros(9, torch.float64)
    kernels.launch("echo", y, True, -(2**40), 1.5, -3, 0.25, 3.0, Pair(7, 0.5), None, grid=1, block=1)
    assert y.tolist() == [1, -(2**40), 1.5, -3, 0.25, 3, 7, 0.5, 1]


def test_templates_and_three_dimensions():
    y = zeros(1, torch.int32)
    kernels.launch("count<int, 2>", y, grid=(2, 3, 4), block=(4, 2))
    kernels.launch("count<int, 2>", y, grid=0, block=1)
    assert y.item() == 2 * 24 * 8


def test_the_launch_goes_to_the_current_stream_and_so_into_a_graph():
    y = zeros(1)
    kernels.launch("count<float, 1>", y, grid=1, block=1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        kernels.launch("count<float, 1>", y, grid=1, block=1)
    for _ in range(3):
        graph.replay()
    assert y.item() == 4


def test_a_new_thread_can_launch():
    y = zeros(1)
    for _ in range(3):  # a later thread may get an earlier one's id
        thread = threading.Thread(target=lambda: kernels.launch("count<float, 1>", y, grid=1, block=5))
        thread.start()
        thread.join()
    assert y.item() == 15


def test_a_launch_sets_the_context_again_after_another_library_changed_it():
    from cuda.bindings import driver

    y = zeros(1)
    for _ in range(2):
        kernels.launch("count<float, 1>", y, grid=1, block=5)
        context = driver.cuCtxPopCurrent()[1]
    driver.cuCtxSetCurrent(context)
    assert y.item() == 10


def test_dynamic_shared_memory_up_to_the_limit():
    y, size = zeros(1, torch.int32), device_facts().max_shared_bytes_per_block
    kernels.launch("last_shared_word", y, size // 4, grid=1, block=32, shared=size)
    assert y.item() == size // 4 - 1


def test_a_cooperative_grid_synchronises():
    blocks = kernels.blocks_per_sm("after_grid_sync", block=128) * device_facts().sm_count
    y = zeros(2, torch.int32)
    kernels.launch("after_grid_sync", y, grid=blocks, block=128, cooperative=True)
    assert y.tolist() == [blocks * 128] * 2
    with pytest.raises(LaunchError, match="must fit on the GPU at once"):
        kernels.launch("after_grid_sync", y, grid=blocks + 1, block=128, cooperative=True)


def test_a_refused_launch_raises():
    with pytest.raises(LaunchError, match=r"block=\(64, 1, 1\)"):
        kernels.launch("last_shared_word", zeros(1, torch.int32), 1, grid=1, block=64, shared=4)


def test_clusters(hopper):
    y = zeros(8, torch.int32)
    kernels.launch("cluster_rank", y, grid=8, block=1, cluster=4)
    assert y.tolist() == [0, 1, 2, 3] * 2


def test_a_tensor_map_loads_its_tile(hopper):
    x, y = torch.randn(40, 64, device="cuda"), zeros(8 * 16)
    kernels.launch("load_tile", y, TensorMap(x, (8, 16)), 24, 32, grid=1, block=128)
    assert torch.equal(y.view(8, 16), x[24:32, 32:48])


def test_each_stream_and_each_graph_has_a_workspace_that_outlasts_a_larger_one():
    def count():
        kernels.launch("count<int, 2>", counters := kernels.workspace(3), grid=1, block=1)
        return counters

    graphs, taken = [torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()], [count(), count()]
    with torch.cuda.stream(torch.cuda.Stream()):
        taken.append(count())
    for graph in graphs:
        with torch.cuda.graph(graph):
            taken.append(count())
    assert len(larger := kernels.workspace(5000)) >= 5000 and not larger.any()
    for graph in (*graphs, graphs[1], graphs[1]):
        graph.replay()
    torch.cuda.synchronize()
    assert [int(counters[0]) for counters in taken] == [4, 4, 2, 2, 6]
    with pytest.raises(LaunchError, match=r"Use torch\.empty"):
        kernels.workspace(2**30)


def test_a_workspace_can_be_taken_inside_the_graphs_of_torch_compile():
    @torch.library.custom_op("kernelkiln_tests::counted", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        return x + kernels.workspace(1000)[:1]

    counted.register_fake(torch.empty_like)
    compiled = torch.compile(lambda x: counted(x + 1), backend="cudagraphs")
    with torch.no_grad():
        assert [compiled(zeros(1)).item() for _ in range(4)] == [1] * 4
