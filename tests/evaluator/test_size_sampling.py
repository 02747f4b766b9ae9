import random

from exported import task_from
from hypothesis import given
from hypothesis import strategies as st
from samples import LEAKY

from kernelkiln.evaluator.inspection.range_samples import sample_range
from kernelkiln.records import FloatRange, Shape, SizeRange


@given(st.integers(0, 5000), st.integers(0, 10**6), st.sampled_from([1, 1, 3, 8]), st.integers(0, 99))
def test_a_range_is_sampled_at_its_ends_and_around_each_power_of_two(low, length, step, seed):
    allowed = SizeRange(min=low * step, max=(low + length) * step, multiple_of=step)
    sizes = sample_range(allowed, random.Random(seed))
    assert (sizes[0], sizes[-1]) == (allowed.min, allowed.max)
    assert all(size % step == 0 for size in sizes) and sizes == sorted(set(sizes))
    near_powers = {2**exponent + nudge for exponent in range(24) for nudge in (-1, 0, 1)}
    assert step > 1 or {size for size in near_powers if allowed.min <= size <= allowed.max} <= set(sizes)


def test_other_samples_are_random():
    first, second = (sample_range(SizeRange(min=1, max=4096), random.Random(seed)) for seed in (1, 2))
    assert first != second


def sampled(evaluator, task, field="in_range", **ranges):
    facts = evaluator.inspect(task.model_copy(update={"ranges": ranges}), with_neighbours=False)
    return [case.shape.sizes for case in getattr(facts, field)]


def test_two_ranges_meet_at_their_corners_and_every_declared_shape_is_swept(without_gpu):
    sizes = sampled(without_gpu, LEAKY, rows=SizeRange(min=1, max=70), cols=SizeRange(min=2, max=900))
    assert all({"rows": rows, "cols": cols} in sizes for rows in (1, 70) for cols in (2, 900))
    assert {1, 63, 64, 65} <= {at["rows"] for at in sizes} and {511, 512, 513} <= {at["cols"] for at in sizes}
    sizes = sampled(without_gpu, LEAKY, rows=SizeRange(min=1, max=70))
    assert {"rows": 65} in sizes and {"rows": 65, "cols": 5} in sizes


HEADS = task_from("""
    batch, heads, width = 4, 12, 1000

    class Model(nn.Module):
        def __init__(self, eps=1e-5):
            super().__init__()
            self.eps = eps

        def forward(self, x):
            return x + self.eps

    def get_inputs():
        return [torch.randn(batch, heads, width)]
""")


def test_the_batch_is_swept_at_the_shapes_own_width_and_the_width_is_swept_too(without_gpu):
    width = SizeRange(min=1, max=2048, compile_time=True)
    sizes = sampled(without_gpu, HEADS, batch=SizeRange(min=1, max=100), width=width)
    assert all({"batch": batch, "width": 1000} in sizes for batch in (1, 2, 3, 31, 32, 33, 100))
    assert {1, 1023, 1024, 1025, 2048} <= {at["width"] for at in sizes}


def test_the_sizes_at_which_a_grid_or_a_32_bit_index_overflows_are_sampled(without_gpu):
    batches = {at["batch"] for at in sampled(without_gpu, HEADS, batch=SizeRange(min=1, max=400_000))}
    limits = [(2**16, 12), *((limit, each) for limit in (2**31, 2**32) for each in (12_000, 48_000))]
    assert {-(-limit // each) + more for limit, each in limits for more in (0, 1)} <= batches


def test_kernels_are_timed_at_the_ends_and_at_odd_sizes_between(without_gpu):
    batches = [at["batch"] for at in sampled(without_gpu, HEADS, "timed_sizes", batch=SizeRange(min=1, max=1024))]
    assert batches == [1, 17, 65, 257, 1024]


def test_a_float_is_sampled_at_its_ends_at_every_named_shape(without_gpu):
    shapes = (Shape(name="a"), Shape(name="b", sizes={"batch": 1}))
    task = HEADS.model_copy(update={"shapes": shapes, "float_ranges": {"eps": FloatRange(min=1e-9, max=0.5)}})
    found = {case.name: case.facts.constructor_arguments for case in without_gpu.inspect(task).with_floats}
    assert len(found) == 6 and (found["a at eps=1e-09"], found["b at eps=0.5"]) == ("[1e-09]", "[0.5]")
