"""What an installed export must do on a GPU. Runs where kernelkiln cannot be imported."""

import copy
import importlib
import warnings
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.utils._pytree import tree_leaves, tree_map


def close(result, expected):
    torch.testing.assert_close(
        result,
        expected,
        rtol=1e-4,
        atol=1e-4 * float(expected.abs().nan_to_num().sum() / (expected.numel() or 1)),
        equal_nan=True,
    )


def operation(package, name, sizes, ragged):
    """`sizes` and `ragged` are verified shapes of its inputs."""
    module = importlib.import_module(f"{package.__name__}.{name}")
    init, count = module.reference.get_init_inputs(), len(module.verified.SPEC.inputs)
    model, original = (kind(*init).cuda() for kind in (module.Model, module.reference.Model))
    for weight in original.parameters():
        weight.detach().uniform_(0.5, 2)
    model.load_state_dict(original.state_dict())
    text = model._kiln_init

    def draw(shape=sizes, view=lambda x: x):
        return [view(torch.rand(shape, device="cuda") * 3) for _ in range(count)]

    def check(call, inputs):
        with torch.no_grad():
            close(call(*inputs), original(*inputs))
        inputs = [x.detach().requires_grad_() for x in inputs]
        seed = torch.randn_like(original(*inputs))
        own, theirs = (
            torch.autograd.grad(run(*inputs), [*inputs, *owner.parameters()], seed)
            for run, owner in ((call, model), (original, original))
        )
        for pair in zip(own, theirs, strict=True):
            close(*pair)

    package.set_strict()
    for shape in (sizes, ragged):
        check(model, draw(shape))
    torch.library.opcheck(module.op, (*(x.requires_grad_() for x in draw()), *model.parameters(), text))
    for options in ({"dynamic": False}, {"dynamic": True}, {"mode": "reduce-overhead"}):
        torch.compiler.reset()
        compiled = torch.compile(lambda *inputs: model(*(x * 1 for x in inputs)) * 1, fullgraph=True, **options)
        for shape in (sizes, ragged, sizes, sizes):
            check(compiled, draw(shape))

    with torch.no_grad():
        held, graphs = draw(), []
        for _ in range(2):
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                graphs.append((graph, model(*held)))
        for graph, result in [*reversed(graphs), *graphs]:
            for x, fresh in zip(held, draw(), strict=True):
                x.copy_(fresh)
            graph.replay()
            close(result, original(*held))

    def on_a_stream(_):
        with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
            inputs = [draw() for _ in range(50)]
            return [(model(*own), original(*own)) for own in inputs]

    with ThreadPoolExecutor(4) as threads:
        results = [pair for own in threads.map(on_a_stream, range(4)) for pair in own]
    torch.cuda.synchronize()
    for pair in results:
        close(*pair)

    package.set_strict(False)
    rows, cols = sizes
    sweep = [
        *(draw((count, cols)) for count in (0, 1, rows - 1, rows + 1, 4097)),
        *(draw((rows, cols + more)) for more in (-1, 1) if not init),
        draw((rows, 2 * cols), lambda x: x[:, ::2]),
        draw((2 * rows, cols), lambda x: x[::2]),
        draw((cols, rows), lambda x: x.T),
        draw((1, cols), lambda x: x.expand(rows, cols)),
        *(draw(rows * cols + 8, lambda x, at=at: x[at:][: rows * cols].view(sizes)) for at in (1, 2, 4)),
    ]
    with warnings.catch_warnings(record=True, action="always") as caught:
        for inputs in sweep:
            check(model, inputs)
        on_cpu = [x.cpu() for x in draw()]
        close(copy.deepcopy(model).cpu()(*on_cpu), copy.deepcopy(original).cpu()(*on_cpu))
    assert [found.category for found in caught].count(package.FallbackWarning) == 1


@torch.no_grad()
def replays(package):
    """A replay must give the bits that the launcher's own first call gave, whichever tensors and stream it is on."""
    package.set_strict()
    for name in package.OPERATIONS:
        exported = getattr(package, name).Model
        examples = importlib.import_module(f"{package.__name__}._kiln.examples")
        for case in exported._kiln.spec.cases:
            example = examples.BuiltCase(exported, case, dict(case.sizes))
            model, inputs = example.model, example.inputs()
            expected = model(*inputs)
            torch.cuda.synchronize()

            def repeat(_, model=model, inputs=inputs, expected=expected):
                with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
                    copies = [[x.clone() for x in inputs] for _ in range(2)]
                    return all(torch.equal(model(*copies[number % 2]), expected) for number in range(12))

            with ThreadPoolExecutor(2) as threads:
                assert all(threads.map(repeat, range(2))), (name, case.name)
            assert exported._kiln._calls.recent[2]._forward_step.replays, (name, case.name)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                result = model(*inputs)
            graph.replay()
            assert torch.equal(result, expected), (name, case.name)


@torch.no_grad()
def ordinary_calls(package, name):
    """A reshape or a view must give the bits of the verified call. The task's small shape must be of bfloat16 rows."""
    package.set_strict()
    exported = getattr(package, name).Model
    examples = importlib.import_module(f"{package.__name__}._kiln.examples")
    case = next(case for case in exported._kiln.spec.cases if case.name == "small")
    example = examples.BuiltCase(exported, case, dict(case.sizes))
    model, inputs = example.model, example.inputs()
    expected, rows = model(*inputs), len(inputs[0])

    def check(call, given, ran="kernel"):
        explained = package.explain(call, *given)
        assert [found.ran for found in explained.decisions] == [ran], explained
        wanted = example.reference(*given)
        if ran == "kernel":
            wanted = tree_map(lambda flat, own: flat.view(own.shape).to(own.dtype), expected, wanted)
        for result in (explained.result, *(call(*given) for _ in range(12))):
            torch.testing.assert_close(result, wanted, rtol=0, atol=0)

    batched = [x.view(2, rows // 2, -1) for x in inputs]
    last_tokens = [torch.stack((x + 1, x), 1)[:, -1:] for x in inputs]
    check(model, batched)
    check(torch.compile(model, fullgraph=True, backend="aot_eager"), batched)
    check(model, [x[:, :0] for x in batched], "PyTorch")
    check(model, last_tokens)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = model(*batched)
    graph.replay()
    torch.testing.assert_close(result, model(*batched), rtol=0, atol=0)
    package.set_strict(False)
    with torch.autocast("cuda", torch.bfloat16), warnings.catch_warnings(action="ignore"):
        is_cast = tree_leaves(example.reference(*batched))[0].dtype != torch.bfloat16
        check(model, batched, "PyTorch" if is_cast else "kernel")


def curve_of(model, loss_of, batches, rate, way):
    optimiser, curve = torch.optim.Adam(model.parameters(), rate), []
    run = torch.compile(model, fullgraph=True) if way == "compiled" else model
    for x, target in batches:
        optimiser.zero_grad()
        (loss := loss_of(run(x), target).mean()).backward()
        optimiser.step()
        curve.append(loss.item())
    return torch.tensor(curve)


def losses(softmax, sizes, way="eager", steps=200):
    """Of a mixture of experts. `sizes` are those of a batch and of the mixture."""
    torch.manual_seed(0)
    batch, experts = sizes
    with torch.device("cuda"):
        model = torch.nn.Sequential(torch.nn.Linear(32, experts), softmax, torch.nn.Linear(experts, 8))
        inputs = torch.randn(steps, batch, 32)
        targets = (inputs @ torch.randn(32, 8) / 6).tanh()
    return curve_of(model, lambda y, target: (y - target).square(), zip(inputs, targets, strict=True), 0.02, way)


def training(package, sizes=(128, 512)):
    package.set_strict()
    expected = losses(package.softmax.reference.Model(), sizes)
    assert expected[-1] < expected[0] / 5
    for way in ("eager", "compiled"):
        apart = float((losses(package.softmax.Model(), sizes, way) / expected - 1).abs().max())
        print(f"{way}: the loss goes from {expected[0]:.4f} to {expected[-1]:.4f}, and at most {apart:.1e} apart")
        assert apart < 1e-3


class NextToken(torch.nn.Module):
    """Of 16 texts of 8 tokens, which gives the norm and the loss their small shapes."""

    def __init__(self, norm):
        super().__init__()
        self.embed, self.norm, self.head = torch.nn.Linear(32, 512), norm, torch.nn.Linear(512, 32000)

    def forward(self, x):
        return self.head(self.norm(self.embed(x).bfloat16()).float().view(16, 8, 512).mean(1)).bfloat16()


def token_losses(layernorm, cross_entropy, way="eager", steps=60):
    torch.manual_seed(0)
    with torch.device("cuda"):
        model, batch = NextToken(layernorm.Model(512).bfloat16()), (torch.randn(128, 32), torch.randint(32000, (16,)))
    return curve_of(model, cross_entropy.Model(), [batch] * steps, 1e-3, way)


def training_on_tokens(package):
    package.set_strict()
    expected = token_losses(package.layernorm.reference, package.cross_entropy.reference)
    assert expected[-1] < expected[0] / 5
    for way in ("eager", "compiled"):
        apart = float((token_losses(package.layernorm, package.cross_entropy, way) - expected).abs().max())
        print(f"{way}: the loss goes from {expected[0]:.4f} to {expected[-1]:.4f}, and at most {apart:.1e} apart")
        assert apart < 1 / 32  # one rounding of a logit between 4 and 8, in bfloat16
