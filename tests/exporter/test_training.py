"""Exported operations in training: dropout, saved tensors, autocast and buffers that a forward pass updates."""

import contextlib
import copy

import pytest
import torch
from exported import compiled, example, falls_back, like_the_reference, run_self_test, task_from, with_imports
from samples import stand_in_kernel, task_of
from torch.utils.checkpoint import checkpoint

from kernelkiln.records import SizeRange
from kernelkiln.runtime.dropout import DropoutMode

BLOCK = example("dropout_add_layernorm", ranges={"tokens": SizeRange(min=1, max=40)})
CONSTRUCTOR = """
def __init__(self, width, p):
    super().__init__()
    self.p, self.norm = p, torch.nn.LayerNorm(width)
"""
FORWARD = """
state = philox_state(x.device)
total = residual + x * (dropout_mask(state, x.shape, self.p).to(x.dtype) / (1 - self.p))
y, *statistics = torch.native_layer_norm(total, total.shape[-1:], self.norm.weight, self.norm.bias, 1e-5)
mean, rstd = torch.stack(statistics)
kernels.launch("idle", grid=x.shape[1], block=1)
save_for_backward(state=state, total=total, mean=mean, rstd=rstd)
return y, total
"""
BACKWARD = """
def backward(self, grad_output, state, total, mean, rstd):
    kernels.launch("idle", grid=1, block=1)
    weights = self.norm.weight, self.norm.bias
    dz, *dw = torch.ops.aten.native_layer_norm_backward(
        grad_output[0], total, total.shape[-1:], mean, rstd, *weights, [True] * 3
    )
    dz = dz + grad_output[1]
    return dz.bfloat16() * (dropout_mask(state, dz.shape, self.p).bfloat16() / (1 - self.p)), dz, dw
"""


def block_kernel(backward=BACKWARD, forward=FORWARD):
    return with_imports(stand_in_kernel(forward, arguments="x, residual", members=CONSTRUCTOR + backward))


def block_inputs(tokens=5):
    return torch.randn(3, tokens, 104).bfloat16().requires_grad_(), torch.randn(3, tokens, 104, requires_grad=True)


def check_block(module, model, call, tokens=5, outputs=2, **options):
    """Compares outputs and gradients with the reference's, which draws its mask as a launcher would."""
    (original := module.reference.Model(104, 0.1)).load_state_dict(model.state_dict())
    inputs, grads, found = block_inputs(tokens), torch.randn(2, 3, tokens, 104), []
    for run, owner, masks in ((call, model, contextlib.nullcontext()), (original, original, DropoutMode().active())):
        torch.manual_seed(tokens)
        with torch.autocast("cpu", torch.bfloat16), masks:
            results = run(*inputs)[:outputs]
        found.append(
            (results, torch.autograd.grad(results, [*inputs, *owner.parameters()], list(grads[:outputs]), **options))
        )
    torch.testing.assert_close(*found)


def test_both_passes_share_one_mask_and_the_saved_tensors(package_of):
    package = package_of(BLOCK, block_kernel())
    module = package.dropout_add_layernorm
    model = module.Model(104, 0.1)

    def checkpointed(*inputs):
        return checkpoint(model, *inputs, use_reentrant=False)

    for call, launches in ((model, 3), (checkpointed, 5), (compiled(model, dynamic=True), 3)):
        for tokens in (5, 9, 12):
            package.gpu.launched.clear()
            with torch.compiler.set_stance("fail_on_recompile" if tokens == 12 else "default"):
                check_block(module, model, call, tokens)
            assert len(package.gpu.launched) == launches
    falls_back(package, lambda: check_block(module, model, model, outputs=1), "a gradient for each output")
    falls_back(package, lambda: check_block(module, model, model, create_graph=True), "differentiated again")
    with torch.autocast("cpu", torch.bfloat16):
        torch.library.opcheck(module.op, module.op_arguments(*block_inputs(), *model.parameters()))
    assert run_self_test(package, "dropout_add_layernorm")


@pytest.mark.parametrize(
    ("kernel", "launches"),
    [(block_kernel(""), 2), (block_kernel(forward=FORWARD.replace("return", "float(mean.sum())\nreturn")), 5)],
    ids=["no backward", "a launcher that needs real tensors"],
)
def test_a_compiled_backward_that_runs_the_forward_again_uses_its_mask(package_of, kernel, launches):
    package = package_of(BLOCK.model_copy(update={"ranges": {}}), kernel)
    model = package.dropout_add_layernorm.Model(104, 0.1)
    check_block(package.dropout_add_layernorm, model, compiled(model))
    assert len(package.gpu.launched) == launches


def test_each_call_draws_its_own_mask_in_a_compiled_graph(package_of):
    task = task_of("nn.functional.dropout(x, 0.5)").with_backward()
    body = (
        "save_for_backward(state=(state := philox_state(x.device)))\nreturn x * dropout_mask(state, x.shape, 0.5) * 2"
    )
    method = "def backward(self, dy, state):\n    return dy * dropout_mask(state, dy.shape, 0.5) * 2"
    function = package_of(task, with_imports(stand_in_kernel(body, members=method))).made.made
    x = torch.ones(64, 129, requires_grad=True)
    twice = compiled(lambda x: (function(x), checkpoint(lambda x: function(x).square(), x, use_reentrant=False)))
    (first, second), (again, _) = twice(x), twice(x)
    assert not torch.equal(first, again) and not torch.equal(first > 0, second > 0)
    assert torch.equal(torch.autograd.grad(second.sum(), x)[0], 2 * second)


def test_the_self_test_notices_another_mask_in_the_backward(package_of, capsys):
    kernel = block_kernel(BACKWARD.replace("dropout_mask(state", "dropout_mask(state + 1"))
    assert not run_self_test(package_of(BLOCK.model_copy(update={"ranges": {}}), kernel), "dropout_add_layernorm")
    assert "backward: Result 1 is wrong" in capsys.readouterr().out


def test_a_kernel_runs_only_under_the_autocast_that_it_was_judged_under(package_of):
    task = task_of("x @ x.T").model_copy(update={"autocast": "bfloat16"})
    package, x = package_of(task, like_the_reference()), torch.rand(64, 129, requires_grad=True)

    def inside(x):
        with torch.autocast("cpu", torch.bfloat16):
            return package.made.made(x)

    expected = x.bfloat16() @ x.bfloat16().T
    for mode in (torch.inference_mode, torch.enable_grad):
        for call in (inside, compiled(inside)):
            with mode():
                result = call(x)
            assert torch.equal(result, expected) and result.dtype == torch.bfloat16
    assert len(package.gpu.launched) == 4
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (result, expected)), rtol=0.02, atol=0)
    assert falls_back(package, lambda: package.made.made(x), "under autocast to bfloat16").dtype == torch.float32
    with torch.autocast("cpu", torch.float16):
        assert falls_back(package, lambda: package.made.made(x), "bfloat16").dtype == torch.float16


BATCH_NORM = task_from(
    """
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(8)

        def forward(self, x):
            return self.norm(x) + self.norm.running_mean.clone()

    def get_inputs():
        return [torch.randn(16, 8)]
    """,
    training=True,
)
BATCH_NORM_KERNEL = stand_in_kernel(
    """
    norm = self.norm
    norm.num_batches_tracked += 1
    tensors = norm.weight, norm.bias, norm.running_mean, norm.running_var
    y, mean, rstd = torch.native_batch_norm(x, *tensors, True, 0.1, 1e-5)
    save_for_backward(mean=mean, rstd=rstd)
    return y + norm.running_mean
    """,
    members="""
def __init__(self):
    super().__init__()
    self.norm = torch.nn.BatchNorm1d(8)
def backward(self, dy, x, mean, rstd):
    kernels.launch("idle", grid=1, block=1)
    tensors = self.norm.weight, None, None, mean, rstd
    return torch.ops.aten.native_batch_norm_backward(dy, x, *tensors, True, 1e-5, [True] * 3)
""",
)


@pytest.mark.parametrize("has_backward", [True, False])
def test_batch_norm_updates_its_statistics_once_a_call(package_of, has_backward):
    kernel = with_imports(BATCH_NORM_KERNEL) if has_backward else like_the_reference()
    package = package_of(BATCH_NORM.with_backward(has_backward), kernel)
    model, original = package.made.Model(), package.made.reference.Model()
    for call in (model, compiled(model)):
        x, dy = torch.randn(16, 8, requires_grad=True), torch.randn(16, 8)
        found = [
            (y := run(run(x) * 2), torch.autograd.grad(y, [x, *owner.parameters()], dy), owner.state_dict())
            for run, owner in ((call, model), (original, original))
        ]
        torch.testing.assert_close(*found)
    assert len(package.gpu.launched) == (8 if has_backward else 4)
    torch.library.opcheck(
        package.made.op, package.made.op_arguments(x, *copy.deepcopy(model).state_dict(keep_vars=True).values())
    )
    falls_back(package, lambda: model.eval()(x), "training mode")
    assert run_self_test(package, "made")


def test_an_autograd_function_runs_again_with_the_forwards_mask(package_of):
    kernel = with_imports(stand_in_kernel("return Drop.apply(x)"))
    function = """
class Drop(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.scale = dropout_mask(philox_state(x.device), x.shape, 0.5) * 2
        return x * ctx.scale

    @staticmethod
    def backward(ctx, dy):
        kernels.launch("idle", grid=1, block=1)
        return dy * ctx.scale
"""
    kernel = kernel.model_copy(update={"files": kernel.files | {"model.py": kernel.files["model.py"] + function}})
    package = package_of(task_of("nn.functional.dropout(x, 0.5)").with_backward(), kernel)
    y = package.made.made(x := torch.ones(64, 129, requires_grad=True))
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y) and len(package.gpu.launched) == 3
