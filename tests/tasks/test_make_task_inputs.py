import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from made_tasks import assert_computes_the_same, rebuilt, shapes_of
from torch import nn, randn

from kernelkiln import InputError, make_task
from kernelkiln.tasks.capture import layouts
from kernelkiln.tasks.capture.line_wrapping import MAX_LINE, wrapped
from kernelkiln.tasks.task_reader import read_task

pytestmark = pytest.mark.filterwarnings("error:make_task")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def drawn_like(inputs, folder, reference=lambda *values: [value.clone() for value in values], **sizes):
    return rebuilt(make_task(reference, inputs, folder), **sizes)[1]


def ranges_of(folder):
    return {name: (own.min, own.max, own.multiple_of) for name, own in read_task(folder).ranges.items()}


def test_inputs_keep_their_type_range_and_layout(tmp_path):
    image = (5 + 3 * randn(4, 9, 30, 30)).bfloat16().contiguous(memory_format=torch.channels_last)
    inputs = [image, torch.randint(2, 7, (500,), dtype=torch.int32), torch.rand(500) < 0.2, torch.rand(500) + 2]
    inputs += [torch.full([6, 6], -math.inf).triu(1), (200 * randn(600)).clamp(-448, 448).to(torch.float8_e4m3fn)]
    inputs += [torch.randint(256, (2000,), dtype=torch.uint8), torch.randint(-(2**31), 2**31, (99,), dtype=torch.int32)]
    inputs += [inputs[6].view(torch.float4_e2m1fn_x2), randn(8, 5, 3)[:, -1:], randn(1, 7).expand(3, 7)]
    drawn = drawn_like(inputs, tmp_path, lambda *values: values[0] + 1)
    assert [(t.dtype, t.shape) for t in drawn] == [(t.dtype, t.shape) for t in inputs]
    assert [t.squeeze().stride() for t in drawn] == [t.squeeze().stride() for t in inputs]
    assert (drawn[0].float().mean(), drawn[0].float().std()) == pytest.approx((5, 3), abs=0.3)
    assert drawn[1].unique().tolist() == [2, 3, 4, 5, 6]
    assert drawn[3].min() > 1.9
    assert torch.equal(drawn[4], inputs[4])
    assert drawn[5].float().isfinite().all()
    assert len(drawn[6].unique()) > 250


def test_a_slice_and_a_transpose_stay_so_at_other_sizes(tmp_path):
    inputs = [randn(2, 5, 24).chunk(3, -1)[1], randn(3, 1, 4, 6).transpose(1, 2)]
    chunk, heads = drawn_like(inputs, tmp_path, x0_dim1=7, x0_dim2=10, x1_dim2=9)
    assert chunk.stride() == randn(2, 7, 30).chunk(3, -1)[1].stride()
    assert heads.stride() == randn(3, 9, 4, 6).transpose(1, 2).stride()


@given(st.lists(st.tuples(*[st.integers(1, 3)] * 3, st.booleans()), min_size=1, max_size=4), st.randoms())
def test_any_view_is_drawn_with_its_strides(dimensions, rng):
    view = torch.empty([size * step + gap - 1 for size, step, gap, _ in dimensions])
    view = view[tuple(slice(0, size * step, step) for size, step, _, _ in dimensions)]
    view = view.expand([4 if size == 1 and expands else size for size, _, _, expands in dimensions])
    view = view.permute(rng.sample(range(view.ndim), view.ndim))
    names = {f"n{dim}": size for dim, size in enumerate(view.shape)} | {"torch": torch}
    exec(layouts.STRIDED, names)
    text = layouts.with_layout(view, list(names)[: view.ndim], lambda _, dims: f"torch.ones([{', '.join(dims)}])")
    made = eval(text, names)
    assert (made.shape, made.squeeze().stride()) == (view.shape, view.squeeze().stride())


@given(st.recursive(st.text("a,('\"# ", max_size=9), lambda inner: st.lists(inner) | st.tuples(inner), max_leaves=60))
def test_wrapping_keeps_a_value_and_shortens_its_lines(value):
    text = wrapped(f"value = {value!r}")
    assert eval(text.removeprefix("value = ")) == value
    assert max(map(len, text.splitlines())) <= MAX_LINE


def test_integers_keep_their_structure(tmp_path):
    inputs = [randn(40, 3), torch.arange(6).repeat(2, 1), torch.randperm(30), torch.tensor([0, 9, 11, 40])]
    inputs += [torch.rand(50, 8).topk(3).indices, torch.randint(9, (60,)).sort().values]
    _, positions, order, offsets, experts, ids = drawn_like(inputs, tmp_path, x0_dim0=70, x1_dim1=9, x2_dim0=12)
    assert (positions - positions[0, 0]).tolist() == [list(range(9))] * 2
    assert sorted(order.tolist()) == list(range(12))
    assert (offsets[0], offsets[-1], offsets.diff().min() >= 0) == (0, 70, True)
    assert all(len(set(row)) == 3 and max(row) < 8 for row in experts.tolist())
    assert ids.diff().min() == 0


def test_indices_follow_the_size_that_they_index(tmp_path):
    labels = torch.tensor([3, -100, 500, 7] * 16)
    _, drawn = drawn_like([randn(64, 1000), labels], tmp_path, F.cross_entropy, x_dim1=5)
    assert drawn.unique().tolist() == [-100, 0, 1, 2, 3, 4]


def test_indices_that_are_stored_at_do_not_repeat(tmp_path):
    def append(cache, slots, values):
        cache[slots] = values

    _, slots, _ = drawn_like([randn(99, 4), torch.tensor([70, 5]), randn(2, 4)], tmp_path, append, slots_dim0=99)
    assert sorted(slots.tolist()) == list(range(99))


def test_stored_values_keep_the_sizes_of_their_place(tmp_path):
    def append(cache, keys, positions):
        cache[torch.arange(len(keys)), :, positions] = keys

    folder = make_task(append, [randn(4, 2, 32, 8), randn(3, 2, 8), torch.tensor([5, 9, 2])], tmp_path)
    assert shapes_of(folder, cache_dim1=5, cache_dim3=6, keys_dim0=2) == [[4, 5, 32, 6], [2, 5, 6], [2]]


@pytest.mark.parametrize(
    ("is_used", "example", "ends"),
    [
        (lambda places, last: places < last, [3, 17, 9], (1, 6)),
        (lambda places, last: last > places, [3, 0, 9], (0, 6)),
        (lambda places, last: places <= last, [9, 9, 9], (0, 5)),
    ],
)
def test_lengths_span_the_positions_that_they_are_compared_with(is_used, example, ends, tmp_path):
    def total(pages, lengths):
        values = pages.flatten(1)
        return values * is_used(torch.arange(values.shape[1]), lengths[:, None])

    inputs = [randn(3, 5, 4), torch.tensor(example)]
    _, lengths = drawn_like(inputs, tmp_path, total, pages_dim0=200, pages_dim1=2, pages_dim2=3)
    assert (lengths.min(), lengths.max()) == ends


def test_a_fresh_optimisers_state_stays_positive_and_uniforms_stay_below_one(tmp_path):
    inputs = [torch.zeros(500), torch.tensor([0.93]), torch.tensor([0.3, 0.6]), torch.tensor([0.02])]
    variance, one, two, scale = drawn_like(inputs, tmp_path, x1_dim0=500, x2_dim0=500)
    assert variance.min() > 0 and variance.std() > 0
    assert all(0 <= own.min() < 0.1 and 0.9 < own.max() < 1 for own in (one, two))
    assert scale.max() < 0.04


def test_parameters_alone_do_not_take_the_gradient_from_other_inputs(tmp_path, without_gpu):
    task = read_task(make_task(lambda x, w: x * w, [randn(3, 4), nn.Parameter(randn(4))], tmp_path, backward=True))
    assert without_gpu.inspect(task, False).shapes["example, backward"].backward.of == ("x", "w")


def test_a_reference_that_reads_grad_is_refused(tmp_path):
    def step(param):
        if param.grad is not None:
            param.sub_(param.grad)

    (param := nn.Parameter(randn(4))).grad = randn(4)
    with pytest.raises(InputError, match="Pass gradients as arguments"):
        make_task(step, [param], tmp_path)


def test_a_range_that_leaves_an_equal_size_behind_is_named(tmp_path):
    def example(batch):
        return [randn(batch, 4, 8), randn(batch, 2, 8)]

    reference, ranges = lambda q, k: (-q, -k), {"q_dim0": (1, 9)}
    with pytest.warns(UserWarning, match="k_dim0 stays at 3"):
        make_task(reference, example(3), tmp_path / "one", ranges=ranges)
    folder = make_task(reference, example(3), tmp_path / "two", ranges=ranges, more_examples=[example(1)])
    assert shapes_of(folder, q_dim0=7) == [[7, 4, 8], [7, 2, 8]]


def test_masks_stay_masks(tmp_path):
    padding = torch.arange(7) < torch.tensor([[7], [3], [5]])
    additive = torch.zeros(3, 1, 1, 7).masked_fill(~padding[:, None, None], torch.finfo(torch.float32).min)
    inputs = [padding.long(), additive, torch.ones(2, 5).tril(3).bool(), randn(4, 9).softmax(-1)]
    padding, additive, causal, probabilities = drawn_like(inputs, tmp_path, x0_dim0=50, x2_dim0=4, x2_dim1=6)
    assert (padding.diff().max(), padding[:, 0].min(), padding.min()) == (0, 1, 0)
    assert set(additive.unique().tolist()) <= {0, torch.finfo(torch.float32).min}
    assert torch.equal(causal, torch.ones(4, 6).tril(2).bool())
    assert probabilities.sum(-1).tolist() == pytest.approx([1] * 4)
    assert read_task(tmp_path).domains == {"x1": "as_given", "x3": "as_given"}


def test_a_mask_takes_its_structure_from_the_example_that_shows_it(tmp_path):
    def example(batch, length):
        return [randn(batch, length, 9), torch.ones(length, 9).tril(2).bool().expand(batch, length, 9)]

    folder = make_task(lambda x, mask: x * mask, example(50, 1), tmp_path, more_examples=[example(1, 4)])
    _, (_, mask) = rebuilt(folder, x_dim0=2, x_dim1=5)
    assert (mask.stride(0), mask.tolist()) == (0, example(2, 5)[1].tolist())


@pytest.mark.parametrize("shape", [(8, 1, 32), (1, 32, 32), (32, 32, 32), (1, 1, 32)])
def test_batch_and_sequence_are_free_of_each_other_and_of_the_width(shape, tmp_path):
    folder = make_task(nn.LayerNorm(32), randn(shape), tmp_path, ranges={"x_dim0": (1, 64), "x_dim1": (8, 4096, 8)})
    assert shapes_of(folder, x_dim0=3, x_dim1=5) == [[3, 5, 32]]
    assert ranges_of(folder) == {"x_dim0": (1, 64, 1), "x_dim1": (8, 4096, 8)}


def test_the_sides_of_a_square_matmul_are_told_apart(tmp_path):
    folder = make_task(lambda a, b: a @ b, [randn(8, 8), randn(8, 8)], tmp_path)
    assert shapes_of(folder, a_dim0=2, a_dim1=3, b_dim1=4) == [[2, 3], [3, 4]]


def test_a_size_that_follows_from_others_is_written_so(tmp_path):
    def loss(logits, labels):
        return F.cross_entropy(logits.flatten(0, 1), labels)

    folder = make_task(loss, [randn(3, 5, 11), torch.randint(11, (15,))], tmp_path)
    assert shapes_of(folder, logits_dim0=4, logits_dim1=7) == [[4, 7, 11], [28]]


def test_examples_give_a_shape_each_and_ranges_that_run(tmp_path, without_gpu):
    def pooled(x, scale, eps):
        return x.unflatten(1, (-1, 4)).sum(2) * scale + eps

    more = [{"x": randn(6, 64), "scale": randn(6, 1), "eps": 0.25}, [randn(1, 8), randn(1, 1), 0.5]]
    folder = make_task(pooled, [randn(2, 16), randn(2, 1), 0.5], tmp_path, more_examples=more)
    task = read_task(folder)
    assert [tuple(shape.sizes.values()) for shape in task.shapes] == [(0.5, 2, 16), (0.25, 6, 64), (0.5, 1, 8)]
    assert ranges_of(folder) == {"x_dim0": (1, 6, 1), "x_dim1": (8, 64, 4)}
    assert without_gpu.inspect(task, False).in_range
    assert_computes_the_same(folder, pooled, x_dim0=5, x_dim1=12)


def test_a_reference_that_reads_values_is_tried_on_the_cpu(tmp_path):
    folder = make_task(lambda x, y: x * y.max().item() + y, [randn(4, 4), randn(4)], tmp_path)
    assert shapes_of(folder, x_dim0=2, x_dim1=3) == [[2, 3], [3]]


def test_sizes_that_cannot_change_alone_get_no_range_and_the_user_is_told(tmp_path):
    more = [[randn(6, 2), randn(4, 3)]]
    with pytest.warns(UserWarning, match="has no range"):
        make_task(lambda x, y: x.view(12) + y.view(12), [randn(3, 4), randn(2, 6)], tmp_path, more_examples=more)
    assert (len(read_task(tmp_path).shapes), ranges_of(tmp_path)) == (2, {})


@pytest.mark.parametrize(
    ("ranges", "phrase"),
    [
        ({"x_dim2": (1, 9)}, r"no size that can change. Those are: x_dim0 \(2\), x_dim1 \(8\)"),
        ({"x_dim1": (1, 9)}, "does not run over all of the ranges: at x_dim1="),
        ({"x_dim0": (9, 1)}, "min is above max"),
        ({"x_dim0": 9}, "ranges must be a dict"),
    ],
)
def test_a_wrong_range_is_named(ranges, phrase, tmp_path):
    module = nn.Sequential(nn.Linear(16, 4), nn.Unflatten(1, (-1, 4)))
    with pytest.raises(InputError, match=phrase):
        make_task(module, randn(2, 8, 16), tmp_path, ranges=ranges)
