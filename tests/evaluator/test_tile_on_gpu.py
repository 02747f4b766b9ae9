import pytest
from samples import judge

from kernelkiln.records import Shape
from kernelkiln.tasks.task_reader import read_task, read_tile_seeds

pytestmark = [pytest.mark.gpu, pytest.mark.tile]
# Each side of a vector's width, of a tile's, and of the step from one pass to two.
WIDTHS = (1, 7, 8, 4097, 8192, 8193, 12288)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_seed_is_right_at_any_width_in_both_passes(on_gpu, dtype):
    task = read_task("softmax")
    (seed,) = read_tile_seeds(task)
    shapes = (Shape(name=str(cols), sizes={"rows": 33, "cols": cols}, weight=cols == 4097) for cols in WIDTHS)
    task = task.model_copy(update={"shapes": tuple(shapes), "dtype": dtype}).with_backward(True)
    verdict = judge(on_gpu, seed.kernel, task)
    assert verdict.status == "passed", verdict.reason
    assert all(result.launches and result.timing.own_share == 1 for result in verdict.results)
    assert on_gpu.sanitize(task, on_gpu.inspect(task), seed.kernel, verdict, 60).sanitizer.state == "passed"
