"""Exported operations with nested arguments and results, assignments, and a config in their constructor."""

from dataclasses import dataclass

import pytest
import torch
from exported import compiled, falls_back, like_the_reference, run_self_test, task_from, with_imports
from samples import stand_in_kernel

from kernelkiln.exporter.export_runtime.patterns import TRACES_VARS
from kernelkiln.records import Shape

pytestmark = pytest.mark.filterwarnings("ignore:.*runs the PyTorch reference")

NESTED = task_from("""
    parts = 2

    @dataclass
    class Batch:
        rows: list
        scale: float
        dtype: torch.dtype

    @dataclass(frozen=True)
    class Result:
        total: torch.Tensor
        count: int
        extras: dict

    class Model(nn.Module):
        def forward(self, batch, mask=None, *, shift, power=1):
            total = sum(batch.rows).to(batch.dtype) * batch.scale + shift["by"]
            return Result(total**power, len(batch.rows), {"low": total.min(0), "none": None}), batch

    def get_inputs():
        rows = [torch.rand(4, 8) for _ in range(parts)]
        return {"batch": Batch(rows, 0.5, torch.float64), "shift": {"by": torch.rand(8)}}
    """).model_copy(update={"shapes": (Shape(name="two"), Shape(name="three", sizes={"parts": 3}))})


@dataclass
class Batch:
    rows: list
    scale: float
    dtype: torch.dtype = torch.float64


def entries(result):
    return vars(result[0]) | {"low": result[0].extras["low"].indices, "class": type(result[0]).__name__ == "Result"}


def test_nested_values_go_in_and_come_out(package_of):
    package = package_of(NESTED, like_the_reference())
    model, original, shift = package.made.Model(), package.made.reference.Model(), {"by": torch.rand(8)}
    calls = [
        lambda batch: model(batch, shift=shift),
        lambda batch: model(shift=shift, power=1, batch=batch, mask=None),
        lambda batch: package.made.made(batch, shift),
    ]
    for call in (*calls, compiled(calls[1])):
        for parts in (2, 3):
            batch = Batch([torch.rand(4, 8) for _ in range(parts)], 0.5)
            torch.testing.assert_close(entries(result := call(batch)), entries(original(batch, shift=shift)))
            assert result[1] is batch
    assert len(package.gpu.launched) == 8
    rows, extended = batch.rows, Batch(batch.rows, 0.5)
    extended.more = 1
    others = [
        Batch(rows, 0.25),
        Batch(rows * 2, 0.5),
        Batch(tuple(rows), 0.5),
        Batch(rows, 0.5, torch.float32),
        extended,
    ]
    for other, named in [*((other, {}) for other in others), (batch, {"power": 2}), (batch, {"mask": rows[0]})]:
        result = falls_back(package, lambda: model(other, shift=shift, **named), "nested otherwise")  # noqa: B023
        torch.testing.assert_close(entries(result), entries(original(other, shift=shift, **named)))
    package.set_strict(False)
    (call := compiled(calls[2]))(batch)
    for other in (others[0], extended) if TRACES_VARS else others[:1]:
        torch.testing.assert_close(entries(call(other)), entries(original(other, shift=shift)))
    assert len(package.gpu.launched) == 9
    assert run_self_test(package, "made")


def test_a_number_that_varies_under_compile_is_still_compared(package_of):
    task = task_from("""
        class Model(nn.Module):
            def forward(self, x, rate, options):
                x[options["start"] :] *= rate

        def get_inputs():
            return [torch.rand(8), 0.5, {"start": 2, "unused": torch.rand(8)}]
        """)
    package = package_of(task, like_the_reference())
    package.set_strict(False)
    call = compiled(package.made.Model())
    for rate, start in ((0.5, 2), (0.25, 2), (0.5, 3), (0.5, 2), (0.125, 4), (0.5, 5)):
        call(x := torch.ones(8), rate, {"start": start, "unused": torch.ones(8)})
        assert x.tolist() == [1] * start + [rate] * (8 - start)
    assert len(package.gpu.launched) == 2


def test_a_backward_gets_and_gives_nested_values(package_of):
    task = task_from("""
        class Model(nn.Module):
            def forward(self, pair):
                return {"product": pair[0] * pair[1], "first": pair[0].T, "fixed": pair[1].detach()}

        def get_inputs():
            return [(torch.rand(4, 8), torch.rand(4, 8))]
        """).with_backward()
    method = """
def backward(self, grads, pair):
    kernels.launch("idle", grid=1, block=1)
    return [(grads["product"] * pair[1] + grads["first"].T, grads["product"] * pair[0])]
"""
    body = 'return {"product": pair[0] * pair[1], "first": pair[0].T, "fixed": pair[1]}'
    package = package_of(task, with_imports(stand_in_kernel(body, arguments="pair", members=method)))
    a, b = pair = tuple(torch.rand(4, 8, requires_grad=True) for _ in range(2))
    for call in (package.made.made, compiled(package.made.made)):
        result = call(pair)
        assert not result["fixed"].requires_grad
        grads = torch.autograd.grad(result["product"].sum() + 3 * result["first"].sum(), pair)
        torch.testing.assert_close(grads, (b + 3, a))
    assert len(package.gpu.launched) == 4


@pytest.mark.parametrize("kind", ["DynamicCache", "StaticCache"])
def test_a_real_transformers_cache_is_updated(package_of, kind):
    transformers = pytest.importorskip("transformers")
    task = task_from(f"""
        import transformers
        from transformers.modeling_outputs import BaseModelOutput

        def make_cache():
            config = transformers.LlamaConfig(num_hidden_layers=2, num_attention_heads=2, hidden_size=16)
            cache = transformers.{kind}(config=config{", max_cache_len=8" if kind == "StaticCache" else ""})
            for layer in range(2):
                cache.update(torch.ones(1, 2, 3, 8), torch.ones(1, 2, 3, 8), layer)
            return cache

        class Model(nn.Module):
            def forward(self, k, cache):
                keys, values = cache.update(k, k * 2, 1)
                return BaseModelOutput(last_hidden_state=keys + values, attentions=(keys,))

        def get_inputs():
            return [torch.rand(1, 2, 1, 8), make_cache()]
        """)
    package, k = package_of(task, like_the_reference()), torch.rand(1, 2, 1, 8)
    model, reference = package.made.Model(), package.made.reference
    for call in (model, compiled(model)):
        ours, theirs = reference.make_cache(), reference.make_cache()
        result, expected = call(k, ours), reference.Model()(k, theirs)
        assert type(result) is transformers.modeling_outputs.BaseModelOutput and ours.get_seq_length(1) == 4
        torch.testing.assert_close(
            (result.to_tuple(), ours.layers[1].values), (expected.to_tuple(), theirs.layers[1].values)
        )
    assert len(package.gpu.launched) == 2


def test_assignments_reach_the_callers_objects(package_of):
    task = task_from("""
        class Model(nn.Module):
            def forward(self, x, history):
                history["rows"].append(x * 2)
                history["last"], history["count"] = x, history["count"] + 1

        def get_inputs():
            return [torch.rand(8), {"rows": [torch.rand(8)], "count": 1}]
        """)
    package, x = package_of(task, like_the_reference()), torch.rand(8)
    for call in (package.made.made, compiled(package.made.Model())):
        history = {"rows": [x + 1], "count": 1}
        assert call(x, history) is None and history["last"] is x
        torch.testing.assert_close(history, {"rows": [x + 1, x * 2], "count": 2, "last": x})
    falls_back(package, lambda: package.made.made(x, history), "nested otherwise")
    assert history["count"] == 3 and len(package.gpu.launched) == 2


@dataclass
class Config:
    width: int
    scale: float


def test_a_config_must_equal_the_verified_one(package_of):
    task = task_from("""
        @dataclass
        class Config:
            width: int
            scale: float

        class Model(nn.Module):
            def __init__(self, config, shift, last=torch.tanh):
                super().__init__()
                self.config, self.gain, self.last = config, nn.Parameter(torch.rand(config.width) + shift), last

            def forward(self, x):
                return self.last(x * self.gain * self.config.scale)

        def get_inputs():
            return [torch.rand(4, 8)]

        def get_init_inputs():
            return [Config(8, 0.5), 1]
        """)
    package, x = package_of(task, like_the_reference()), torch.rand(4, 8)
    model = package.made.Model(config := Config(8, 0.5), shift=1)
    for call in (model, compiled(model), lambda x: package.made.made(x, model.gain, init=(config, 1))):
        assert torch.equal(call(x), (x * model.gain * 0.5).tanh())
    assert len(package.gpu.launched) == 3
    config.scale = 2.0
    assert torch.equal(falls_back(package, lambda: model(x), "changed"), (x * model.gain * 2).tanh())
    for other in ((config, 1), (Config(8, 0.5), 1, torch.sin)):
        falls_back(package, lambda: package.made.Model(*other)(x), "constructor arguments")  # noqa: B023
    assert run_self_test(package, "made")


def test_a_transformers_config_builds_an_exported_module(package_of):
    pytest.importorskip("transformers")
    task = task_from("""
        from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP

        class Model(LlamaMLP):
            pass

        def get_inputs():
            return [torch.rand(4, 16)]

        def get_init_inputs():
            return [LlamaConfig(hidden_size=16, intermediate_size=32, num_attention_heads=2)]
        """)
    package, x = package_of(task, like_the_reference()), torch.rand(4, 16)
    model = package.made.Model(*package.made.reference.get_init_inputs()).eval()
    for call in (model, compiled(model)):
        assert torch.equal(call(x), package.made.reference.Model.forward(model, x))
    assert len(package.gpu.launched) == 2
    (config,) = package.made.reference.get_init_inputs()
    config.hidden_act = "gelu"
    falls_back(package, lambda: package.made.Model(config).eval()(x), "constructor arguments")


def test_a_size_stays_a_size(package_of):
    task = task_from("""
        class Model(nn.Module):
            def forward(self, x, size):
                return x.view(size) / size.numel(), x.shape

        def get_inputs():
            return [torch.rand(4, 6), torch.Size([3, 8])]
        """)
    package, x = package_of(task, like_the_reference()), torch.rand(4, 6)
    for call in (package.made.Model(), compiled(package.made.Model())):
        y, size = call(x, torch.Size([3, 8]))
        assert torch.equal(y, x.view(3, 8) / 24) and size.numel() == 24
    assert len(package.gpu.launched) == 2
