"""Dropout, saved tensors, autocast and buffers that training updates go through the judge."""

import textwrap

import pytest
import torch
import torch.nn.functional as F
from samples import judge, stand_in_kernel, task_of

from kernelkiln.evaluator import Fault
from kernelkiln.evaluator.autocast import autocast

IDLE = 'kernels.launch("idle", grid=1, block=1)'
DROPOUT = task_of("nn.functional.dropout(x.exp(), 0.25)", "torch.randn(64, 512)").model_copy(
    update={"domains": {"x": "as_given"}}
)
DRAW = "state = philox_state(x.device)\nmask = dropout_mask(state, x.shape, 0.25)"
FORWARD = "{}\nsave_for_backward(state=state, e=x.exp())\nreturn x.exp() * mask / 0.75"
BACKWARD = "return grad_output * e * dropout_mask(state, e.shape, 0.25) / 0.75"


def training_kernel(forward, backward=None, asks_for="e, state", constructor="pass", **options):
    members = f"def __init__(self):\n    super().__init__()\n    {constructor}\n"
    if backward:
        members += f"def backward(self, grad_output, {asks_for}):\n" + textwrap.indent(f"{IDLE}\n{backward}", "    ")
    kernel = stand_in_kernel(forward, members=members, **options)
    launcher = kernel.files["model.py"].replace("Kernels\n", "Kernels, dropout_mask, philox_state, save_for_backward\n")
    return kernel.model_copy(update={"files": kernel.files | {"model.py": launcher}})


MASKS = {
    "right": (DRAW, None),
    "wrong rate": (DRAW.replace("0.25", "0.2"), "of the values, and the rate is 25.0%"),
    "one mask for all rows": (DRAW.replace("x.shape", "x.shape[1:]"), "must be dropped independently"),
    "unrepeatable": (DRAW.replace("(state,", "(state + time.time_ns(),"), "does not follow from this call's seed"),
    "state kept": (DRAW.replace("philox_state(x.device)", "vars(self).setdefault('s', philox_state(x.device))"), "At"),
    "generator not advanced": (
        "with torch.random.fork_rng([0] if x.is_cuda else []):\n" + textwrap.indent(DRAW, "    "),
        "every call would drop the same elements",
    ),
    "frozen in a graph": (
        "self.s = state = self.s if self.capturing(x) else philox_state(x.device)\n"
        "mask = dropout_mask(state, x.shape, 0.25)",
        "replay",
    ),
}


@pytest.mark.parametrize("name", MASKS)
def test_dropout_must_follow_torchs_generator(verdict_of, name):
    draw, phrase = MASKS[name]
    kernel = training_kernel(FORWARD.format(draw), constructor=CAPTURING)
    verdict = verdict_of(kernel, DROPOUT)
    assert verdict.status == ("incorrect" if phrase else "passed"), verdict.reason
    assert (phrase or "") in verdict.reason
    assert verdict.not_capturable is None


# A CPU build has this function only during an emulated capture.
CAPTURING = (
    "self.capturing = lambda x: (x.is_cuda or hasattr(torch.cuda.is_current_stream_capturing, 'mock_calls'))"
    " and torch.cuda.is_current_stream_capturing()"
)
# The forward's last lines, the backward's parameters and body, and any refusal's phrase.
SAVING = {
    "right": ("", "e, state", BACKWARD, None),
    "new mask in backward": ("", "e", f"state = philox_state(e.device)\n{BACKWARD}", "another mask than the forward"),
    "kept on the module": ("self.e = x.exp()", "state", f"e = self.e\n{BACKWARD}", "The gradient of x"),
    "saved scratch space": (
        "save_for_backward(kept=vars(self).setdefault('scratch', x + 0).copy_(x.exp()))", "kept, state",
        f"e = kept\n{BACKWARD}", "A later call of forward overwrote kept",
    ),
    "saved tensor destroyed": (
        "", "e, state", BACKWARD.replace("grad_output * e", "e.mul_(grad_output)"), "backward overwrote e",
    ),
    "never saved": ("", "e, state, mean", BACKWARD, "backward asks for mean"),
}  # fmt: skip


@pytest.mark.parametrize("name", SAVING)
def test_backward_gets_what_its_own_forward_saved(verdict_of, name):
    more, asks_for, backward, phrase = SAVING[name]
    verdict = verdict_of(
        training_kernel(FORWARD.format(f"{DRAW}\n{more}"), backward, asks_for), DROPOUT.with_backward()
    )
    assert verdict.refused == bool(phrase), verdict.reason
    assert (phrase or "") in verdict.reason


BUFFER = "self.register_buffer('mean', torch.ones(33))"
# The reference, a launcher's forward and backward, and what `backward` asks for.
KEPT_ON_THE_MODULE = {
    "signs": (
        "x.relu() * x", "self.m = x > 0\nsave_for_backward(e=2 * x)\nreturn x.relu() * x",
        "return grad_output * e * self.m", "e",
    ),
    "indices": (
        "x.sin() * at", "self.at = at\nsave_for_backward(e=x.cos())\nreturn x.sin() * at",
        "return grad_output * e * self.at", "e",
    ),
    "an updated buffer": (
        "x * self.mean.lerp_(x.detach().mean(0), 0.1).clone()", "return x * self.mean.lerp_(x.mean(0), 0.1)",
        "return grad_output * self.mean", "x",
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", KEPT_ON_THE_MODULE)
def test_backward_cannot_read_what_a_later_forward_replaces(on_stand_in, name):
    reference, *parts = KEPT_ON_THE_MODULE[name]
    task = task_of(reference, "torch.randn(8, 33), torch.randint(9, (33,))", "x, at", BUFFER)
    task = task.model_copy(update={"domains": dict.fromkeys(("x", "at"), "as_given")}).with_backward()
    verdict = judge(on_stand_in, training_kernel(*parts, BUFFER, arguments="x, at"), task)
    assert verdict.status == "incorrect" and "The gradient of x" in verdict.reason, verdict.reason


CHECKPOINT = "__import__('torch.utils.checkpoint').utils.checkpoint.checkpoint"
# A reference in training mode, and any refusal's phrase.
RANDOM = {
    "a rare drop of a tiny branch": ("x + 1e-7 * x.sin() * (0.999 + torch.rand(4, 1)).floor()", "draws with rand."),
    "slight noise": ("x + 1e-4 * torch.randn_like(x)", "draws with randn_like."),
    "a layer drop of 0": ("x if torch.rand([]) < 0 else x.sin()", None),
    "a fixed seed": ("x * torch.rand(8, generator=torch.Generator().manual_seed(0), device='cpu').to(x)", None),
    "rates of 0 and 1": ("nn.functional.dropout(x.sin(), 0.0) + nn.functional.dropout(x, 1.0)", None),
    "recurrent layers": ("self.layers(x)[0]", "self.layers has dropout between its layers"),
    "a checkpoint": (f"{CHECKPOINT}(nn.Dropout(), x.sin(), use_reentrant=False)", "activation checkpointing"),
}


@pytest.mark.parametrize("name", RANDOM)
def test_randomness_that_no_kernel_can_follow_is_refused(without_gpu, name):
    reference, phrase = RANDOM[name]
    layers = "self.layers = nn.LSTM(8, 8, 2, dropout=0.1)" if "layers" in reference else "pass"
    task = task_of(reference, "torch.randn(4, 8)", constructor=layers).model_copy(update={"training": True})
    task, reason = task.with_backward(name == "a checkpoint"), None
    try:
        refusal = without_gpu.check(task, without_gpu.inspect(task, with_neighbours=False))
        reason = refusal and refusal.reason
    except Fault as fault:
        reason = fault.reason
    assert phrase in (reason or "") if phrase else reason is None, reason


@pytest.mark.parametrize("setting", [None, "float16"])
@pytest.mark.parametrize("place", ["block", "decorator"])
def test_a_task_may_turn_autocast_on_itself(on_stand_in, place, setting):
    task, own = task_of("x @ x.T", "torch.randn(4, 24)"), "torch.autocast('cuda', torch.bfloat16)"
    old, new = (
        ("return x @", f"with {own}: return x @") if place == "block" else ("def forward", f"@{own}\n    def forward")
    )
    settings = {"source": task.source.replace(old, new), "autocast": setting, "domains": {"x": "as_given"}}
    kernel = stand_in_kernel("return (x.double() @ x.double().T).bfloat16()")
    verdict = judge(on_stand_in, kernel, task.model_copy(update=settings))
    assert (verdict.status, verdict.precision) == ("passed", setting or "bfloat16"), verdict.reason


def test_without_a_backward_pytorch_drops_the_same_elements(verdict_of):
    verdict = verdict_of(training_kernel(FORWARD.format(DRAW)), DROPOUT.with_backward())
    assert (verdict.status, verdict.lacks) == ("passed", "backward"), verdict.reason


def test_attention_and_channel_dropout_are_recorded(without_gpu):
    attention = "nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5)"
    task = task_of(f"nn.functional.dropout2d({attention}, 0.25)", "torch.randn(2, 3, 5, 8)")
    facts = without_gpu.inspect(task)
    assert [(draw.shape, draw.p) for draw in facts.shapes["default"].dropouts] == [
        ((2, 3, 5, 5), 0.5),
        ((2, 3, 1, 1), 0.25),
    ]
    assert without_gpu.check(task, facts) is None


@pytest.mark.parametrize("momentum", [0.1, 0.2])
def test_a_task_with_gradients_may_update_its_buffers(verdict_of, momentum):
    constructor = "self.register_buffer('mean', torch.zeros(129))"
    task = task_of("(self.mean.lerp_(x.detach().mean(0), 0.1), x.sin())[1]", constructor=constructor).with_backward()
    forward = f"self.mean.lerp_(x.mean(0), {momentum})\nreturn x.sin()"
    verdict = verdict_of(training_kernel(forward, "return grad_output * x.cos()", "x", constructor), task)
    assert verdict.status == ("passed" if momentum == 0.1 else "incorrect"), verdict.reason


def test_gradients_of_nested_values(verdict_of):
    task = task_of("{'y': xs[0] * xs[1], 'n': None}", "[torch.randn(5, 9), torch.randn(5, 9)]", "xs").with_backward()
    backward = "return [grad_output['y'] * xs[1], grad_output['y'] * xs[0]]"
    verdict = verdict_of(
        training_kernel("return {'y': xs[0] * xs[1], 'n': None}", backward, "xs", arguments="xs"), task
    )
    assert verdict.status == "passed", verdict.reason


LAYERS = "self.linear, self.norm = nn.Linear(129, 64), nn.LayerNorm(64)"


@pytest.mark.parametrize(("cast", "status"), [("", "passed"), (".bfloat16()", "incorrect")])
def test_autocast_gives_the_dtypes_that_it_does_on_a_gpu(verdict_of, without_gpu, cast, status):
    results = "(y := self.linear(x)), self.norm(y)"
    task = task_of(results, constructor=LAYERS).model_copy(update={"autocast": "bfloat16"})
    facts = without_gpu.inspect(task.with_backward()).shapes
    assert [output.dtype for output in facts["default"].outputs] == ["bfloat16", "float32"]
    assert {output.dtype for output in facts["default, backward"].outputs} == {"float32"}
    assert facts["default"].precision == "bfloat16"
    kernel = training_kernel(f"return {results}{cast}", constructor=LAYERS.replace("nn.", "torch.nn."))
    assert verdict_of(kernel, task).status == status


OPERATIONS = [
    (lambda x, w: F.linear(w, w), torch.bfloat16),
    (lambda x, w: F.conv1d(w[None], w[..., None]), torch.bfloat16),
    (lambda x, w: F.scaled_dot_product_attention(w[None], w[None], w[None]), torch.bfloat16),
    (lambda x, w: F.layer_norm(x, (8,), w[0]), torch.float32),
    (lambda x, w: x.softmax(1), torch.float32),
    (lambda x, w: x.pow(2), torch.float32),
    (lambda x, w: x.sum(dtype=torch.float16), torch.float16),
    (lambda x, w: F.gelu(x), torch.bfloat16),
    (lambda x, w: x.addcmul(x, x), torch.bfloat16),
    (lambda x, w: x.atan2(w), torch.float32),
    (lambda x, w: torch.autocast("cuda", enabled=False)(torch.mm)(w, w), torch.float32),
]


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
@pytest.mark.parametrize("device", ["meta", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_imitation_of_autocast_agrees_with_cudas(device):
    x, w = torch.ones(8, 8, device=device, dtype=torch.bfloat16), torch.ones(8, 8, device=device)
    with autocast("bfloat16", x.device):
        assert [operation(x, w).dtype for operation, _ in OPERATIONS] == [dtype for _, dtype in OPERATIONS]
    with autocast(None, x.device):
        with torch.autocast("cuda", torch.bfloat16):
            assert [operation(x, w).dtype for operation, _ in OPERATIONS] == [dtype for _, dtype in OPERATIONS]
        assert x.softmax(1).dtype == torch.bfloat16
    assert (w @ w).dtype == torch.float32 and not torch.is_autocast_enabled("cuda")
