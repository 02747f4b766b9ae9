"""Real operations go from make_task through the judge to an export, which then stands in for the original."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from exported import export_of, like_the_reference, on_stand_in_gpu, with_imports, won
from made_tasks import call, config, library
from samples import stand_in_kernel, with_made_up_baselines
from torch import nn, randn

from kernelkiln import make_task
from kernelkiln.runtime.dropout import DropoutMode
from kernelkiln.tasks.task_reader import read_task

pytestmark = pytest.mark.filterwarnings("error:make_task")

SMALL = {"hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 48, "num_hidden_layers": 1}


class Quantised(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("w", torch.randint(-127, 128, (128, 128), dtype=torch.int8))
        self.register_buffer("scale", torch.rand(128) / 100)
        self.register_buffer("table", randn(128), persistent=False)

    def forward(self, x):
        return F.linear(x, self.w.to(x.dtype)) * self.scale + self.table


def dropout_add_norm(x, residual, weight, bias):
    return F.layer_norm(F.dropout(x, 0.1) + residual, x.shape[-1:], weight, bias)


def linear_cross_entropy(x, weight, target):
    return F.cross_entropy(F.linear(x, weight), target)


def adamw(params, grads, exp_avgs, exp_avg_sqs, step):
    step += 1
    for param, grad, exp_avg, exp_avg_sq in zip(params, grads, exp_avgs, exp_avg_sqs, strict=True):
        exp_avg.lerp_(grad, 0.1)
        exp_avg_sq.mul_(0.999).addcmul_(grad, grad, value=0.001)
        param.mul_(0.999).sub_(0.01 * exp_avg / (1 - 0.9**step) / ((exp_avg_sq / (1 - 0.999**step)).sqrt() + 1e-8))


def kv_append(cache, keys, positions):
    cache[torch.arange(len(keys), device=keys.device), :, positions] = keys


def paged_decode(query, pool, table, lengths):
    keys = pool[table].flatten(1, 2)
    is_unused = torch.arange(keys.shape[1], device=keys.device) >= lengths[:, None]
    scores = torch.einsum("bd,btd->bt", query, keys).masked_fill(is_unused, -torch.inf)
    return torch.einsum("bt,btd->bd", scores.softmax(-1), keys)


def top_p(logits, uniforms):
    probs, tokens = logits.float().softmax(-1).sort(-1, descending=True)
    sums = probs.masked_fill(probs.cumsum(-1) - probs > 0.9, 0).cumsum(-1)
    return tokens.gather(-1, (sums < uniforms[:, None] * sums[:, -1:]).sum(-1, True).clamp(max=logits.shape[-1] - 1))


class Cache:
    """Grows as transformers' DynamicCache does. Each worker would take seconds to import that."""

    def __init__(self, keys, values):
        self.keys, self.values = keys, values

    def update(self, keys, values, *_, **__):
        self.keys, self.values = torch.cat([self.keys, keys], 2), torch.cat([self.values, values], 2)
        return self.keys, self.values


def decoder_layer():
    settings, cache = config("llama", **SMALL), Cache(randn(2, 4, 6, 8), randn(2, 4, 6, 8))
    example = {"hidden_states": randn(2, 1, 32), "position_embeddings": tuple(randn(2, 2, 1, 8).unbind())}
    return library("llama").LlamaDecoderLayer(settings, 0).eval(), example | {"past_key_values": cache}, {}


def tensors(make):
    return [make(8, 16), make(5)]


TRAINING = {"backward": True, "autocast": torch.bfloat16}
# Each gives a reference, its example and make_task's options.
CASES = {
    "llama norm": lambda: (library("llama").LlamaRMSNorm(32, 1e-5).bfloat16(), [randn(8, 1, 32).bfloat16()], {}),
    "llama mlp": lambda: (library("llama").LlamaMLP(config("llama", **SMALL)), [randn(2, 5, 32)], {}),
    "rotary function": lambda: (
        library("llama").apply_rotary_pos_emb,
        [randn(2, 5, 4, 8).transpose(1, 2), randn(2, 5, 2, 8).transpose(1, 2), randn(1, 5, 8), randn(1, 5, 8)],
        {"ranges": {"q_dim2": (4, 5)}},
    ),
    "decoder layer": decoder_layer,
    "quantised buffer": lambda: (Quantised(), [randn(4, 128)], {}),
    "bert output": lambda: (
        library("bert").BertSelfOutput(config("bert", **SMALL)).train(),
        [randn(2, 5, 32), randn(2, 5, 32)],
        TRAINING,
    ),
    "dropout add norm": lambda: (dropout_add_norm, [randn(6, 32), randn(6, 32), randn(32), randn(32)], {}),
    "linear cross-entropy": lambda: (
        linear_cross_entropy,
        [randn(12, 32), nn.Parameter(randn(50, 32) / 8), torch.randint(50, (12,))],
        {"backward": True},
    ),
    "adamw": lambda: (adamw, [*map(tensors, (randn, randn, torch.zeros, torch.zeros)), torch.tensor(0.0)], {}),
    "kv append": lambda: (kv_append, [torch.zeros(3, 2, 32, 8), randn(3, 2, 8), torch.tensor([5, 9, 2])], {}),
    "paged decode": lambda: (
        paged_decode,
        [randn(3, 8), randn(20, 4, 8), torch.randperm(20)[:15].view(3, 5).int(), torch.tensor([3, 17, 9]).int()],
        {},
    ),
    "top-p": lambda: (top_p, [randn(4, 200).bfloat16(), torch.rand(4)], {}),
}

SAVES_LOG_SUM_EXP = stand_in_kernel(
    """
    logits = x @ weight.T
    save_for_backward(log_sum_exp=(log_sum_exp := logits.logsumexp(1, True)))
    return -logits.log_softmax(1).gather(1, target[:, None]).mean()
    """,
    arguments="x, weight, target",
    members="""
    def backward(self, grad_output, x, weight, target, log_sum_exp):
        kernels.launch("idle", grid=1, block=1)
        probs = (x @ weight.T - log_sum_exp).exp()
        grad = (probs / probs.sum(1, True) - torch.eye(len(weight))[target]) * grad_output / len(x)
        return grad @ weight, grad.T @ x
    """,
)


def kernel_for(name, facts):
    if name == "linear cross-entropy":
        return with_imports(SAVES_LOG_SUM_EXP)
    if not facts.shapes["example"].dropouts:
        return like_the_reference()
    files = with_imports(like_the_reference(), "from kernelkiln.runtime.dropout import DropoutMode").files
    launcher = files["model.py"].replace("return super", "with DropoutMode().active(): return super")
    return like_the_reference().model_copy(update={"files": files | {"model.py": launcher}})


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", CASES)
def test_a_made_task_is_judged_and_exported(name, tmp_path, on_stand_in, without_gpu, monkeypatch):
    monkeypatch.setattr("kernelkiln.exporter.package.Evaluator", lambda: contextlib.nullcontext(without_gpu))
    torch.manual_seed(0)
    reference, example, options = CASES[name]()
    task = read_task(make_task(reference, example, tmp_path / "made", **options))
    kernel = kernel_for(name, facts := on_stand_in.inspect(task, False))
    verdict = on_stand_in.evaluate(task, facts, kernel, 60, with_made_up_baselines(on_stand_in, facts))
    assert verdict.status == "passed", verdict.reason

    package = on_stand_in_gpu(export_of(tmp_path, without_gpu, task, kernel, won(task, weights=verdict.weights)))
    exported = package.made.Model(*package.made.reference.get_init_inputs()).train(task.training)
    if isinstance(reference, nn.Module):
        exported.to(task.dtype and getattr(torch, task.dtype)).load_state_dict(reference.state_dict())
    with torch.autocast("cpu", enabled=bool(task.autocast)):
        torch.manual_seed(1)
        found = call(exported, example, contextlib.nullcontext())
        torch.manual_seed(1)
        expected = call(reference, example, DropoutMode().active())
    torch.testing.assert_close(found, expected, **({"rtol": 0.02, "atol": 0.02} if task.autocast else {}))
    assert package.gpu.launched
