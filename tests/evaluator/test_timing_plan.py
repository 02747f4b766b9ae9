"""Which draws timed calls fix, and which bytes and operations the floor counts. All runs in this process."""

import sys
import textwrap

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kernelkiln.evaluator.building.fake_cuda import CPU, CudaRedirect
from kernelkiln.evaluator.correctness.input_variations import OWN
from kernelkiln.evaluator.correctness.reference import Reference
from kernelkiln.evaluator.inspection.facts import shape_facts
from kernelkiln.evaluator.timing.accesses import READ, WRITTEN, Accesses
from kernelkiln.evaluator.timing.fixed_draws import fixing
from kernelkiln.evaluator.timing.timing_planner import make_timing_plan
from kernelkiln.records import TASK_MODULE, Case, Task, Work


@pytest.fixture(autouse=True)
def as_in_the_referee():
    with torch.no_grad():
        yield


class Traced:
    def __init__(self, arguments, forward, inputs, constructor="pass", backward=False, **settings):
        def block(text, depth):
            return textwrap.indent(textwrap.dedent(text), " " * depth)

        source = (
            "import random, numpy, torch\nfrom torch import nn\nF = nn.functional\n"
            f"class Model(nn.Module):\n    def __init__(self):\n        super().__init__()\n{block(constructor, 8)}\n"
            f"    def forward(self, {arguments}):\n{block(forward, 8)}\n"
            f"def get_inputs():\n{block(inputs, 4)}\ndef get_init_inputs():\n    return []\n"
        )
        task = Task(name="traced", source=source, **settings)
        task = task.with_backward() if backward else task
        self.facts = shape_facts(task, task.shapes[-1], CudaRedirect(CPU), CPU, CPU)
        self.reference = Reference(task, Case(shape=task.shapes[-1], facts=self.facts), CPU)
        self.module = sys.modules[TASK_MODULE]
        self.plan = make_timing_plan(task, self.facts, self.module, CPU)
        self.bytes_moved, self.flops = self.plan.work.bytes_moved, self.plan.work.flops

    def timed_inputs(self):
        assert self.plan.problem is None
        with fixing(self.module, CPU, self.plan.fixed):
            return dict(zip((argument.name for argument in self.facts.inputs), self.reference.draw(OWN), strict=False))

    def fixed(self):
        first, second = self.timed_inputs(), self.timed_inputs()
        return {name for name in first if torch.equal(first[name], second[name])}


RAGGED = "return (x * (torch.arange(64) < lengths[:, None])[..., None]).sum(1)"
PADDED = """
lengths = {}
x = torch.randn(16, 64, 8)
{}
return [x, lengths]"""
PAD = "x[torch.arange(64) >= lengths[:, None]] = 0"
PAD_IN_PYTHON = "for row, length in enumerate(lengths.tolist()):\n    x[row, length:] = 0"


@pytest.mark.parametrize(
    ("draw", "pad"),
    [
        ("torch.randint(1, 65, (16,))", PAD),
        ("(1 + 63 * torch.rand(16)).int()", PAD_IN_PYTHON),
        ("torch.tensor([random.randint(1, 64) for _ in range(16)])", PAD),
        ("torch.from_numpy(numpy.random.randint(1, 65, 16))", PAD),
    ],
)
def test_lengths_are_the_same_in_every_process_and_the_values_fresh_and_padded_to_them(draw, pad):
    traced = Traced("x, lengths", RAGGED, PADDED.format(draw, pad))
    assert traced.fixed() == {"lengths"}
    x, lengths = traced.timed_inputs().values()
    assert torch.equal((x != 0).any(2).sum(1), lengths.long())
    assert traced.bytes_moved == 32 * int(lengths.sum()) + lengths.nbytes + 16 * 32
    assert not torch.equal(traced.reference.draw(OWN)[1], lengths)
    assert torch.equal(Traced("x, lengths", RAGGED, PADDED.format(draw, pad)).timed_inputs()["lengths"], lengths)


@pytest.mark.parametrize(
    ("arguments", "forward", "inputs", "fixed"),
    [
        ("keys", "return keys.sort().values", "return [torch.randint(999, (500,))]", ""),
        ("keys, x", "return x[keys.argsort()]", "return [torch.randint(999, (500,)), torch.rand(500)]", ""),
        ("ids", "return torch.eye(99)[ids]", "return [torch.randint(99, (50,))]", ""),
        ("board", "return board ^ board.roll(1)", "return [torch.rand(500) < 0.5]", ""),
        (
            "x, packed",
            "return x @ torch.linspace(-1, 1, 16)[(packed & 15).long()]",
            "return [torch.rand(2, 64), torch.randint(256, (64, 64), dtype=torch.uint8)]",
            "",
        ),
        ("x, q", "return x * q", "return [torch.rand(64, 64), torch.randint(-99, 99, (64,), dtype=torch.int8)]", ""),
        ("x, mask", "return x * mask", "return [torch.rand(500), torch.rand(500) < 0.5]", "mask"),
        ("x, mask", "return x + mask", "return [torch.rand(500), -1e9 * (torch.rand(500) < 0.5)]", "mask"),
        (
            "x, mask",
            "return x * mask",
            "mask = torch.zeros(16, 64)\nfor row in mask:\n    row[: int(torch.randint(64, ()))] = 1\n"
            "return [torch.rand(16, 64), mask]",
            "mask",
        ),
        (
            "x, gates, experts",
            "return (x[:, None] * torch.eye(32)[experts] * gates[..., None]).sum(1)",
            "return [torch.rand(64, 32), *torch.rand(64, 8).topk(2)]",
            "gates experts",
        ),
        (
            "x, experts",
            "return x * torch.eye(32)[experts]",
            "x = torch.rand(64, 32)\nreturn [x, x.argmax(1)]",
            "",
        ),
        (
            "ids, offsets",
            "return F.embedding_bag(ids, torch.eye(99), offsets)",
            "return [torch.randint(99, (900,)), F.pad(torch.randint(900, (7,)).sort().values, (1, 0))]",
            "offsets",
        ),
    ],
)
def test_masks_and_routing_are_fixed_and_integers_that_are_the_data_stay_fresh(arguments, forward, inputs, fixed):
    assert Traced(arguments, forward, inputs).fixed() == set(fixed.split())


PAGED_INPUTS = """
table = torch.randperm(256)[:64].view(8, 8).int()
k, v = ((9 * torch.randn(256, 16, 2, 32)).to(torch.{0}) for _ in range(2))
return [torch.randn(8, 4, 1, 32, dtype=torch.{1}), k, v, table, torch.randint(1, 129, (8,))]"""
GATHER = """
k, v = (pool[table.long()].to(q.dtype).flatten(1, 2).transpose(1, 2).repeat_interleave(2, 1) / 9 for pool in (k, v))
mask = (torch.arange(128) < lengths[:, None])[:, None, None]
"""
ATTEND = "return (q @ k.mT).masked_fill(~mask, -torch.inf).mul(32**-0.5).softmax(-1) @ v"
EACH_SEQUENCE = """
rows = []
for query, pages, length in zip(q, table, lengths.tolist()):
    keys, values = (pool[pages].flatten(0, 1)[:length].transpose(0, 1).repeat_interleave(2, 0) for pool in (k, v))
    rows.append((query @ keys.mT / 99).softmax(-1) @ values)
return torch.stack(rows)"""


@pytest.mark.parametrize(
    ("forward", "pool", "dtype"),
    [
        (GATHER + ATTEND, "float32", "float32"),
        (GATHER + ATTEND, "float16", "float16"),
        (GATHER + ATTEND, "int8", "float32"),
        (GATHER + ATTEND, "float8_e4m3fn", "bfloat16"),
        (GATHER + "with torch.no_grad():\n    " + ATTEND, "float32", "float32"),
        (GATHER + "return F.scaled_dot_product_attention(q, k, v, mask)", "float32", "float32"),
        (EACH_SEQUENCE, "float32", "float32"),
    ],
)
def test_paged_attention_needs_the_tokens_within_the_lengths(forward, pool, dtype):
    traced = Traced("q, k, v, table, lengths", forward, PAGED_INPUTS.format(pool, dtype))
    assert traced.fixed() == {"table", "lengths"}
    q, k, _, table, lengths = traced.timed_inputs().values()
    tokens = int(lengths.sum())
    rest = traced.bytes_moved - 2 * tokens * k[0, 0].nbytes - 2 * q.nbytes - table.nbytes
    assert rest == (0 if "tolist" in forward else lengths.nbytes)  # on a CPU, no operator then reads the lengths
    if traced.facts.flops:  # torch has no formula for a CPU's fused attention
        assert 1 <= traced.flops / (4 * tokens * 4 * 32) < 1.2


def test_an_embedding_needs_the_rows_that_are_looked_up():
    traced = Traced(
        "ids", "return self.table(ids)", "return [torch.randperm(1000)[:40]]", "self.table = nn.Embedding(1000, 16)"
    )
    assert traced.fixed() == set() and traced.bytes_moved == 40 * (8 + 2 * 64)


@pytest.mark.parametrize(
    "append",
    [
        "cache[torch.arange(4), position] = new",
        "cache.scatter_(1, position.view(4, 1, 1).expand(4, 1, 16), new[:, None])",
        "cache.view(-1, 16).index_copy_(0, position + 32 * torch.arange(4), new)",
        "for row, at in enumerate(position.tolist()):\n    cache[row, at] = new[row]",
        "cache.copy_(torch.where((torch.arange(32) == position[:, None])[..., None], new[:, None], cache))",
    ],
)
def test_an_append_needs_the_rows_that_it_writes_and_its_alias_costs_nothing(append):
    inputs = "return [torch.randn(4, 32, 16), torch.randn(4, 16), torch.randint(32, (4,))]"
    traced = Traced("cache, new, position", append + "\nposition += 1\nreturn cache", inputs)
    assert traced.bytes_moved == 2 * 4 * 64 + 2 * 32
    assert traced.fixed() == {"position"} and traced.plan.steering == ("position",)


def test_a_modules_own_position_steers_and_its_cache_is_not_read():
    constructor = 'self.register_buffer("cache", torch.zeros(32, 16))\nself.register_buffer("at", torch.tensor([3]))'
    traced = Traced("x", "self.cache[self.at] = x\nself.at = self.at + 1", "return [torch.randn(1, 16)]", constructor)
    assert traced.bytes_moved == 2 * 64 + 2 * 8
    assert traced.plan.carried == traced.plan.steering == ("self.at",)


@pytest.mark.parametrize(
    "step",
    [
        "for p, g, m, v in zip(params, grads, means, squares):\n"
        "    p.mul_(0.99).addcdiv_(m.lerp_(g, 0.1), v.mul_(0.99).addcmul_(g, g).sqrt())",
        "torch._foreach_lerp_(means, grads, 0.1)\ntorch._foreach_addcmul_(squares, grads, grads)\n"
        "torch._foreach_addcdiv_(params, means, torch._foreach_sqrt(squares))",
    ],
)
def test_adamw_reads_four_tensors_and_writes_three(step):
    inputs = "return [[torch.rand(size) for size in range(1, 149)] for _ in range(4)]"
    traced = Traced("params, grads, means, squares", step, inputs)
    assert traced.bytes_moved == 7 * 4 * sum(range(149))
    assert len(traced.plan.carried) == 3 * 148 and not traced.plan.steering


def test_a_tensor_that_is_only_written_is_not_read():
    traced = Traced("x, out", "torch.add(x, 1, out=out)\nout.mul_(2)", "return [torch.rand(99), torch.rand(99)]")
    assert traced.bytes_moved == 2 * 4 * 99 and not traced.plan.carried


LAYERS = "self.net = nn.Sequential(nn.Conv1d(8, 8, 3), nn.BatchNorm1d(8), nn.ReLU(), nn.MaxPool1d(4), nn.Dropout(0.5))"


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    ("forward", "constructor"),
    [
        ("return self.net(x)", LAYERS),
        ("return x.relu().amax(1), x.topk(2).indices", "pass"),
        ("return torch.cat([part.t() * 2 for part in x.flatten(1).chunk(3, 1)])", "pass"),
        ("return self.net(x)[0]", "self.net = nn.LSTM(64, 8)"),
    ],
)
def test_a_dense_task_keeps_all_its_bytes_and_operations(forward, constructor, backward):
    traced = Traced("x", forward, "return [torch.randn(4, 8, 64)]", constructor, backward, training=True)
    assert traced.plan.work == Work.dense(traced.facts) and traced.fixed() == set()


def test_small_gradients_and_maxima_hide_no_needed_rows():
    inputs = "return [(6 * torch.randn(256, 512)).half(), torch.randint(512, (256,))]"
    for forward in ("return F.cross_entropy(x, target)", "return x.amax(1) * (target >= 0)"):
        traced = Traced("x, target", forward, inputs)
        assert traced.bytes_moved == traced.facts.bytes_moved


def test_experts_that_are_masked_out_cost_no_operations():
    forward = "return sum(layer(x) * (experts == number)[:, None] for number, layer in enumerate(self.layers))"
    constructor = "self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(8))"
    traced = Traced("x, experts", forward, "return [torch.randn(64, 32), torch.randint(4, (64,))]", constructor)
    assert traced.flops == traced.facts.flops // 8
    assert traced.bytes_moved == traced.facts.bytes_moved - 4 * 4 * 33 * 32


def test_a_reference_that_cannot_be_traced_counts_whole_and_says_why(monkeypatch):
    monkeypatch.setattr(Accesses, "count_bytes", lambda *_: 1 / 0)
    traced = Traced("x, at", "at += 1\nreturn x[at]", "return [torch.rand(99), torch.tensor([3])]")
    assert traced.plan.work == Work.dense(traced.facts) and traced.plan.steering == ("at",)
    assert "ZeroDivisionError" in traced.plan.problem


ROWS = st.lists(st.integers(-12, 11), min_size=1, max_size=5)
WAYS_TO_READ = [
    lambda table, rows: table[rows],
    lambda table, rows: table.t()[:, rows],
    lambda table, rows: table.index_select(0, rows % 12),
    lambda table, rows: table.expand(3, 12, 8).gather(1, (rows % 12).view(1, -1, 1).expand(3, -1, 8)),
    lambda table, rows: [table[row].view(torch.uint8) + 1 for row in rows.tolist()],
    lambda table, rows: table.take(8 * rows),
]


@given(st.lists(st.tuples(ROWS, st.sampled_from([None, *WAYS_TO_READ])), max_size=6))
def test_accesses_are_those_of_a_plain_model(steps):
    table, read, written = torch.zeros(12, 8), set(), set()
    with Accesses([table]) as accesses:
        for rows, way in steps:
            if way:
                way(table, torch.tensor(rows))
                read |= {row % 12 for row in rows} - written
            else:
                table[torch.tensor(rows)] = 1
                written |= {row % 12 for row in rows}
    assert (accesses.count_bytes(READ), accesses.count_bytes(WRITTEN)) == (32 * len(read), 32 * len(written))


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(("queries", "visible"), [(8, 36), (4, 10), (12, 68)])
def test_causal_attention_counts_only_the_visible_scores(queries, visible, backward):
    inputs = f"return [torch.randn(2, 3, {queries}, 16), torch.randn(2, 3, 8, 16), torch.randn(2, 3, 8, 16)]"
    call = "with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):\n    return F.scaled_dot_product_attention"
    facts = Traced("q, k, v", f"{call}(q, k, v, is_causal=True)", inputs, backward=backward).facts
    assert facts.flops == (8 if backward else 4) * 2 * 3 * visible * 16
