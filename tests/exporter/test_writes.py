"""Exported operations that write their inputs or buffers, return views, or take tensors with gaps."""

import copy
import importlib
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from exported import compiled, example, falls_back, like_the_reference, on_stand_in_gpu, run_self_test, task_from
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import stand_in_kernel, task_of

from kernelkiln.exporter.dispatch_table import make_spec
from kernelkiln.exporter.export_runtime.views import OverlapCheck, by_slices
from kernelkiln.exporter.selection import CannotExport
from kernelkiln.records import SizeRange, TaskFacts


@dataclass
class PagedCache:
    keys: torch.Tensor
    values: torch.Tensor


def append_arguments(tokens=5):
    torch.manual_seed(0)
    _, k, v = torch.randn(tokens, 4, 64).bfloat16().split([2, 1, 1], dim=1)
    cache = PagedCache(*torch.randn(2, 3, 16, 1, 64).bfloat16().clone())
    return (k, v), {"cache": cache, "slots": torch.randperm(48)[:tokens]}


def test_a_cache_of_the_callers_own_class_is_written(write):
    written = write(example("kv_append", ranges={"tokens": SizeRange(min=1, max=48)}), like_the_reference())
    assert "It writes `cache.keys, cache.values` in place" in (written.folder / "README.md").read_text()
    package = on_stand_in_gpu(written)
    module, model = package.kv_append, package.kv_append.Model()
    for call in (model, lambda k, v, **named: module.kv_append(k, v, **named), compiled(model, dynamic=True)):
        for tokens in (5, 13):
            (args, named), (_, expected) = append_arguments(tokens), append_arguments(tokens)
            module.reference.Model()(*args, **expected)
            package.gpu.launched.clear()
            assert call(*args, **named) is None and package.gpu.launched
            torch.testing.assert_close(vars(named["cache"]), vars(expected["cache"]), rtol=0, atol=0)
    assert [found.is_write for found in module.op._schema.arguments] == [False, False, True, True, False, False]
    (k, v), named = append_arguments()
    named["cache"] = PagedCache(named["cache"].keys.clone(), named["cache"].values.clone())
    package.set_strict(False)
    with pytest.warns(package.FallbackWarning):  # some of its tests copy the inputs, which closes their gaps
        torch.library.opcheck(module.op, module.op_arguments(k, v, **named))
    package.set_strict()
    falls_back(package, lambda: model(k.contiguous(), v, **named), "strides")
    falls_back(package, lambda: model(k.detach().requires_grad_(), v, **named), "autograd would have to record")
    assert named["cache"].keys.requires_grad
    assert run_self_test(package, "kv_append")


def test_adamw_steps_parameters_that_require_grad(package_of):
    package = package_of(example("adamw_step"), like_the_reference())
    module = package.adamw_step
    shapes = [value.shape for value in module.verified.SPEC.cases[0].values[:16]]
    model = module.Model((0.9, 0.95), 1e-8, 0.1)
    for call in (model, compiled(model)):
        ours = [torch.nn.Parameter(torch.randn(shape)) for shape in shapes]
        theirs = copy.deepcopy(ours)
        optimiser = torch.optim.AdamW(theirs, 1e-2, (0.9, 0.95), 1e-8, 0.1)
        state = [[torch.zeros(shape) for shape in shapes] for _ in range(2)] + [torch.zeros(()), torch.tensor(1e-2)]
        for _ in range(2):
            for weight in theirs:
                weight.grad = torch.randn_like(weight)
            optimiser.step()
            with torch.no_grad():
                call(ours, grads := [weight.grad for weight in theirs], *state)
        torch.testing.assert_close(ours, theirs)
    assert len(package.gpu.launched) == 4
    with torch.no_grad():
        arguments = module.op_arguments(ours, grads, *state)
        assert [type(argument) for argument in arguments] == [list] * 4 + [torch.Tensor] * 2 + [str]
        torch.library.opcheck(module.op, arguments)
        falls_back(package, lambda: model(ours, grads, state[0], state[0], *state[2:]), "shares memory")
        falls_back(package, lambda: model(ours[1:], grads[1:], state[0][1:], state[1][1:], *state[2:]), "nested")
    with pytest.raises(RuntimeError, match="leaf Variable"):
        falls_back(package, lambda: model(ours, grads, *state), "torch.no_grad")


def test_a_write_that_torch_cannot_see_still_counts_as_one(package_of):
    body = "x.detach().numpy().__iadd__(y.numpy())\nreturn x"
    task = task_of("x.add_(y)", "torch.rand(4, 8), torch.rand(4, 8)", "x, y")
    package = package_of(task, stand_in_kernel(body, arguments="x, y"))
    x, weight = torch.ones(4, 8), torch.ones(4, 8, requires_grad=True)
    loss = (x * weight).sum()
    assert package.made.made(x, torch.ones(4, 8)) is x and x.eq(2).all()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    assert falls_back(package, lambda: package.made.made(x, x), "shares memory").eq(4).all()
    package.set_strict(False)
    with pytest.warns(package.FallbackWarning):
        package._kiln.fallback._warned.clear()
        assert compiled(lambda x: package.made.made(y := x * 1, y.view(4, 8)))(x).eq(8).all()
    assert len(package.gpu.launched) == 1


def test_a_launcher_that_fails_between_its_writes_is_not_followed_by_the_reference(package_of):
    package = package_of(task_of("x.add_(1)"), stand_in_kernel("x.add_(1)\nraise ValueError('no such GPU')"))
    package.set_strict(False)
    x = torch.zeros(64, 129)
    with pytest.raises(RuntimeError, match=r"no such GPU.*partly updated"):
        package.made.made(x)
    assert x.eq(1).all()
    package.set_strict()
    assert falls_back(package, lambda: package.made.made(x), "no such GPU").eq(2).all()


OWN_CACHE = task_from("""
    tokens = 3

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("cache", torch.zeros(2, 16, 8), persistent=False)
            self.register_buffer("calls", torch.zeros(4))

        def forward(self, k):
            self.cache[:, 1 : 1 + k.shape[1]] += k
            self.calls = self.calls + 1
            return self.cache[:, 1 : 1 + k.shape[1]].view(2, -1, 2, 4).transpose(1, 2), k * self.calls[0]

    def get_inputs():
        return [torch.rand(2, tokens, 8)]
    """).model_copy(update={"ranges": {"tokens": SizeRange(min=1, max=15)}})


def test_the_modules_own_buffers_are_written_and_viewed(package_of):
    package = package_of(OWN_CACHE, like_the_reference())
    for wrap in (lambda model: model, lambda model: compiled(model, dynamic=True)):
        model, original = package.made.Model(), package.made.reference.Model()
        call = wrap(model)
        for tokens in (3, 7, 9):
            k = torch.rand(2, tokens, 8)
            torch.testing.assert_close(results := call(k), expected := original(k))
            assert results[0].stride() == expected[0].stride() and results[0].data_ptr() == model.cache[0, 1].data_ptr()
            torch.testing.assert_close(dict(model.named_buffers()), dict(original.named_buffers()))
    assert len(package.gpu.launched) == 6
    calls, cache, k = torch.zeros(4), torch.zeros(2, 16, 8), torch.rand(2, 3, 8)
    falls_back(package, lambda: package.made.made(k.double(), calls, cache), "these shapes")
    assert calls.eq(1).all() and torch.equal(cache[:, 1:4], k)
    torch.library.opcheck(package.made.op, package.made.op_arguments(k, calls, cache))
    assert run_self_test(package, "made")


def test_a_launcher_that_would_write_a_copy_of_a_buffer_does_not_run(package_of):
    constructor = "self.register_buffer('total', torch.zeros(64, 129))"
    members = f"def __init__(self):\n    super().__init__()\n    {constructor}\n    self.flat = self.total.view(-1)"
    task = task_of("self.total.add_(x) * 1", constructor=constructor)
    package = package_of(task, stand_in_kernel("self.flat.add_(x.flatten())\nreturn self.total * 1", members=members))
    model, x = package.made.Model(), torch.rand(64, 129)
    falls_back(package, lambda: model(x), "a copy of total")
    assert torch.equal(model.total, x)


def test_the_self_test_compares_what_is_written(package_of, capsys):
    package = package_of(task_of("x.add_(1) * 2"), stand_in_kernel("return (x + 1) * 2"))
    assert not run_self_test(package, "made") and "forward: The updated x is wrong" in capsys.readouterr().out


def test_the_benchmark_starts_each_call_from_the_same_state(package_of, monkeypatch):
    task = task_of("x[step.add_(1)]", "torch.rand(3, 8), torch.zeros(1, dtype=torch.int64)", "x, step")
    package = package_of(task, like_the_reference())
    benchmark = importlib.import_module(f"{package.__name__}._kiln.benchmark")
    benchmark.examples.DEVICE = torch.device("cpu")
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    for _, *calls in benchmark.passes(benchmark.BuiltCase(package.made.Model, package.made.verified.SPEC.cases[0], {})):
        benchmark.host_us(*calls)  # a third step would be out of bounds
    assert len(package.gpu.launched) == benchmark.HOST_ROUNDS


def test_a_run_from_before_views_were_recorded_is_refused_if_it_writes(without_gpu):
    facts = without_gpu.inspect(task := task_of("x.relu_()"), with_neighbours=False)
    old = TaskFacts.model_validate(facts.model_dump(exclude={"shapes": {"default": {"aliases"}}}))
    with pytest.raises(CannotExport, match="Start a new run"):
        make_spec("made", [SimpleNamespace(task=task, facts=old)], facts)


def test_repeats_and_narrow_types_cross_the_operator(package_of):
    inputs = "torch.rand(1, 16).expand(6, 16), torch.rand(6, 32).to(torch.float8_e4m3fn)[:, :16]"
    package = package_of(task_of("(x * w.float()).to(w.dtype)", inputs, "x, w"), like_the_reference())
    x, w = package.made.reference.get_inputs()
    for call in (package.made.made, compiled(package.made.made)):
        assert torch.equal(call(x, w).float(), (x * w.float()).to(w.dtype).float())
    assert len(package.gpu.launched) == 2
    falls_back(package, lambda: package.made.made(x.contiguous(), w), "strides")
    assert run_self_test(package, "made")


def test_packed_values_are_written_and_viewed_as_bytes(package_of):
    inputs = "torch.randint(99, (4, 16), dtype=torch.uint8).view(torch.float4_e2m1fn_x2)"
    package = package_of(task_of("x.view(torch.uint8).add_(1)[1:]", inputs), like_the_reference())
    packed = torch.zeros(4, 16, dtype=torch.uint8)
    result = package.made.made(packed.view(torch.float4_e2m1fn_x2))
    assert packed.eq(1).all() and torch.equal(result, packed[1:]) and result.data_ptr() == packed[1].data_ptr()
    assert run_self_test(package, "made")


@st.composite
def views_of(draw, base):
    for _ in range(draw(st.integers(0, 4))):
        dimension = draw(st.integers(0, base.ndim - 1))
        size, start = base.shape[dimension], draw(st.integers(0, base.shape[dimension] - 1))
        index = (slice(None),) * dimension + (
            slice(start, draw(st.integers(start + 1, size)), draw(st.integers(1, 2))),
        )
        split = base.unflatten(dimension, (2, -1)) if size % 2 == 0 else base[None].expand(3, *base.shape)
        base = draw(st.sampled_from([base[index], base.transpose(0, dimension), split]))
    return base


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.data())
def test_slices_give_the_same_view_as_strides_do(data):
    base = data.draw(views_of(torch.arange(192).view(4, 6, 8)))
    view = data.draw(views_of(base))
    sliced = by_slices(base, view.shape, view.stride(), view.storage_offset() - base.storage_offset())
    assert sliced is None or torch.equal(sliced, view)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.data())
def test_no_overlap_is_missed(data):
    memory = torch.arange(192).view(4, 6, 8)
    views = [data.draw(views_of(memory)) for _ in range(3)]
    if any(set(views[0].flatten().tolist()) & set(other.flatten().tolist()) for other in views[1:]):
        assert OverlapCheck(views, [0]).finds_overlap([view.data_ptr() for view in views])


def test_the_halves_of_each_row_do_not_overlap():
    views = torch.empty(4, 6, 8).chunk(2, -1)
    assert not OverlapCheck(views, [0, 1]).finds_overlap([view.data_ptr() for view in views])
