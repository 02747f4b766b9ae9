"""Which calls reach the kernel, and that all others give the reference's result."""

import contextlib
import copy
import gc
import io
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from exported import falls_back, on_stand_in_gpu, with_imports, won
from samples import AFFINE, GAIN, GAIN_CONSTRUCTOR, LEAKY, gain_kernel, kernel, run_with_seeds, stand_in_kernel, task_of

import kernelkiln
from kernelkiln.records import Probe, Shape, SizeRange
from kernelkiln.runs.storage.store import write_run

FORWARD_GAIN = GAIN.with_backward(False)
PACKING = GAIN_CONSTRUCTOR + "def prepare(self):\n    self.packed = self.gain * 1\n"


def leaky(x):
    return torch.nn.functional.leaky_relu(x, 0.1)


def named(name):
    """A kernel for LEAKY that tells its launches apart."""
    body = f'kernels.launch("{name}", grid=1, block=1)\nreturn torch.where(x > 0, x, 0.1 * x)'
    return kernel(body, f"__global__ void {name}() {{}}\n")


def test_only_verified_inputs_reach_the_kernel(package_of):
    package, x = package_of(LEAKY, stand_in_kernel()), torch.randn(64, 129)
    for call in (package.leaky.leaky, package.leaky.Model(), lambda x: package.leaky.Model()(x=x)):
        assert torch.equal(call(x), leaky(x)) and torch.equal(call(x[:3, :5].clone()), leaky(x[:3, :5]))
    assert len(package.gpu.launched) == 6
    unverified = {
        "these shapes": [x[:5], x.flatten(), x.double(), x.half()],
        "these strides": [x.T.contiguous().T],
        "another kind": [x.as_subclass(type("Mine", (torch.Tensor,), {}))],
    }
    for message, inputs in unverified.items():
        for given in inputs:
            for call in (package.leaky.leaky, package.leaky.Model()):
                assert torch.equal(falls_back(package, lambda: call(given), message), leaky(given))  # noqa: B023
    assert len(package.gpu.launched) == 6


def test_function_transforms_go_to_the_reference(package_of):
    package, x = package_of(LEAKY, stand_in_kernel()), torch.randn(64, 129)
    slope, function = torch.where(x > 0, 1, 0.1), package.leaky.leaky
    gradient = falls_back(package, lambda: torch.func.grad(lambda x: function(x).sum())(x), "torch.func")
    with torch.autograd.forward_ad.dual_level():
        dual = falls_back(package, lambda: function(torch.autograd.forward_ad.make_dual(x, x * 0 + 1)), "forward-mode")
        assert torch.equal(torch.autograd.forward_ad.unpack_dual(dual).tangent, slope)
    assert torch.equal(gradient, slope) and not package.gpu.launched


def test_there_is_one_warning(package_of):
    package = package_of(LEAKY, stand_in_kernel())
    assert package.set_strict(False)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for rows in (1, 2, 1):
            package.leaky.Model()(torch.randn(rows, 3))
    assert [found.category for found in caught] == [package.FallbackWarning]


def test_a_silent_error_on_a_probe_narrows_the_alignment(package_of):
    verdict = won(LEAKY, probes=(Probe(name="", layout="barely_aligned", outcome="wrong"),))
    package, memory = package_of(LEAKY, kernel(), verdict), torch.randn(64 * 129 + 256)
    start = -memory.data_ptr() % 512 // 4
    package.leaky.leaky(memory[start:][: 64 * 129].view(64, 129))
    for _ in range(20):  # the CPU's allocator aligns only some of the copies
        with contextlib.suppress(package.Unverified):
            package.leaky.leaky(memory[start + 4 :][: 64 * 129].view(64, 129))
    assert {int.from_bytes(given[:8], "little") % 512 for given in package.gpu.parameters} == {0}


def test_a_range_runs_the_kernel_throughout(package_of):
    task = LEAKY.model_copy(update={"ranges": {"rows": SizeRange(min=0, max=300, multiple_of=2)}})
    package = package_of(task, stand_in_kernel())
    for rows, cols in ((rows, cols) for rows in range(0, 301, 2) for cols in (129, 5)):
        package.leaky.leaky(torch.empty(rows, cols))
    assert len(package.gpu.launched) == 302
    for shape in ((302, 129), (7, 129), (8, 128)):
        falls_back(package, lambda: package.leaky.leaky(torch.empty(shape)), "these shapes")  # noqa: B023


def test_a_range_may_size_the_weights(package_of):
    package = package_of(FORWARD_GAIN.model_copy(update={"ranges": {"cols": SizeRange(min=1, max=999)}}), gain_kernel())
    model, x = package.gain.Model(cols=613), torch.randn(7, 613)
    assert torch.equal(model(x), (x + 0.5) * model.gain) and package.gpu.launched
    falls_back(package, lambda: model(x[:, :1].clone()), "these shapes")
    falls_back(package, lambda: package.gain.Model(613, 0.25)(x), "constructor arguments")


def test_each_shape_and_dtype_gets_its_best_verified_kernel(tmp_path, without_gpu):
    task = LEAKY.model_copy(update={"shapes": (Shape(name="main"), Shape(name="few", sizes={"rows": 2}))})
    run = run_with_seeds(tmp_path / "run", without_gpu, task, won(task, 1, 8), seed=named("winner"))
    with write_run(run) as store:
        for name, verdict in (("second", won(task, 9, 4)), ("unverified", won(task, 9, 2, sanitizer=None))):
            verdict = verdict.model_copy(update={"sanitizer": None}) if name == "unverified" else verdict
            store.add_verdict(store.add_attempt(task.name, "model", kernel=named(name)), verdict)
    half = task.model_copy(update={"dtype": "bfloat16"})
    other = run_with_seeds(tmp_path / "half", without_gpu, half, won(half), seed=named("half_kernel"))
    package = on_stand_in_gpu(written := kernelkiln.export(run, tmp_path / "by_shape", also=other))
    for x in (torch.randn(64, 129), torch.randn(2, 129), torch.randn(2, 129).bfloat16()):
        package.leaky.Model()(x)
    assert package.gpu.launched == ["winner", "second", "half_kernel"]
    assert "in attempt_2 is the fastest" in str(package.explain(package.leaky.leaky, torch.randn(2, 129)))
    assert "by_shape/leaky/attempt_2" in (written.folder / "README.md").read_text()


def test_literal_arguments_must_be_the_verified_ones(package_of):
    members = "def __init__(self, cols):\n    super().__init__()\n    self.gain = torch.nn.Parameter(torch.ones(cols))"
    candidate = stand_in_kernel("return x * self.gain, x.argmax(1) ** 2", arguments="x, power", members=members)
    package = package_of(AFFINE, candidate)
    model, x = package.affine.Model(48), torch.randn(7, 48)
    assert [type(result) for result in (model(x, 2), model(x, power=2))] == [tuple, tuple]
    assert (
        torch.equal(package.affine.affine(x, 2, model.gain.detach() * 3)[0], x * 3) and len(package.gpu.launched) == 3
    )
    for power in (3, 2.0, torch.tensor(2)):
        result = falls_back(package, lambda: model(x, power), "verified")  # noqa: B023
        assert torch.equal(result[1], x.argmax(1) ** power)


def test_a_kernel_that_raises_gives_way_to_the_reference(package_of):
    package, x = package_of(LEAKY, stand_in_kernel("raise ValueError('no such GPU')")), torch.randn(64, 129)
    assert torch.equal(falls_back(package, lambda: package.leaky.leaky(x), "ValueError: no such GPU"), leaky(x))
    assert len(package.gpu.launched) == 1


@pytest.mark.parametrize(
    ("forward", "members", "fields"),
    [
        ("self.gain", GAIN_CONSTRUCTOR, {}),
        ("self.packed", PACKING, {}),
        ("self.view", GAIN_CONSTRUCTOR + "    self.view = self.gain.data[None]\n", {}),
        ("CACHE.setdefault(0, self.gain * 1)", GAIN_CONSTRUCTOR + "global CACHE\nCACHE = {}\n", {}),
        ("self.w", GAIN_CONSTRUCTOR.replace("gain", "w"), {"weights": "by_value", "renamed": (("gain", "w"),)}),
    ],
    ids=["plain", "packed", "viewed", "cached", "renamed"],
)
def test_the_kernel_follows_the_weights(package_of, forward, members, fields):
    candidate = gain_kernel(None, forward=f"return (x + self.shift) * {forward}", members=members)
    package, x = package_of(FORWARD_GAIN, candidate, won(FORWARD_GAIN, **fields)), torch.randn(7, 48)
    first, second = package.gain.Model(48), package.gain.Model(48, shift=0.5)
    random_state = torch.get_rng_state()

    def check():
        for model in (first, second, copy.deepcopy(first)):
            with torch.no_grad():
                assert torch.equal(model(x), (x + 0.5) * model.gain)

    check()
    assert torch.equal(random_state, torch.get_rng_state())
    first.load_state_dict(package.gain.reference.Model(48).state_dict())
    check()
    with torch.no_grad():
        second.gain.mul_(2)
    check()
    first(x).sum().backward()
    first.gain.data -= first.gain.grad
    check()
    first.gain.data += 1
    package.refresh_weights()
    check()
    torch.optim.AdamW(first.parameters(), fused=True).step()
    check()
    falls_back(package, lambda: first(x[:3]), "shapes").sum().backward()
    first.gain.data -= first.gain.grad
    check()
    with torch.inference_mode():
        first = package.gain.Model(48)
        check()
        first.load_state_dict(second.state_dict())
        check()


def test_a_module_can_be_saved_and_its_memory_freed(package_of):
    package, x = package_of(FORWARD_GAIN, gain_kernel()), torch.randn(7, 48)
    model = package.gain.Model(48)
    result, file = model(x).detach(), io.BytesIO()
    torch.save(model, file)
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x), result)
    memory = weakref.ref(model.gain.untyped_storage())
    del model
    gc.collect()
    assert memory() is None


def test_state_is_kept_apart_by_stream_and_from_a_graph(package_of):
    package = package_of(LEAKY, stand_in_kernel("self.calls += 1\nreturn x * 0 + self.calls"))

    def calls(**gpu):
        vars(package.gpu).update(gpu)
        return int(package.leaky.leaky(torch.ones(3, 5))[0, 0])

    assert [calls(), calls(), calls(stream=7), calls(capturing=True), calls(), calls(capturing=False)] == [
        1,
        2,
        1,
        1,
        1,
        2,
    ]


def test_a_module_that_was_changed_goes_to_the_reference(package_of):
    layers = "self.layers = nn.Sequential(nn.LeakyReLU(0.1), nn.Dropout())"
    package, x = package_of(task_of("self.layers(x)", constructor=layers), stand_in_kernel()), torch.randn(64, 129)
    assert torch.equal(package.made.Model().eval()(x), leaky(x))
    changes = [
        (lambda model: model.train(), "eval mode"),
        (lambda model: model.layers[1].train(), "eval mode"),
        (lambda model: setattr(model.layers[0], "negative_slope", 0.2), "changed"),
        (lambda model: setattr(model.layers[0], "forward", torch.tanh), "changed"),
        (lambda model: model.layers.append(torch.nn.ReLU()), "changed"),
        (lambda model: model.layers.__setitem__(0, torch.nn.ReLU().eval()), "changed"),
        (lambda model: model.layers[0].register_forward_hook(lambda *given: given[-1] * 2), "hook"),
    ]
    for change, message in changes:
        change(model := package.made.Model().eval())
        assert not torch.equal(falls_back(package, lambda: model(x), message), leaky(x))


@pytest.mark.parametrize(("table", "runs"), [("torch.arange(129.0)", True), ("torch.rand(129)", False)])
def test_a_table_outside_the_state_dict_must_follow_from_the_constructor(package_of, table, runs):
    constructor = f"self.register_buffer('table', {table}, persistent=False)"
    members = f"def __init__(self):\n    super().__init__()\n    {constructor}"
    package = package_of(
        task_of("x * self.table", constructor=constructor), stand_in_kernel("return x * self.table", members=members)
    )
    model, x = package.made.Model(), torch.randn(64, 129)
    result = (
        torch.compile(model, backend="aot_eager", fullgraph=True)(x)
        if runs
        else falls_back(package, lambda: model(x), "outside")
    )
    assert torch.equal(result, x * model.table) and bool(package.gpu.launched) == runs


def test_a_model_that_reads_its_files_sizes_runs_the_kernel_only_at_those(package_of):
    task = LEAKY.model_copy(update={"source": LEAKY.source.replace("0.1)", "0.1) * 129 / cols")})
    package = package_of(task, stand_in_kernel())
    package.leaky.leaky(torch.randn(64, 129))
    falls_back(package, lambda: package.leaky.leaky(torch.randn(3, 5)), "these shapes")


@pytest.mark.parametrize("line", ["from kernelkiln_task import cols", "import kernelkiln_task as t; cols = t.cols"])
def test_a_launcher_imports_the_sizes_that_it_was_judged_with(package_of, line):
    task = LEAKY.model_copy(update={"shapes": (Shape(name="main", sizes={"cols": 5}),)})
    package = package_of(task, with_imports(stand_in_kernel("return x * cols"), line))
    assert package.leaky.leaky(torch.ones(64, 5)).eq(5).all()


def test_whatever_else_the_forward_reads_is_watched(package_of):
    constructor = "self.act, self._dims, self.mask = torch.abs, [1], torch.ones(129)"
    task = task_of("self.last(self.act(x * self.mask).sum(self._dims))", constructor=constructor)
    helper = "    def last(self, y):\n        return y\n\n    def forward"
    task = task.model_copy(update={"source": task.source.replace("    def forward", helper)})
    package, x = package_of(task, stand_in_kernel("return x.abs().sum(1)")), torch.randn(64, 129)
    compiled = torch.compile(package.made.Model(), backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(x), x.abs().sum(1)) and package.gpu.launched
    changes = [
        lambda model: setattr(model, "act", torch.tanh),
        lambda model: model._dims.append(0),
        lambda model: model.mask.mul_(2),
        lambda model: setattr(model, "last", torch.neg),
    ]
    for change in changes:
        (model := package.made.Model())(x)
        change(model)
        assert not torch.equal(falls_back(package, lambda: model(x), "changed|outside"), x.abs().sum(1))
    negated = type("Negated", (package.made.Model,), {"last": lambda _, y: -y})()
    assert torch.equal(falls_back(package, lambda: negated(x), "subclass"), -x.abs().sum(1))


def test_threads_on_one_stream_do_not_mix_their_scratch_space(package_of):
    members = "def prepare(self):\n    self.scratch = torch.empty(3, 5)"
    candidate = stand_in_kernel(
        "self.scratch.copy_(x)\ntime.sleep(0.001)\nreturn self.scratch.clone()", members=members
    )
    function, inputs = package_of(LEAKY, candidate).leaky.leaky, [torch.rand(3, 5) for _ in range(40)]
    with ThreadPoolExecutor(4) as threads:
        assert all(map(torch.equal, threads.map(function, inputs), inputs))


def test_a_launcher_is_built_as_the_judge_built_it(package_of):
    members = GAIN_CONSTRUCTOR + "    torch.manual_seed(5)\n    torch.nn.init.trunc_normal_(self.gain, a=1, b=2)\n"
    package, x = package_of(FORWARD_GAIN, gain_kernel(None, members=members)), torch.randn(7, 48)
    model, random_state = package.gain.Model(48), torch.get_rng_state()
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert torch.equal(model(x), (x + 0.5) * model.gain) and torch.get_default_dtype() == torch.bfloat16
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(random_state, torch.get_rng_state())
    with pytest.raises(TypeError, match="needs init"):
        package.gain.gain(x[:, :5], model.gain[:5])


def test_weights_that_were_untied_go_to_the_reference(package_of):
    constructor = "self.a = self.b = torch.nn.Parameter(torch.rand(129))"
    candidate = stand_in_kernel(
        "return x * self.a + self.b", members=f"def __init__(self):\n    super().__init__()\n    {constructor}"
    )
    package, x = package_of(task_of("x * self.a + self.b", constructor=constructor), candidate), torch.randn(64, 129)
    model = package.made.Model()
    assert torch.equal(model(x), x * model.a + model.a)
    model.b = torch.nn.Parameter(torch.zeros(129))
    assert torch.equal(falls_back(package, lambda: model(x), "tied"), x * model.a)


@pytest.mark.parametrize(
    ("prepare", "forward", "builds"),
    [
        ("self.own = self.gain.new_zeros(self.gain.shape)", "", 1),
        ("self.own = self.gain.data_ptr()", "", 3),
        ("self.own = None", "self.own = self.gain * 1 if self.own is None else self.own\n", 3),
    ],
)
def test_only_a_launcher_that_may_pack_its_weights_is_built_again_at_each_step(package_of, prepare, forward, builds):
    members = GAIN_CONSTRUCTOR + f'def prepare(self):\n    kernels.launch("prepare", grid=1, block=1)\n    {prepare}\n'
    package = package_of(
        FORWARD_GAIN, gain_kernel(None, forward=forward + "return (x + 0.5) * self.gain", members=members)
    )
    optimiser = torch.optim.SGD((model := package.gain.Model(48)).parameters())
    for _ in range(3):
        model(torch.randn(7, 48)).sum().backward()
        optimiser.step()
    assert package.gpu.launched.count("prepare") == builds
