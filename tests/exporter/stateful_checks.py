"""Checks the export of runs/stateful on a GPU, in a process that has no kernelkiln. Strict mode is on."""

import copy
import importlib

import torch
from torch.testing import assert_close

GPU, BACKEND = torch.device("cuda"), "inductor"


def load(package, name):
    package.set_strict()
    module = importlib.import_module(f"{package.__name__}.{name}")
    with GPU:
        init = module.reference.get_init_inputs()
        return module, module.Model(*init), module.reference.Model(*init)


def draw(module):
    with GPU:
        return module.reference.get_inputs()


def captured(call):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph, stream=stream):
        returned = call()
    return graph.replay, returned


def kv_append(package):
    module, model, reference = load(package, "kv_append")
    given = draw(module)
    expected = copy.deepcopy(given["cache"])
    replay, _ = captured(lambda: model(**given))
    compiled = torch.compile(model, fullgraph=True, backend=BACKEND)
    for call in (replay, replay, lambda: model(**given), lambda: compiled(**given), lambda: compiled(**given)):
        reference(**given | {"cache": expected})  # the same append again changes nothing
        fresh = draw(module)
        for name in ("k", "v", "slots"):
            given[name].copy_(fresh[name])
        given["cache"].keys.copy_(expected.keys), given["cache"].values.copy_(expected.values)
        reference(**given | {"cache": expected})
        assert call() is None
        assert torch.equal(given["cache"].keys, expected.keys) and torch.equal(given["cache"].values, expected.values)
    arguments = module.op_arguments(*given.values())
    torch.library.opcheck(module.op, arguments, test_utils=("test_schema", "test_faketensor"))
    # The test of AOT dispatch clones its inputs, which closes their gaps, and such a call runs the reference.
    package.set_strict(False)
    torch.library.opcheck(module.op, arguments)


@torch.no_grad()
def adamw_step(package):
    module, model, reference = load(package, "adamw_step")
    given = draw(module)
    replay, _ = captured(lambda: model(*given))
    expected, compiled = copy.deepcopy(given), torch.compile(model, fullgraph=True, backend=BACKEND)
    for call in (replay, replay, lambda: model(*given), lambda: compiled(*given), lambda: compiled(*given)):
        for grad, other in zip(given[1], expected[1], strict=True):
            other.copy_(grad.normal_(0, 1e-3))
        reference(*expected)
        call()
        assert_close(given, expected, rtol=1e-5, atol=1e-7)
    torch.library.opcheck(module.op, module.op_arguments(*given))


def dropout_add_layernorm(package):
    module, model, reference = load(package, "dropout_add_layernorm")
    x, residual = draw(module)
    # No value is so small that the sum hides whether it was dropped.
    x, residual = (x + x.sign() + (x == 0)).requires_grad_(), residual.requires_grad_()
    grads = [torch.randn_like(residual) for _ in range(2)]

    def both_passes(call):
        with torch.autocast(GPU.type, torch.bfloat16):
            outputs = call(x, residual)
        found = torch.autograd.grad(outputs, [x, residual, *model.parameters()], grads)
        return [*(output.detach() for output in outputs), *found]

    def checked_mask(results):
        """Reads the mask from the forward's sum, and holds every result of both passes to that mask."""
        kept = results[1] != residual
        assert abs(float(kept.float().mean()) - 0.9) < 5 * (0.09 / kept.numel()) ** 0.5
        summed = residual + x.float() * kept / 0.9
        outputs = reference.norm(summed), summed
        expected = [*outputs, *torch.autograd.grad(outputs, [x, residual, *reference.parameters()], grads)]
        for own, wanted in zip(results, expected, strict=True):
            assert (own - wanted).float().norm() < 5e-3 * wanted.float().norm()
        return kept

    replay, results = captured(lambda: both_passes(model))
    compiled = torch.compile(model, fullgraph=True, backend=BACKEND)
    for call in (lambda: replay() or results, lambda: both_passes(model), lambda: both_passes(compiled)):
        torch.manual_seed(5)
        first, second = checked_mask(call()), checked_mask(call())
        torch.manual_seed(5)
        assert torch.equal(first, checked_mask(call()))
        assert abs(float((first & second).float().mean()) - 0.81) < 5 * (0.16 / first.numel()) ** 0.5
    # The backward adds each weight's gradient atomically, so two calls differ by the rounding of a sum over 8,192 rows.
    torch.manual_seed(5)
    first = both_passes(model)
    torch.manual_seed(5)
    pairs = zip(first, both_passes(model), strict=True)
    print("Two eager calls differ by", [float((a - b).abs().max()) for a, b in pairs])
    tiny = module.Model(104, 0.1).to(GPU)
    few = (values[:3, :5, :104].detach().clone().requires_grad_() for values in (x, residual))
    with torch.autocast(GPU.type, torch.bfloat16):
        torch.library.opcheck(module.op, module.op_arguments(*few, *tiny.parameters()))
        torch.library.opcheck(module.op, module.op_arguments(x, residual, *model.parameters()), rtol=1.3e-6, atol=1e-3)
