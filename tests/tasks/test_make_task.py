import copy
import dataclasses
import functools
import math
import random
import threading

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from made_tasks import assert_computes_the_same, rebuilt
from torch import nn

from kernelkiln import InputError, make_task
from kernelkiln.records import Shape
from kernelkiln.tasks.task_reader import read_task

# Each of make_task's warnings says that a task falls short.
pytestmark = pytest.mark.filterwarnings("error:make_task")

SLOPE = 0.25
x = "a global with an argument's name"


def helper(value):
    return F.leaky_relu(value, SLOPE) * math.pi


def scaled_mean(x, power):
    return helper(x).sum(1) ** power / x.shape[1]


@dataclasses.dataclass
class Config:
    heads: int = 2


class Block(nn.Module):
    """A module whose constructor's arguments cannot be read from its attributes."""

    def __init__(self, width, config):
        super().__init__()
        self.config, self.act = config, F.gelu
        self.layers = nn.Sequential(nn.Linear(width, 20, bias=False), nn.Dropout(0.5), nn.BatchNorm1d(20))
        self.gain = nn.Parameter(torch.randn(20))
        self.register_buffer("mask", torch.ones(20, 20).tril(), persistent=False)

    def forward(self, x):
        return self.act(self.layers(x)) * self.gain @ self.mask / self.config.heads


class Model(nn.Module):
    def __init__(self, length):
        super().__init__()
        self.register_buffer("table", torch.arange(length * 1.0).sin())

    def forward(self, x):
        return x * self.table


def without_source(text):
    return eval(
        text, {"__name__": "__main__", "torch": torch, "layer": nn.Linear(16, 4), "offsets": torch.arange(16.0)}
    )


class Tied(nn.Module):
    """A module with shared and frozen weights, a bound method, and an attribute that cannot be copied."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.lock = nn.Linear(16, 16), nn.Linear(16, 16), threading.Lock()
        self.second.weight, self.finish = self.first.weight, self.halved
        self.first.bias.requires_grad_(False)

    def halved(self, x):
        return x / 2

    def forward(self, x):
        return self.finish(self.second(self.first(x)))


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad * ctx.saved_tensors[0] ** 2


REFERENCES = {
    "function": scaled_mean,
    "lambda": lambda x, power: x.softmax(1) ** power,
    "partial": functools.partial(F.softmax, dim=1),
    "torch's function": torch.sigmoid,
    "torch's module": nn.LayerNorm(16, eps=0.1),
    "sequence": nn.Sequential(nn.Linear(16, 9), nn.ReLU()),
    "own module": Block(16, Config(4)),
    "recurrent": nn.LSTM(16, 5, 2),
    "shared weights": Tied(),
    "autograd function": lambda x: Cube.apply(x),
    "attention": nn.TransformerEncoderLayer(16, 2, 24).eval(),
}
WITHOUT_SOURCE = {
    "function": without_source("lambda x: (x.view(-1, 4).cumsum(1) + torch.ones(4), {'i': (x + offsets).max(1)[1]})"),
    "recurrent": without_source(
        "type('Last', (torch.nn.GRU,), {'forward': lambda s, x: torch.nn.GRU.forward(s, x)[0]})(16, 5)"
    ),
}


@pytest.mark.parametrize("name", REFERENCES)
def test_the_task_computes_what_the_original_does(name, tmp_path, without_gpu):
    reference, inputs = REFERENCES[name], [torch.randn(12, 16), *[2] * (name in ("function", "lambda"))]
    folder = make_task(reference, inputs, tmp_path / "my täsk", description='Says "so".\n')
    assert_computes_the_same(folder, reference, x_dim0=7)
    task = read_task(folder)
    assert task.description == 'Says "so".'
    assert str(without_gpu.inspect(task, False).shapes["example"].inputs[0].tensor) == "float32[12, 16]"


@pytest.mark.parametrize("name", WITHOUT_SOURCE)
def test_code_without_source_is_traced_and_the_user_is_told(name, tmp_path):
    with pytest.warns(UserWarning, match=r"Python has no source.*so one call was traced"):
        make_task(WITHOUT_SOURCE[name], torch.randn(12, 16), tmp_path / "one")
    assert_computes_the_same(tmp_path / "one", WITHOUT_SOURCE[name])
    with pytest.raises(InputError, match="a trace would hold for one example only"):
        make_task(WITHOUT_SOURCE[name], torch.randn(12, 16), tmp_path / "two", more_examples=[torch.randn(3, 16)])


def test_its_sizes_can_be_set_and_reach_the_constructor(tmp_path, without_gpu):
    task = read_task(make_task(Block(16, Config()).eval(), torch.randn(12, 16), tmp_path))
    wider = task.model_copy(update={"shapes": (Shape(name="wider", sizes={"x_dim0": 3, "x_dim1": 40}),)})
    facts = without_gpu.inspect(wider, False).shapes["wider"]
    assert (facts.constructor_arguments, facts.state["layers.0.weight"].shape) == ("[40]", (20, 40))


def test_a_traced_task_refuses_other_shapes_and_makes_captured_weights_its_own(tmp_path):
    with pytest.warns(UserWarning, match="traced"):
        model, _ = rebuilt(make_task(without_source("lambda x: layer(x) / len(x)"), torch.randn(12, 16), tmp_path))
    assert sorted(parameter.numel() for parameter in model.parameters()) == [4, 64]
    with pytest.raises(ValueError, match="traced for other inputs"):
        model(torch.randn(5, 16))


def test_a_function_takes_the_modules_that_it_uses_as_its_own(tmp_path):
    layer, offsets = nn.Linear(16, 4), torch.randn(4)
    model, (x,) = rebuilt(make_task(lambda x: layer(x) + offsets, torch.randn(12, 16), tmp_path), x_dim0=5)
    model.layer.load_state_dict(layer.state_dict())
    torch.testing.assert_close(model(x), layer(x) + offsets)


def test_a_method_becomes_the_forward(tmp_path):
    model, (x,) = rebuilt(make_task(Tied().halved, torch.randn(3), tmp_path))
    assert torch.equal(model(x), x / 2)
    assert model.first.weight is model.second.weight
    assert not model.first.bias.requires_grad


def test_what_a_function_imports_from_a_neighbour_is_copied(tmp_path):
    def uses_a_neighbour(x):
        from exported import WITHOUT_KERNELKILN

        return x * len(WITHOUT_KERNELKILN)

    assert_computes_the_same(make_task(uses_a_neighbour, torch.randn(3), tmp_path), uses_a_neighbour, x_dim0=4)
    assert not read_task(tmp_path).files


def test_a_config_keeps_only_what_is_read_and_the_users_comments_stay(tmp_path):
    class Scaled(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.config, self.unused = config, "an attribute"

        def forward(self, x):
            return x * self.config.heads  # a comment

    config = Config(4)
    config.token = "a secret"
    source = read_task(make_task(Scaled(config), torch.randn(3), tmp_path)).source
    assert "SimpleNamespace(heads=4)" in source
    assert "# a comment" in source
    assert "a secret" not in source
    assert "an attribute" not in source


@dataclasses.dataclass
class Moments:
    mean: list
    step: torch.Tensor


def momentum_step(params, grads, state, *, rate, mask=None):
    state.step += 1
    for param, grad, mean in zip(params, grads, state.mean, strict=True):
        param.sub_(mean.lerp_(grad, 0.1), alpha=rate)


def test_nested_arguments_are_written_in_place_and_the_examples_are_not(tmp_path, without_gpu):
    params, grads, means = ([torch.randn(6, 4), torch.randn(4)] for _ in range(3))
    inputs, kwargs = [params, grads, Moments(means, torch.tensor(3))], {"rate": 0.5, "mask": None}
    before = copy.deepcopy((params, means)), torch.get_rng_state(), random.getstate()
    folder = make_task(momentum_step, inputs, tmp_path, kwargs=kwargs)
    torch.testing.assert_close(((params, means), torch.get_rng_state()), before[:2], rtol=0, atol=0)
    assert (inputs[2].step, random.getstate()) == (3, before[2])
    assert_computes_the_same(folder, momentum_step, params_dim0=9)
    facts = without_gpu.inspect(read_task(folder), False).shapes["example"]
    assert set(facts.writes) == {"params[0]", "params[1]", "state.mean[0]", "state.mean[1]", "state.step"}


def test_the_mode_of_each_part_is_kept_and_the_module_is_untouched(tmp_path):
    module = nn.Sequential(nn.BatchNorm1d(16), nn.Dropout(0.5), nn.BatchNorm1d(16).eval())
    before = copy.deepcopy(module.state_dict())
    model, _ = rebuilt(make_task(module, torch.randn(12, 16), tmp_path / "mixed"))
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert [inner.training for inner in model.modules()] == [True, True, True, False]
    assert_computes_the_same(tmp_path / "mixed", module)
    assert not read_task(make_task(module.eval(), torch.randn(12, 16), tmp_path / "eval")).training


def test_autocast_and_the_backward_pass_are_part_of_the_task(tmp_path):
    layer, x = nn.Linear(16, 4), torch.randn(3, 16, dtype=torch.bfloat16, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        task = read_task(make_task(layer, x, tmp_path / "under", backward=True))
        assert torch.is_autocast_enabled("cpu")
        assert not read_task(make_task(layer, x.float(), tmp_path / "off", autocast=False)).autocast
    assert (task.autocast, task.backward, task.dtype, x.grad) == ("bfloat16", True, None, None)
    assert rebuilt(tmp_path / "under")[1][0].requires_grad
    assert read_task(make_task(layer, x.float(), tmp_path / "named", autocast=torch.float16)).autocast == "float16"


@pytest.mark.gpu
def test_a_module_on_the_gpu_under_autocast(tmp_path):
    module = nn.Sequential(nn.Embedding(50, 16), Block(16, Config()), nn.Dropout(0.5)).cuda()
    ids = torch.randint(50, (12,), device="cuda")
    before = torch.cuda.get_rng_state()
    with torch.autocast("cuda", torch.bfloat16):
        task = read_task(make_task(module, ids, tmp_path, ranges={"x_dim0": (2, 64)}, backward=True))
    assert torch.equal(torch.cuda.get_rng_state(), before)
    assert (task.autocast, task.training, list(task.ranges)) == ("bfloat16", True, ["x_dim0"])
    assert_computes_the_same(tmp_path, module.cpu(), x_dim0=7)


def test_a_random_draw_that_cannot_be_judged_is_named(tmp_path):
    with pytest.warns(UserWarning, match="draws with rand_like"):
        make_task(lambda x: x + torch.rand_like(x), torch.randn(3), tmp_path)


def test_a_hook_that_changes_the_result_is_not_lost(tmp_path):
    layer = nn.Linear(16, 4)
    layer.register_forward_hook(lambda module, inputs, output: output * 2)
    with pytest.warns(UserWarning, match="differs from the original in output"):
        assert_computes_the_same(make_task(layer, torch.randn(3, 16), tmp_path), layer)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_copy_of_a_weight_is_never_stored(tmp_path):
    layer = nn.utils.weight_norm(nn.Linear(16, 4))
    with torch.no_grad():
        layer(torch.randn(16))  # leaves its weight in a plain attribute
    with pytest.warns(UserWarning, match="traced"):
        assert_computes_the_same(make_task(layer, torch.randn(3, 16), tmp_path / "t"), layer)
    assert not (tmp_path / "t" / "buffers.safetensors").exists()
    block = Block(16, Config())
    block.mask = block.gain.detach().expand(20, 20)
    with pytest.raises(InputError, match="mask holds learned values"):
        make_task(block, torch.randn(3, 16), tmp_path / "u")


def test_a_module_in_another_type(tmp_path, without_gpu):
    task = read_task(make_task(nn.Linear(16, 4).bfloat16(), torch.randn(3, 16).bfloat16(), tmp_path))
    assert without_gpu.inspect(task, False).shapes["example"].state["weight"].dtype == "bfloat16"


@pytest.mark.parametrize("init_inputs", [None, [5000]])
def test_a_table_is_made_by_the_modules_own_constructor(init_inputs, tmp_path):
    model, _ = rebuilt(make_task(Model(5000), torch.randn(5000), tmp_path, init_inputs=init_inputs))
    assert torch.equal(model.table, Model(5000).table)


class Quantised(nn.Module):
    def __init__(self, layer, dtype=torch.int8, persistent=True):
        super().__init__()
        scale = layer.weight.detach().abs().amax(1) / 127
        self.register_buffer("w", (layer.weight.detach() / scale[:, None]).to(dtype), persistent=persistent)
        self.register_buffer("scale", scale)
        self.register_buffer("order", torch.randperm(128))
        self.register_buffer("table", torch.linspace(0, 9, 128).cos(), persistent=False)
        self.gain = nn.Parameter(torch.tensor(1.2345))

    def forward(self, x):
        return F.linear(x[:, self.order], self.w.float()) * self.scale * self.table * self.gain


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_fixed_buffers_are_stored_and_learned_ones_are_drawn(dtype, tmp_path, without_gpu):
    module = Quantised(nn.Linear(128, 128), dtype)
    folder = make_task(module, torch.randn(3, 128), tmp_path)
    assert safetensors.torch.load_file(folder / "buffers.safetensors").keys() == {"order", "table"}
    model, _ = rebuilt(folder)
    assert (model.w.dtype, torch.equal(model.order, module.order)) == (dtype, True)
    assert model.w.float().std() > 30
    assert (model.w.float() == module.w.float()).float().mean() < 0.1
    assert not (model.scale == module.scale).any()
    assert "1.23" not in read_task(folder).source
    assert_computes_the_same(folder, module)
    assert "w" in without_gpu.inspect(read_task(folder), False).shapes["example"].state


def test_quantised_weights_are_stored_only_when_they_are_named(tmp_path):
    module = Quantised(nn.Linear(128, 128), persistent=False)
    with pytest.raises(InputError, match="w looks like quantised weights"):
        make_task(module, torch.randn(3, 128), tmp_path / "t")
    assert not (tmp_path / "t").exists()
    model, _ = rebuilt(make_task(module, torch.randn(3, 128), tmp_path / "t", fixed_buffers=["w", "scale"]))
    assert torch.equal(model.w, module.w)
    assert torch.equal(model.scale, module.scale)


ONES = torch.ones(2)


@pytest.mark.parametrize(
    ("reference", "inputs", "options", "phrase"),
    [
        (nn.ReLU, [ONES], {}, "an instance"),
        (torch.relu, "x", {}, "example_inputs must be"),
        (torch.relu, [2], {}, "a tensor among them"),
        (torch.add, [ONES, [ONES.to_sparse()]], {}, r"x1\[0\] must be a dense tensor"),
        (torch.add, [ONES, nn.ReLU()], {}, "x1 is a ReLU"),
        (nn.Linear(3, 3), [ONES], {}, "fails on the example inputs"),
        (nn.Linear(2, 2, device="meta"), [ONES], {}, "meta device"),
        (lambda x: (x, iter([])), [ONES], {}, r"output\[1\] is a list_iterator"),
        (without_source("lambda x: x * x.sum().item()"), [ONES], {}, "or by tracing"),
        (helper, [ONES], {"kwargs": {"value": ONES}}, "given twice"),
        (helper, [ONES], {"more_examples": [torch.ones(2, 2)]}, "1-D tensor.*2-D tensor"),
        (helper, [ONES], {"more_examples": ONES}, "more_examples must be a list"),
        (helper, [ONES], {"autocast": "float32"}, "autocast must be"),
        (torch.argmax, [ONES], {"backward": True}, "no gradient"),
        (Model(2), [ONES], {"fixed_buffers": ["tabel"]}, "no buffer of the module.*table"),
    ],
)
def test_what_cannot_be_a_task_is_named(reference, inputs, options, phrase, tmp_path):
    with pytest.raises(InputError, match=phrase):
        make_task(reference, inputs, tmp_path, **options)
    assert not list(tmp_path.iterdir())


def test_it_overwrites_nothing(tmp_path):
    (tmp_path / "task.py").write_text("mine")
    with pytest.raises(InputError, match="exists"):
        make_task(torch.relu, torch.ones(2), tmp_path)
    assert (tmp_path / "task.py").read_text() == "mine"
