"""The torch.library operator: tracing, compiling and gradients."""

import weakref

import pytest
import torch
from exported import falls_back, on_stand_in_gpu
from samples import GAIN, LEAKY, autograd_kernel, gain_kernel, stand_in_kernel, task_of

from kernelkiln.records import SizeRange

RANGED = GAIN.model_copy(update={"ranges": {"rows": SizeRange(min=1, max=64)}})
EXP = task_of("x.exp()").with_backward()
FROM_OUTPUT = 'def backward(self, dy, output):\n    kernels.launch("idle", grid=1, block=1)\n    return dy * output'


def gradients(model, x, call=None):
    x = x.detach().requires_grad_()
    return torch.autograd.grad((model if call is None else call)(x).square().sum(), [x, *model.parameters()])


def same_gradients(package, model, x, call=None):
    (original := package.gain.reference.Model(48)).load_state_dict(model.state_dict())
    torch.testing.assert_close(gradients(model, x, call), gradients(original, x))


@pytest.mark.parametrize(
    ("candidate", "task", "launches"), [(gain_kernel(), RANGED, 2), (gain_kernel(None), RANGED, 1)]
)
def test_opcheck_and_gradients(package_of, candidate, task, launches):
    package = package_of(task, candidate)
    model = package.gain.Model(48)
    same_gradients(package, model, torch.randn(5, 48))
    assert len(package.gpu.launched) == launches
    package.set_strict(False)
    with pytest.warns(package.FallbackWarning):
        for x in (torch.randn(7, 48), torch.randn(99, 48), torch.randn(48, 7).T, torch.randn(0, 48)):
            torch.library.opcheck(package.gain.op, (x.requires_grad_(), model.gain, "([48, 0.5], {})"))


@pytest.mark.parametrize("dynamic", [False, True])
def test_fullgraph_compile_runs_both_kernels(package_of, dynamic):
    package = package_of(RANGED, gain_kernel())
    model = package.gain.Model(48)
    for call in (model, lambda x: package.gain.gain(x, model.gain), lambda x: model(x=x)):
        torch.compiler.reset()
        compiled = torch.compile(call, backend="aot_eager", fullgraph=True, dynamic=dynamic)
        package.gpu.launched.clear()
        for rows in (7, 9, 64):
            same_gradients(package, model, torch.randn(rows, 48), compiled)
        assert len(package.gpu.launched) == 6
        falls_back(package, lambda: same_gradients(package, model, torch.randn(65, 48), compiled), "shapes")  # noqa: B023


@pytest.mark.filterwarnings("ignore:.*runs the PyTorch reference")
def test_fullgraph_compile_can_fall_back_as_it_traces(package_of):
    package, x = package_of(GAIN, gain_kernel()), torch.randn(7, 48)
    package.set_strict(False)
    model = package.gain.Model(48)
    model.shift = 2
    assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(x), (x + 2) * model.gain)
    with torch.autocast("cpu"):
        function = torch.compile(lambda x, w: package.gain.gain(x, w, init=(48, 3)), backend="eager", fullgraph=True)
        assert torch.equal(function(x, model.gain), (x + 3) * model.gain)


def test_torch_export_keeps_the_operator(package_of):
    package, x = package_of(GAIN, gain_kernel()), torch.randn(7, 48)
    program = torch.export.export(
        model := package.gain.Model(48), (x,), dynamic_shapes={"x": {0: torch.export.Dim.AUTO}}
    )
    assert package.gain.op in [node.target for node in program.graph.nodes]
    assert torch.equal(program.module()(x), (x + 0.5) * model.gain)


def test_literals_and_several_outputs_cross_the_operator(package_of):
    expression = "(x * n).sum(dims), x.argmax(0), x"
    task = task_of(expression, "torch.rand(5, 9), 1.5, (1,)", "x, n, dims")
    package = package_of(task, stand_in_kernel(f"return {expression}", arguments="x, n, dims"))
    x = torch.rand(5, 9, requires_grad=True)
    results = torch.compile(package.made.Model(), backend="aot_eager", fullgraph=True)(x, 1.5, (1,))
    assert type(results) is tuple and package.gpu.launched and torch.equal(results[1], x.argmax(0))
    assert torch.equal(torch.autograd.grad(results[0].sum() + results[2].sum(), x)[0], torch.full((5, 9), 2.5))
    torch.library.opcheck(package.made.op, (x, 1.5, "(1,)", "([], {})"))


def test_only_what_the_backward_reads_is_kept(package_of):
    package = package_of(EXP, stand_in_kernel("return x.exp()", members=FROM_OUTPUT))
    leaf = torch.randn(64, 129, requires_grad=True)
    memory = weakref.ref((x := leaf + 1).untyped_storage())
    y = package.made.made(x)
    del x
    assert memory() is None
    y.sum().backward(retain_graph=True)  # whose gradient has no memory of its own
    assert torch.equal(leaf.grad, y) and len(package.gpu.launched) == 2
    with pytest.raises(RuntimeError, match="differentiated again"):
        torch.autograd.grad(y.sum(), leaf, create_graph=True)
    leaf.grad = None
    torch.compile(package.made.made, backend="aot_eager", fullgraph=True, dynamic=False)(leaf + 1).sum().backward()
    assert torch.equal(leaf.grad, y) and len(package.gpu.launched) == 4


def test_second_derivatives_and_checkpoints_work_on_a_forward_only_export(package_of):
    package = package_of(EXP.with_backward(False), stand_in_kernel("return x.exp()"))
    x = torch.randn(64, 129, requires_grad=True)
    y = torch.utils.checkpoint.checkpoint(package.made.made, x, use_reentrant=False)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], x.exp())
    (first,) = falls_back(
        package, lambda: torch.autograd.grad(package.made.made(x).sum(), x, create_graph=True), "again"
    )
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], x.exp())


def test_a_gradient_that_was_not_verified_comes_from_the_reference(package_of):
    task = task_of("x * w", "torch.rand(5, 9, requires_grad=True), torch.rand(5, 9)", "x, w").with_backward()
    method = FROM_OUTPUT.replace("output", "w")
    package = package_of(task, stand_in_kernel("return x * w", arguments="x, w", members=method))
    x = torch.rand(5, 9, requires_grad=True)
    (both,) = falls_back(package, lambda: torch.autograd.grad(package.made.made(x, x).sum(), x), "these gradients")
    assert torch.equal(both, 2 * x)


def test_an_autograd_function_gives_the_gradients(package_of):
    package = package_of(GAIN, autograd_kernel())
    same_gradients(package, package.gain.Model(48), torch.randn(7, 48))
    assert "own_backward" in package.gpu.launched


def test_two_exports_and_two_copies_live_in_one_process(write):
    written = [write(LEAKY, stand_in_kernel(f"return x * {factor}")) for factor in (2, 3)]
    packages = [on_stand_in_gpu(written[0]), on_stand_in_gpu(written[1]), on_stand_in_gpu(written[0])]
    x = torch.ones(64, 129)
    assert [int(package.leaky.op(x, "([], {})")[0, 0]) for package in packages[:2]] == [2, 3]
    assert int(packages[2].leaky.leaky(x)[0, 0]) == 2


def test_an_unused_output_adds_nothing_to_the_gradients(package_of):
    package = package_of(task_of("x * 2, x.sqrt()"), stand_in_kernel("return x * 2, x.sqrt()"))
    x = torch.zeros(64, 129, requires_grad=True)
    assert torch.equal(torch.autograd.grad(package.made.made(x)[0].sum(), x)[0], x + 2)


def test_named_outputs_keep_their_names(package_of):
    package, x = package_of(task_of("x.topk(3)"), stand_in_kernel("return tuple(x.topk(3))")), torch.rand(64, 129)
    for call in (package.made.made, torch.compile(package.made.Model(), backend="aot_eager", fullgraph=True)):
        assert torch.equal(call(x).indices, x.topk(3).indices)


def test_a_result_can_be_written_to_in_training(package_of):
    package = package_of(task_of("x * 2"), stand_in_kernel("return (x.flatten() * 2).view(x.shape)"))
    x = torch.randn(64, 129, requires_grad=True)
    package.made.made(x).relu_().sum().backward()
    assert torch.equal(x.grad, 2.0 * (x > 0))
