"""Calls as models make them: other leading dimensions, views, autocast and empty batches. And what `explain` says."""

import warnings
from pathlib import Path

import pytest
import torch
from exported import compiled, example, falls_back, like_the_reference, on_stand_in_gpu, run_without_kernelkiln, won
from samples import CHECKOUT, GAIN, LEAKY, gain_kernel, kernel, run_with_seeds, stand_in_kernel, task_of
from torch.nn.functional import leaky_relu
from torch.testing import assert_close

import kernelkiln
from kernelkiln.records import Baselines, SizeRange
from kernelkiln.runs.storage.store import write_run

OPEN_GAIN = GAIN.model_copy(update={"ranges": {"rows": SizeRange(min=1, max=64)}})


def checking_kernel(body, **options):
    """Fails on any input that is not as the judge gave it."""
    check = "assert x.ndim == 2 and x.is_contiguous() and not x.data_ptr() % 16\n"
    return stand_in_kernel(check + body, **options)


def gain_of(package):
    init = package.gain.reference.get_init_inputs()
    model, original = package.gain.Model(*init), package.gain.reference.Model(*init)
    original.load_state_dict(model.state_dict())
    return model, original, init[0]


def only_module(package):
    return getattr(package, *package.OPERATIONS)


@pytest.mark.parametrize("how", ["eager", "compiled"])
def test_both_kernels_run_for_other_leading_dimensions_and_views(package_of, how):
    package = package_of(OPEN_GAIN, gain_kernel())
    model, original, cols = gain_of(package)
    call = compiled(model) if how == "compiled" else model
    x = torch.randn(3, 5, cols, requires_grad=True)
    for given in (x, x[0, 0], x[None, :2], x[:, -1:], x[:, -1], x[:1, :1].expand(2, 2, cols)):
        grad = torch.randn(given.shape)
        results = [(y := run(given), torch.autograd.grad(y, (x, owner.gain), grad))
                   for run, owner in ((call, model), (original, original))]  # fmt: skip
        assert_close(*results, check_stride=True)
    assert len(package.gpu.launched) == 12
    falls_back(package, lambda: model(torch.randn(8, 9, cols)), "these shapes")  # 72 rows are out of the range


def test_the_operator_passes_opcheck_with_other_leading_dimensions(package_of):
    package = package_of(OPEN_GAIN, gain_kernel())
    model, _, cols = gain_of(package)
    arguments = package.gain.op_arguments(torch.randn(2, 3, cols, requires_grad=True), model.gain)
    assert set(torch.library.opcheck(package.gain.op, arguments).values()) == {"SUCCESS"}


def test_leading_dimensions_are_not_merged_where_that_changes_the_result(package_of):
    x = torch.rand(2, 32, 129)
    for dim in (-1, 1):
        package = package_of(task_of(f"x.softmax({dim})"), checking_kernel("return x.softmax(1)"))
        model = only_module(package).Model()
        found = model(x) if dim == -1 else falls_back(package, lambda: model(x), "one batch")  # noqa: B023
        assert_close(found, x.softmax(dim))
        assert len(package.gpu.launched) == (dim == -1)


def test_an_invalid_call_raises_pytorchs_error(package_of):
    package = package_of(task_of("x * y", "torch.rand(6, 4), torch.rand(6, 4)", "x, y"), like_the_reference())
    package.set_strict(False)
    with warnings.catch_warnings(action="ignore"), pytest.raises(RuntimeError, match="must match the size"):
        only_module(package).Model()(torch.rand(2, 3, 4), torch.rand(3, 2, 4))
    assert not package.gpu.launched


@torch.no_grad()
def test_a_reshaped_call_is_replayed_and_returns_no_view(package_of):
    package, x = package_of(LEAKY, kernel()), torch.randn(4, 16, 129)
    results = [package.leaky.leaky(x) for _ in range(12)]
    assert len(package.gpu.launched) == 12 and len(package.gpu.not_replayed) == 8
    assert {(y.shape, y.stride(), y._is_view()) for y in results} == {(x.shape, x.stride(), False)}
    assert results[-1].data_ptr().to_bytes(8, "little") in package.gpu.parameters[-1]
    assert package.leaky.leaky(x.view(64, 129)).shape == (64, 129)


@pytest.mark.parametrize(("gb_per_s", "pays"), [(1000, True), (10, False)])
def test_a_view_is_copied_only_if_the_measured_gain_pays_for_that(tmp_path, without_gpu, gb_per_s, pays):
    task = LEAKY.model_copy(update={"ranges": {"rows": SizeRange(min=1, max=64)}})
    run = run_with_seeds(tmp_path / "run", without_gpu, task, won(task), seed=checking_kernel("return x.max(x * 0.1)"))
    with write_run(run) as store:
        store.add_baselines(task.name, Baselines(environment=won(task).environment, copy_gb_per_s=gb_per_s, shapes={}))
    package = on_stand_in_gpu(kernelkiln.export(run, tmp_path / f"copies_{gb_per_s}"))
    rows = [torch.randn(64, 3, 129)[:, -1:], torch.randn(9, 258)[:, :129], torch.randn(2 * 129 + 1)[1:].view(2, 129)]
    columns, untimed = torch.randn(64, 258)[:, ::2], torch.randn(3, 9)[:, :5]
    for strict, expected in ((False, [pays] * 3 + [False] * 2), (True, [True] * 5)):
        package.set_strict(strict)
        with warnings.catch_warnings(action="error"):
            explained = [package.explain(package.leaky.leaky, x) for x in (*rows, columns, untimed)]
        assert [found.decisions[0].ran == "kernel" for found in explained] == expected
        assert_close([found.result for found in explained], [leaky_relu(x, 0.1) for x in (*rows, columns, untimed)])
    assert str(explained[1]).endswith("verified for rows from 1 to 64, after a copy of x.")
    package.set_strict(False)
    assert package.explain(package.leaky.leaky, rows[2].clone()).decisions[0].ran == "kernel"


def test_pytorch_gives_the_gradients_of_a_view_that_is_not_copied(package_of):
    package = package_of(OPEN_GAIN, gain_kernel())
    model, original, cols = gain_of(package)
    package.set_strict(False)
    x = torch.randn(3, 5, cols, requires_grad=True)
    with warnings.catch_warnings(action="error"):
        assert_close(*(torch.autograd.grad(run(x[:, -1:]).square().sum(), (x, run.gain)) for run in (model, original)))
    assert not package.gpu.launched


def test_weights_are_never_copied(package_of):
    package = package_of(GAIN, gain_kernel())
    x, gain = package.gain.reference.get_inputs()[0], torch.randn(gain_of(package)[2], 2)[:, 0]
    assert_close(falls_back(package, lambda: package.gain.gain(x, gain), "these strides"), (x + 0.5) * gain)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_kernel_runs_under_an_autocast_that_casts_nothing(package_of, dtype):
    task = task_of("x @ w", "torch.rand(6, 4), torch.rand(4, 4)", "x, w").model_copy(update={"dtype": dtype})
    package = package_of(task, checking_kernel("return (x.float() @ w.float()).to(x.dtype)", arguments="x, w"))
    model, (x, w) = only_module(package).Model(), (torch.rand(n).to(getattr(torch, dtype)) for n in ((2, 3, 4), (4, 4)))
    for _ in range(2):
        model(x, w)
        with torch.autocast("cpu", torch.bfloat16):
            found = model(x, w) if dtype == "bfloat16" else falls_back(package, lambda: model(x, w), "autocast")
            assert_close(found, x @ w)
        with torch.autocast("cpu", torch.float16):
            assert_close(falls_back(package, lambda: model(x, w), "autocast"), x @ w)
    assert len(package.gpu.launched) == (4 if dtype == "bfloat16" else 2)


def test_a_replay_gives_way_to_an_autocast_that_casts(package_of):
    package, x = package_of(task_of("x @ x", "torch.rand(64, 64)"), kernel()), torch.rand(64, 64)
    model = only_module(package).Model()
    for _ in range(12):
        model(x)
    with torch.autocast("cpu"):
        assert falls_back(package, lambda: model(x), "autocast").dtype == torch.bfloat16


def test_an_empty_batch_neither_warns_nor_raises(package_of):
    package = package_of(OPEN_GAIN, gain_kernel())
    model, _, cols = gain_of(package)
    for call in (model, compiled(model)):
        for shape in ((0, cols), (4, 0, cols)):
            (y := call(torch.empty(shape, requires_grad=True))).sum().backward()
            assert y.shape == shape and not model.gain.grad.any()
    assert not package.gpu.launched and str(package.explain(model, y)).endswith("1 call: the batch is empty.")


def test_one_empty_input_among_others_is_no_empty_batch(package_of):
    package = package_of(task_of("torch.cat((x, y))", "torch.rand(6), torch.rand(2)", "x, y"), like_the_reference())
    y = torch.rand(2)
    assert_close(falls_back(package, lambda: only_module(package).Model()(y[:0], y), "these shapes"), y)


def test_explain_counts_each_pass_of_a_whole_model(package_of):
    package = package_of(OPEN_GAIN, gain_kernel())
    model, _, cols = gain_of(package)
    package.set_strict(False)

    def step(rows):
        model(model(torch.randn(rows, cols))).sum().backward()
        return model(torch.randn(99, cols)).shape

    with warnings.catch_warnings(action="ignore"):
        explained = package.explain(step, rows=9)
    name = f"{package.__name__}.gain"
    assert explained.result == (99, cols) and str(explained).splitlines() == [
        f"{name}, forward, ran its kernel in 2 calls: the winner was verified for rows from 1 to 64.",
        f"{name}, backward, ran its kernel in 2 calls: the winner was verified for rows from 1 to 64.",
        f"{name}, forward, ran PyTorch in 1 call: the kernel was not verified for these shapes, types or "
        "constructor arguments.",
    ]
    assert "No exported operation" in str(package.explain(int))


def test_explain_sees_replayed_compiled_and_structured_calls(package_of):
    package, x = package_of(LEAKY, kernel()), torch.randn(64, 129)
    for call in (package.leaky.leaky, compiled(package.leaky.leaky)):
        for _ in range(12):
            call(x)
        assert [found[1:3] for found in package.explain(call, x).decisions] == [("forward", "kernel")]
    module = (package := package_of(example("kv_append"), like_the_reference())).kv_append
    k, v = torch.zeros(5, 4, 64).bfloat16().split([2, 1, 1], dim=1)[1:]
    cache = module.reference.PagedCache(*torch.zeros(2, 3, 16, 1, 64).bfloat16())
    explained = package.explain(module.Model(), k, v, cache=cache, slots=torch.arange(5))
    assert [found[1:3] for found in explained.decisions] == [("forward", "kernel")]
    with pytest.raises(TypeError):
        package.explain(int, None)
    assert not package._kiln.explanation.recordings


@pytest.mark.gpu
@pytest.mark.essential
@pytest.mark.parametrize("name", ["layernorm", "add_rmsnorm", "linear_gelu"])
def test_on_a_gpu_a_real_winner_takes_ordinary_calls(tmp_path, name):
    written = kernelkiln.export(CHECKOUT / "runs/sixteen", tmp_path / "winners", [name], test=False)
    script = f"import checks_on_gpu, winners\nchecks_on_gpu.ordinary_calls(winners, {name!r})\nprint('ok')"
    assert run_without_kernelkiln(script, written.folder, Path(__file__).parent, cwd=written.folder).endswith("ok\n")
