"""Tasks of transformers' and timm's modules, built from small configs."""

import re

import pytest
import torch
from made_tasks import assert_computes_the_same, call, config, library, rebuilt, shapes_of
from small_models import import_timm
from torch import randn

from kernelkiln import make_task
from kernelkiln.tasks.task_reader import read_task

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:make_task")]

WIDTH, HEAD = 32, 8
SMALL = {"hidden_size": WIDTH, "num_attention_heads": 4, "intermediate_size": 48, "num_hidden_layers": 2}
DECODER = {**SMALL, "num_key_value_heads": 2, "head_dim": HEAD}


def timm(name):
    import_timm()
    return getattr(pytest.importorskip("timm.layers"), name)


def hidden(batch=2, length=5):
    return {"hidden_states": randn(batch, length, WIDTH)}


def decoder_inputs(batch=2, length=5):
    return hidden(batch, length) | {"position_embeddings": (randn(batch, length, HEAD), randn(batch, length, HEAD))}


# Each gives a reference and its example, then a piece of the code that runs.
CASES = {
    "llama norm": (lambda: (library("llama").LlamaRMSNorm(WIDTH, 1e-5), hidden(8, 1)), "torch.rsqrt(variance"),
    "llama mlp": (lambda: (library("llama").LlamaMLP(config("llama", **DECODER)), randn(2, 5, WIDTH)), "silu("),
    "rotary function": (
        lambda: (library("llama").apply_rotary_pos_emb, [randn(2, 4, 5, 8), randn(2, 2, 5, 8), *randn(2, 2, 5, 8)]),
        "def rotate_half",
    ),
    "rotary table": (
        lambda: (
            library("llama").LlamaRotaryEmbedding(config("llama", **DECODER)),
            [randn(2, 50, WIDTH), torch.arange(50)[None]],
        ),
        ".cos()",
    ),
    "qwen3 layer": (
        lambda: (library("qwen3").Qwen3DecoderLayer(config("qwen3", **DECODER), 0).eval(), decoder_inputs()),
        "scaled_dot_product_attention(",
    ),
    "bert output": (
        lambda: (library("bert").BertSelfOutput(config("bert", **SMALL)).train(), list(randn(2, 2, 5, WIDTH))),
        "self.dropout(",
    ),
    "gpt2 block": (lambda: (library("gpt2").GPT2Block(config("gpt2", "eager", **SMALL), 0), hidden()), "torch.addmm("),
    "vit layer": (lambda: (library("vit").ViTLayer(config("vit", **SMALL)).eval(), hidden()), "functional.gelu"),
    "convnext layer": (
        lambda: (library("convnext").ConvNextLayer(config("convnext", None), 16).eval(), randn(2, 16, 8, 8)),
        "self.dwconv(",
    ),
    "timm mlp": (lambda: (timm("Mlp")(WIDTH, 48, drop=0.1), randn(2, 5, WIDTH)), "self.fc1("),
    "timm attention": (lambda: (timm("Attention")(WIDTH, 4), randn(2, 5, WIDTH)), "scaled_dot_product_attention("),
    "timm norm": (lambda: (timm("LayerNorm2d")(16), randn(2, 16, 4, 4)), "F.layer_norm("),
    "timm drop path": (lambda: (timm("DropPath")(0.2), randn(8, 5, WIDTH)), "bernoulli_("),
}


@pytest.mark.parametrize("name", CASES)
def test_the_task_shows_the_code_and_needs_only_torch(name, tmp_path, without_gpu):
    make, code = CASES[name]
    reference, example = make()
    task = read_task(folder := make_task(reference, example, tmp_path))
    assert code in task.source
    assert not re.search(r"(?m)^\s*((import|from) (transformers|timm)|@(?!torch\.))", task.source)
    assert not re.search("ACT2FN|ALL_ATTENTION|Args:", task.source)
    assert task.training == (getattr(reference, "training", False) and name != "rotary function")
    assert_computes_the_same(folder, reference, **{next(iter(task.shapes[0].sizes)): 3})
    without_gpu.check(task, without_gpu.inspect(task, False))


def filled(cache, batch, length):
    for layer in range(2):
        cache.update(randn(batch, 2, length, HEAD), randn(batch, 2, length, HEAD), layer)
    return cache


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("kind", ["static", "dynamic"])
def test_a_decoder_layer_takes_its_cache(kind, tmp_path, without_gpu):
    transformers, settings = pytest.importorskip("transformers"), config("llama", **DECODER)
    layer, width = library("llama").LlamaDecoderLayer(settings, 1).eval(), 24 if kind == "static" else 7
    cache = transformers.StaticCache(settings, 24) if kind == "static" else transformers.DynamicCache(config=settings)
    example = decoder_inputs(1, 1) | {
        "attention_mask": (torch.arange(width) < 7).view(1, 1, 1, width),
        "position_ids": torch.tensor([[6]]),
        "past_key_values": filled(cache, 1, 6),
    }
    task = read_task(folder := make_task(layer, example, tmp_path, ranges={"hidden_states_dim0": (1, 4)}))
    assert cache.get_seq_length(1) == 6
    assert ("index_copy_(" if kind == "static" else "torch.cat([self.keys") in task.source
    assert set(re.findall(r"from transformers\.(\w+)", task.source)) == {"cache_utils"}
    width += 3 * (kind == "dynamic")
    shapes = [
        [3, 4, WIDTH],
        [3, 4, HEAD],
        [3, 4, HEAD],
        [3, 1, 4, width],
        [3, 4],
        [3, 2, 24 if width == 24 else 6, HEAD],
    ]
    assert shapes_of(folder, hidden_states_dim0=3, hidden_states_dim1=4)[:6] == shapes
    assert_computes_the_same(folder, layer, hidden_states_dim0=3, hidden_states_dim1=4)
    facts = without_gpu.inspect(task, False)
    without_gpu.check(task, facts)
    assert "past_key_values.layers[1].keys" in (*facts.shapes["example"].writes, *facts.shapes["example"].output_names)


def test_a_decorator_that_computes_is_kept(tmp_path):
    scaling = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    rotary = library("llama").LlamaRotaryEmbedding(
        config("llama", **DECODER, max_position_embeddings=8, rope_parameters=scaling)
    )
    model, _ = rebuilt(make_task(rotary, [randn(2, 5, WIDTH), torch.arange(5)[None]], tmp_path))
    longer = [randn(2, 20, WIDTH), torch.arange(20)[None]]
    torch.testing.assert_close(call(model, longer), call(rotary, longer))
