"""Nested arguments and results, keywords, assignments, aliases and real strides go through the judge."""

import textwrap

import pytest
import samples
from samples import stand_in_kernel

from kernelkiln.evaluator import Fault
from kernelkiln.evaluator.correctness.input_variations import variations
from kernelkiln.records import Task

CLASSES = """
@dataclasses.dataclass(frozen=True)
class Result:
    total: torch.Tensor
    extra: object = None

class Cache:
    def __init__(self, keys):
        self.keys, self.length, self.dtype, self.device = keys, len(keys), keys.dtype, keys.device
"""


def task_of(arguments, body, inputs, **settings):
    source = f"""import dataclasses, torch
from torch import randn
{CLASSES}
class Model(torch.nn.Module):
    def forward(self, {arguments}):
{textwrap.indent(body, " " * 8)}

def get_inputs():
    return {inputs}

def get_init_inputs():
    return []
"""
    return Task(name="made", source=source, **settings)


ROPE = (
    "x, angles, *, scale, mask=None",
    "return {'y': x * angles[0] + scale * angles[1], 'rest': [x.sum(1), None]}",
    "{'scale': 2.0, 'angles': (randn(9), randn(9)), 'x': randn(5, 9), 'mask': None}",
)
DATACLASS = "batch", "return Result(batch['a'] + batch['b'][0])", "[{'a': randn(5, 9), 'b': [randn(9), 3]}]"
GROWING = (
    "x, cache",
    "cache.keys = torch.cat([cache.keys, x])\ncache.length += len(x)\nreturn cache.keys.sum(0)",
    "[randn(2, 9), Cache(randn(5, 9))]",
)
STEP = (
    "params, grads",
    "torch._foreach_add_(params, grads, alpha=-0.1)",
    "[[randn(n) for n in range(2, 9)] for _ in 'pg']",
)
FILLED = "x, cache", "cache['k'] = x * 2\ncache['n'][0] += 1\nreturn x + 1", "[randn(2, 9), {'n': [0]}]"
APPEND = "cache, x", "cache[3] = x\nreturn cache[:4]", "[randn(8, 9), randn(9)]"
SNAPSHOT = "cache, x", "cache[3] = x\nreturn cache.clone()", "[randn(8, 9), randn(9)]"
SLICED = "x, gain", "x.mul_(gain)", "[randn(5, 32)[:, 8:17], randn(9).expand(5, 9)]"
CHUNKS = "q, k, v", "q.mul_(2)\nreturn q[1], k + v", "list(randn(4, 24).chunk(3, 1))"
COPIED = "x", "return x.contiguous().mul_(2) + x", "[randn(4, 24)[:, :8]]"
SIZE = "x, size", "return x.view(size) / size.numel(), x.shape", "[randn(4, 6), torch.Size([3, 8])]"
# A task, the kernel's body, and any refusal's phrase.
CASES = {
    "keywords": (ROPE, ROPE[1], None),
    "wrong nested value": (ROPE, ROPE[1].replace("sum", "mean"), "The value of output['rest'][0]"),
    "missing key": (ROPE, "return {'y': x}", "The result['rest'] is missing"),
    "tensor for None": (ROPE, ROPE[1].replace("None", "x"), "['rest'][1] is a Tensor, and the reference gives None"),
    "dict for a dataclass": (DATACLASS, "return dict(total=batch['a'] + batch['b'][0], extra=None)", None),
    "assignment": (GROWING, GROWING[1], None),
    "assignment left out": (GROWING, "cache.length += 2\nreturn cache.keys.sum(0) + x.sum(0)", "of cache.keys is"),
    "counter left alone": (GROWING, GROWING[1].replace("+= len(x)", "+= 0"), "cache.length is 5, and the reference"),
    "assignment to a literal": (FILLED, FILLED[1], None),
    "literal left alone": (FILLED, "return x + 1", "cache['n'][0] is 0, and the reference gives 1"),
    "list": (STEP, "for p, g in zip(params, grads): p -= 0.1 * g", None),
    "list's last left out": (STEP, "for p, g in zip(params[:-1], grads): p -= 0.1 * g", "The updated params[6] is as"),
    "result for nothing": (STEP, f"{STEP[1]}\nreturn params[0]", "is a Tensor, and the reference gives None"),
    "view": (APPEND, APPEND[1], None),
    "copy for a view": (APPEND, APPEND[1] + ".clone()", "is a copy, and the reference returns a view of cache"),
    "view for a copy": (SNAPSHOT, "cache[3] = x\nreturn cache", "is a view of cache"),
    "parts of one tensor": (CHUNKS, CHUNKS[1], None),
    "write to a contiguous copy": (COPIED, "return 3 * x", None),
    "a size": (SIZE, "return x.view(size) / size.numel(), (4, 6)", None),
    "strides": (SLICED, "x.mul_(gain)", None),
    "strides ignored": (SLICED, "x.as_strided((5, 9), (9, 1)).mul_(gain)", "x"),
    "gap written": (SLICED, "x.mul_(gain)\nx.as_strided((10,), (1,))[9:] = 0", "out of bounds, beside its input x"),
}


@pytest.mark.parametrize("name", CASES)
def test_a_kernel_must_do_all_that_the_call_does(verdict_of, name):
    parts, body, phrase = CASES[name]
    verdict = verdict_of(stand_in_kernel(body, arguments=parts[0]), task_of(*parts))
    assert verdict.status == ("incorrect" if phrase else "passed"), verdict.reason
    assert (phrase or "") in verdict.reason


def facts_of(evaluator, parts, **settings):
    return evaluator.inspect(task_of(*parts, **settings), with_neighbours=False).shapes["default"]


def test_the_record_names_each_leaf_by_its_path(without_gpu):
    facts = facts_of(without_gpu, ROPE)
    assert [given.name for given in facts.inputs] == ["x", "angles[0]", "angles[1]", "scale", "mask"]
    assert facts.outline == (
        "angles = (Tensor, Tensor)",
        "# given by name: scale, mask",
        "return {'y': Tensor, 'rest': [Tensor, None]}",
    )
    assert facts_of(without_gpu, GROWING).output_names == ("output", "cache.keys")


def test_the_record_has_real_strides_and_aliases(without_gpu):
    x, gain = (given.tensor for given in facts_of(without_gpu, SLICED).inputs)
    assert (x.strides, x.size_bytes, x.span_bytes) == ((32, 1), 4 * 45, 4 * (4 * 32 + 9))
    assert (gain.strides, gain.size_bytes, gain.span_bytes) == ((0, 1), 36, 36)
    cast = facts_of(without_gpu, SLICED, dtype="bfloat16")
    assert [given.tensor.strides for given in cast.inputs] == [(32, 1), (0, 1)]
    windows = facts_of(without_gpu, ("x", "return x + 1", "[randn(9).unfold(0, 4, 1)]"))
    assert windows.inputs[0].tensor.is_dense and windows.structure is None
    (alias,) = facts_of(without_gpu, (APPEND[0], "cache[3] = x\nreturn cache[2:4].T", APPEND[2])).aliases.values()
    assert (alias.of, alias.strides, alias.offset) == ("cache", (1, 9), 18)


def test_a_write_counts_for_one_input_though_others_share_its_memory(without_gpu):
    facts = facts_of(without_gpu, CHUNKS)
    assert (list(facts.writes), facts.aliases[0].of, facts.aliases[0].offset) == (["q"], "q", 24)
    assert list(facts_of(without_gpu, ("a, b", "a.add_(b)", "[randn(4)] * 2")).writes) == ["a"]


def test_an_output_may_be_a_view_of_a_weight(on_stand_in):
    weight, results = "self.w = torch.nn.Parameter(torch.randn(129))", "x + self.w, self.w{}[:4]"
    members = f"def __init__(self):\n    super().__init__()\n    {weight}"
    kernel = stand_in_kernel(f"return {results.format('.detach()')}", members=members)
    verdict = samples.judge(on_stand_in, kernel, samples.task_of(results.format(""), constructor=weight))
    assert verdict.status == "passed", verdict.reason


def test_a_table_that_the_first_call_builds_is_no_state(without_gpu):
    body = "if not hasattr(self, 'table'):\n    self.table = Cache(torch.ones(3).mul_(2))\nreturn x * self.table.keys"
    assert not facts_of(without_gpu, ("x", body, "[randn(3)]")).writes


@pytest.mark.parametrize(
    ("parts", "phrase"),
    [
        (("x", "x.sqrt_()", "[randn(99)]"), "The updated x has NaN"),
        (("x", "self.step = getattr(self, 'step', 0) + 1\nreturn x * self.step", "[randn(3)]"), "number self.step"),
    ],
)
def test_unsound_state_is_refused_by_name(without_gpu, parts, phrase):
    with pytest.raises(Fault, match=phrase):
        without_gpu.check(task := task_of(*parts), without_gpu.inspect(task, False))


def test_a_long_list_is_varied_as_one_input_within_its_domain(without_gpu):
    task = task_of(*STEP, domains={"grads": "positive"})
    facts = without_gpu.inspect(task).shapes["default"]
    named = [str(variation) for variation in variations(task, facts) if variation.change in ("signed", "nan")]
    assert named == ["on params with random signs", "on params with NaN", "on grads with NaN"]
    assert facts.inputs_text.startswith("params: 7 tensors (1 of float32[2], 1 of float32[3], ")


@pytest.mark.parametrize(
    ("parts", "phrase"),
    [
        (("x", "pass", "[randn(3)]"), "nothing to do"),
        (("x, f", "return f(x)", "[randn(3), lambda x: x]"), "f needs get_inputs.<locals>.<lambda>"),
        (("x, f", "return f(x)", "[randn(3), torch.nn.ReLU()]"), "f is a ReLU, and a call can take no nn.Module"),
        (("x, s", "return x * s", "[randn(3), __import__('numpy').float32(2)]"), "The input s is a numpy.float32"),
        (("x, *, s", "return x * s", "[randn(3)], {'s': 2}"), "does not fit forward(x, s): too many positional"),
        (("xs", "return xs[0] + 1", "[[randn(torch.randint(1, 9999, ())) for _ in 'ab']]"), "another shape each time"),
        (("x", "x -= x.grad", "[x := randn(3), setattr(x, 'grad', randn(3))][:1]"), "Pass gradients as arguments"),
        (("x", "return vars(self).setdefault('cache', Cache(x * 0)).keys.add_(x) + 1", "[randn(3)]"), "neither an arg"),
        (("x", "return x[0] + 1", "[(a := [randn(3)], a.append(a))[0]]"), "x holds itself"),
        (("x", "return x + 1", "{0: randn(3)}"), "keys must be the names"),
        (("x", "return x + 1, x.sum().item()", "[randn(3)]"), "changes between calls"),
        (("xs", "return xs.pop() + 1", "[[randn(3)]]"), "xs loses an entry"),
        (("xs", "return xs[0] + 1", "[[torch.empty(1)] * 5000]"), "the limit is 4096"),
    ],
)
def test_what_cannot_be_recorded_is_refused_by_name(without_gpu, parts, phrase):
    with pytest.raises(Fault) as refusal:
        facts_of(without_gpu, parts)
    assert refusal.value.status == "bad_task"
    assert phrase in refusal.value.reason
