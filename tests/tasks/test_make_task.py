import dataclasses
import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from kernelkiln import InputError, make_task
from kernelkiln.records import Shape
from kernelkiln.tasks.task_reader import read_task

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
    return eval(text, {"torch": torch, "layer": nn.Linear(16, 4), "offsets": torch.arange(16.0)})


def rebuilt(folder):
    names = {"__name__": "rebuilt"}
    exec(read_task(folder).source, names)
    return names["Model"](*names["get_init_inputs"]()).eval(), names["get_inputs"]()


REFERENCES = {
    "function": scaled_mean,
    "lambda": lambda x, power: x.softmax(1) ** power,
    "partial": functools.partial(F.softmax, dim=1),
    "torch's function": torch.sigmoid,
    "torch's module": nn.LayerNorm(16, eps=0.1),
    "sequence": nn.Sequential(nn.Linear(16, 9), nn.ReLU()),
    "own module": Block(16, Config(4)),
    "attention": nn.TransformerEncoderLayer(16, 2, 24),
    "no source": without_source("lambda x: (x.view(-1, 4).cumsum(1) + torch.ones(4), (x + offsets).max(1)[1])"),
    "recurrent": without_source(
        "type('Last', (torch.nn.GRU,), {'forward': lambda s, x: torch.nn.GRU.forward(s, x)[0]})(16, 5)"
    ),
}


@pytest.mark.parametrize("name", REFERENCES)
def test_the_task_computes_what_the_original_does(name, tmp_path, without_gpu):
    reference, inputs = REFERENCES[name], [torch.randn(12, 16), *[2] * (name in ("function", "lambda"))]
    folder = make_task(reference, inputs, tmp_path / "my täsk", description='Says "so".\n')
    model, fresh = rebuilt(folder)
    if isinstance(reference, nn.Module):
        assert reference.training
        model.load_state_dict(reference.state_dict())
        reference.eval()
    torch.testing.assert_close(model(*fresh), reference(*fresh))
    task = read_task(folder)
    assert task.description == 'Says "so".'
    assert ("was traced" in task.source) == (name in ("no source", "recurrent"))
    assert str(without_gpu.inspect(task, False).shapes["example"].inputs[0].tensor) == "float32[12, 16]"


def test_its_sizes_can_be_set_and_reach_the_constructor(tmp_path, without_gpu):
    task = read_task(make_task(Block(16, Config()), torch.randn(12, 16), tmp_path))
    wider = task.model_copy(update={"shapes": (Shape(name="wider", sizes={"x_dim0": 3, "x_dim1": 40}),)})
    facts = without_gpu.inspect(wider, False).shapes["wider"]
    assert (facts.constructor_arguments, facts.state["layers.0.weight"].shape) == ("[40]", (20, 40))


def test_a_traced_task_refuses_other_shapes_and_makes_captured_weights_its_own(tmp_path):
    model, _ = rebuilt(make_task(without_source("lambda x: layer(x) / len(x)"), torch.randn(12, 16), tmp_path))
    assert sorted(parameter.numel() for parameter in model.parameters()) == [4, 64]
    with pytest.raises(ValueError, match="traced for other inputs"):
        model(torch.randn(5, 16))


def test_inputs_keep_their_type_range_and_layout(tmp_path):
    image = (5 + 3 * torch.randn(4, 9, 30, 30)).bfloat16().contiguous(memory_format=torch.channels_last)
    inputs = [image, torch.randint(2, 7, (500,), dtype=torch.int32), torch.rand(500) < 0.2, torch.rand(500) + 2]
    inputs.append(torch.full([6, 6], -math.inf).triu(1))
    before = torch.get_rng_state()
    folder = make_task(lambda *values: values[0] + 1, inputs, tmp_path)
    assert torch.equal(torch.get_rng_state(), before)
    _, drawn = rebuilt(folder)
    assert [(t.dtype, t.shape, t.stride()) for t in drawn] == [(t.dtype, t.shape, t.stride()) for t in inputs]
    assert (drawn[0].float().mean(), drawn[0].float().std()) == pytest.approx((5, 3), abs=0.3)
    assert drawn[1].unique().tolist() == [2, 3, 4, 5, 6]
    assert drawn[3].min() > 1.9
    assert torch.equal(drawn[4], inputs[4])


def test_indices_follow_the_size_that_they_index(tmp_path):
    folder = make_task(F.cross_entropy, [torch.randn(64, 1000), torch.arange(5, 995, 15)[:64]], tmp_path)
    assert "torch.randint(0, x_dim1, [x_dim0]" in read_task(folder).source


def test_a_function_that_imports_a_neighbour_is_traced(tmp_path):
    def uses_a_neighbour(x):
        from samples import LEAKY

        return x * len(LEAKY.shapes)

    assert "was traced" in read_task(make_task(uses_a_neighbour, torch.randn(3), tmp_path)).source


def test_a_module_in_another_type(tmp_path, without_gpu):
    task = read_task(make_task(nn.Linear(16, 4).bfloat16(), torch.randn(3, 16).bfloat16(), tmp_path))
    assert without_gpu.inspect(task, False).shapes["example"].state["weight"].dtype == "bfloat16"


def test_a_large_table_needs_the_constructor(tmp_path):
    with pytest.raises(InputError, match=r"The buffer table holds 5000 fixed values.*give init_inputs"):
        make_task(Model(5000), torch.randn(5000), tmp_path / "t")
    assert not (tmp_path / "t").exists()
    model, _ = rebuilt(make_task(Model(5000), torch.randn(5000), tmp_path / "t", init_inputs=[5000]))
    assert torch.equal(model.table, Model(5000).table)


@pytest.mark.parametrize(
    ("reference", "inputs", "phrase"),
    [
        (nn.ReLU, [torch.ones(2)], "an instance"),
        (torch.relu, {"x": torch.ones(2)}, "example_inputs must be"),
        (torch.add, [torch.ones(2), [torch.ones(2)]], "Example input 2"),
        (nn.Linear(3, 3), [torch.ones(2)], "fails on the example inputs"),
        (lambda x: {"y": x}, [torch.ones(2)], "flat tuple"),
        (without_source("lambda x: x * x.sum().item()"), [torch.ones(2)], "or by tracing"),
    ],
)
def test_what_cannot_be_a_task_is_named(reference, inputs, phrase, tmp_path):
    with pytest.raises(InputError, match=phrase):
        make_task(reference, inputs, tmp_path)


def test_it_overwrites_nothing(tmp_path):
    (tmp_path / "task.py").write_text("mine")
    with pytest.raises(InputError, match="exists"):
        make_task(torch.relu, torch.ones(2), tmp_path)
    assert (tmp_path / "task.py").read_text() == "mine"
