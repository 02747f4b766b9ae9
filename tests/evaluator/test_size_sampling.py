import random

from hypothesis import given
from hypothesis import strategies as st
from samples import LEAKY

from kernelkiln.evaluator.inspection.shapes import sample_range, shapes_in_range
from kernelkiln.records import SizeRange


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


def test_two_ranges_meet_at_their_corners_and_every_declared_shape_is_swept():
    both = LEAKY.model_copy(update={"ranges": {"rows": SizeRange(min=1, max=70), "cols": SizeRange(min=2, max=900)}})
    sizes = [shape.sizes for shape in shapes_in_range(both, random.Random(0))]
    assert {"rows": 1, "cols": 2} in sizes and {"rows": 70, "cols": 900} in sizes
    one = LEAKY.model_copy(update={"ranges": {"rows": SizeRange(min=1, max=70)}})
    sizes = [shape.sizes for shape in shapes_in_range(one, random.Random(0))]
    assert {"rows": 65} in sizes and {"rows": 65, "cols": 5} in sizes
