"""An export records a launcher and replays its launches. The parameters must be those that the launcher would pass."""

import ctypes
import gc
import struct
import textwrap
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from exported import Counting, as_parameter, run_without_kernelkiln, task_from, with_imports
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import CHECKOUT, kernel, task_of
from torch.fx.experimental.proxy_tensor import make_fx

import kernelkiln
from kernelkiln.exporter.export_runtime.launcher_state import LauncherState
from kernelkiln.exporter.export_runtime.launcher_step import CALLS_BEFORE_RECORDING
from kernelkiln.exporter.source_analysis import is_recordable
from kernelkiln.runtime import Kernels, hardware, replay

CPU, CALLS = torch.device("cpu"), CALLS_BEFORE_RECORDING + 4


@pytest.fixture(scope="module")
def launching(tmp_path_factory):
    (file := tmp_path_factory.mktemp("replay") / "kernel.cu").write_text("")
    backend, kernels = Counting(), Kernels(file)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hardware, "ready_launch", backend.ready_launch)
        patch.setattr(hardware, "empty_strided", lambda *layout: torch.empty_strided(*layout[:2], dtype=layout[2]))
        patch.setattr(replay, "PERIOD", 64)
        yield SimpleNamespace(
            launch=lambda *given, grid=1: kernels.launch("k", *given, grid=grid, block=1), to=backend, kernels=kernels
        )


def packed(*values):
    return b"".join(map(as_parameter, values))


LIKE_AN_ADDRESS = st.integers(0, 3 << replay.NUMBER_SHIFT).map(lambda rest: replay.TAG + rest)
CONSTANTS = st.binary(max_size=9) | st.just(165) | LIKE_AN_ADDRESS | st.none()
SLICES = st.tuples(st.integers(0, 2), st.integers(0, 15))


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(CONSTANTS | SLICES, max_size=12), st.integers(0, 15), st.booleans())
def test_a_replay_passes_the_bytes_that_the_launcher_would(launching, parameters, start, in_a_struct):
    def values(*tensors):
        return [tensors[p[0]][p[1] :] if isinstance(p, tuple) else p for p in parameters]

    def launcher(a, b):
        given = values(a, b, y := torch.empty_like(a))
        launching.launch(*([packed(*given)] if in_a_struct else given))
        return y

    recorded = replay.record(launcher, [torch.ones(32)[start:]] * 2, CPU)
    a, b = torch.ones(32)[start:], torch.ones(32)[start:]
    y = recorded(a, b)
    assert launching.to.parameters[-1] == packed(*values(a, b, y))
    assert recorded(a, torch.ones(48)[start + 1 : 33]) is replay.MISALIGNED


def test_a_replay_takes_its_workspace_at_each_call_and_does_not_clear_it(launching, monkeypatch):
    def launcher(x):
        launching.launch(x, launching.kernels.workspace(9)[2:])
        return torch.empty_like(x)

    workspaces = [torch.ones(9, dtype=torch.int32) for _ in range(2)]
    monkeypatch.setattr(hardware, "workspace", lambda source, count, left=[*workspaces]: left.pop(0)[:count])
    recorded = replay.record(launcher, [x := torch.ones(32)], CPU)
    for workspace in workspaces:
        assert recorded(x).shape == x.shape and launching.to.parameters[-1] == packed(x, workspace[2:])
        assert workspace.all()


def swallowing(launch, x, y):
    try:
        y.add_(1)
    except BaseException:
        launch(x)


def freeing(launch, x, y):
    for _ in range(2):
        launch(torch.empty(9))


NOT_REPEATABLE = {
    "a distance": lambda launch, x, y: launch(x, y.data_ptr() - x.data_ptr()),
    "an address in halves": lambda launch, x, y: launch(x.data_ptr() >> 32, x.data_ptr() % 2**32),
    "a test for a wide alignment": lambda launch, x, y: launch(x, grid=1 + (x.data_ptr() % 1024 == 0)),
    "a grid by an allocation's address": lambda launch, x, y: launch(grid=1 + torch.empty(1).data_ptr() % 128),
    "an order of addresses": lambda launch, x, y: launch(int(x.data_ptr() < y.data_ptr())),
    "a value": lambda launch, x, y: launch(x[0].item()),
    "a list of values": lambda launch, x, y: launch(*x.tolist()),
    "a storage's address": lambda launch, x, y: launch(x.untyped_storage().data_ptr()),
    "a storage offset": lambda launch, x, y: launch(x.storage_offset()),
    "a need for gradients": lambda launch, x, y: launch(int(x.requires_grad)),
    "a version counter": lambda launch, x, y: launch(x[1:]._version),
    "a copy": lambda launch, x, y: launch(x[::2].contiguous()),
    "a cast": lambda launch, x, y: launch(x.to(torch.int32)),
    "a gather": lambda launch, x, y: launch(x[torch.zeros(1, dtype=torch.int64)]),
    "a write": lambda launch, x, y: launch(y.zero_()),
    "a write by an allocator": lambda launch, x, y: launch(torch.zeros(8, out=y)),
    "a write that is caught": swallowing,
    "a tensor that is freed early": freeing,
    "a result that it keeps": lambda launch, x, y, kept=torch.ones(1): kept,  # noqa: B008
    "a result of another dtype": lambda launch, x, y: torch.empty_like(x).view(torch.int32),
}


@pytest.mark.parametrize("name", NOT_REPEATABLE)
def test_a_launcher_that_does_more_is_not_recorded_and_has_no_effect(launching, name):
    x, y, before = torch.ones(8), torch.ones(8), len(launching.to.launched)
    assert replay.record(lambda *given: NOT_REPEATABLE[name](launching.launch, *given), [x, y], CPU) is None
    assert len(launching.to.launched) == before and y.tolist() == [1] * 8


def test_a_replay_gives_new_results_in_the_recorded_layouts(launching):
    def launcher(x):
        both, counts = x.new_empty(2, 3, 4), torch.zeros(5, dtype=torch.int32)
        launching.launch(x.detach().contiguous(), both, counts)
        return [both[1].t(), None, x[1:]], {"counts": counts}

    recorded, x = replay.record(launcher, [torch.ones(8)], CPU), torch.rand(24)[16:]
    recorded(x)[1]["counts"].fill_(7)
    (part, nothing, view), saved = recorded(x)
    assert (part.shape, part.stride(), nothing, saved["counts"].tolist()) == ((4, 3), (1, 4), None, [0] * 5)
    assert launching.to.parameters[-1] == packed(x, part.data_ptr() - 48, saved["counts"])
    assert view.data_ptr() == x[1:].data_ptr() and torch.equal(view, x[1:])


STATEFUL = """
import ctypes, functools, itertools, torch
table, counter, block = {"calls": [0]}, itertools.count(), (ctypes.c_int * 2)()
def closure():
    calls = 0
    def count():
        nonlocal calls
        calls += 1
    return count
count = closure()
@functools.cache
def pure(n): return n
def default(calls=[]): calls.append(1)
class ModelNew(torch.nn.Module):
    shared = 0
    def __init__(self):
        super().__init__()
        self.norm, self.scratch, self.epoch = torch.nn.LayerNorm(4), torch.ones(1), 0
    def forward(self):
        %s
"""
CHANGES = [
    *("self.epoch += 1", "self.norm.eps *= 2", "self.scratch = torch.ones(1)", "ModelNew.shared += 1"),
    *("table['calls'][0] += 1", "next(counter)", "block[1] += 1", "count()", "default()", "count.last = 1"),
]


@pytest.mark.parametrize("statement", [*CHANGES, "self.epoch = pure(0); [].append(1)"])
def test_any_change_of_a_launchers_state_is_seen(statement):
    exec(STATEFUL % statement, names := {"__name__": "launcher"})
    before = LauncherState(launcher := names["ModelNew"]())
    launcher.forward()
    assert before.is_as(launcher) == (statement not in CHANGES)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("import math, ctypes; n = math.prod(x.shape) * ctypes.sizeof(ctypes.c_int)", True),
        ("n = torch.cuda.get_device_properties(x.device).multi_processor_count", True),
        ("stream = torch.cuda.current_stream()", False),
        ("from torch.cuda import is_current_stream_capturing as c; c()", False),
        ("from cuda.bindings import driver; driver.cuMemsetD8(x.data_ptr(), 0, 1)", False),
        ("import ctypes; ctypes.CDLL('libcuda.so.1')", False),
        ("n = time.time()", False),
        ("n = torch.is_grad_enabled()", False),
        ("n = os.environ.get('N')", False),
    ],
)
def test_only_a_launcher_that_keeps_to_torch_and_arithmetic_is_recorded(line, expected):
    assert is_recordable(kernel(line)) == expected


def launcher_of(body, **options):
    body = f"y = torch.empty_like(x)\n{textwrap.dedent(body)}\nreturn y"
    return with_imports(kernel(body, "__global__ void k() {}\n", **options))


def test_an_export_replays_after_a_few_calls_but_not_at_another_alignment(package_of):
    package = package_of(task_of("x + 1"), launcher_of('kernels.launch("k", x, y, x.data_ptr() % 64, grid=1, block=1)'))
    model, gpu = package.made.Model(), package.gpu
    for start in [0] * CALLS + [4, 0]:
        y = model(x := torch.ones(start + 64 * 129)[start:].view(64, 129))
        assert gpu.parameters[-1] == packed(x, y, 4 * start)
    assert len(gpu.not_replayed) == CALLS_BEFORE_RECORDING + 1
    model(torch.ones(1 + 64 * 129)[1:].view(64, 129))
    assert int.from_bytes(package.gpu.parameters[-1][:8], "little") % 16 == 0


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_a_replay_gives_way_to_each_mode_and_to_gradients(package_of):
    package = package_of(task_of("x + 1"), launcher_of('kernels.launch("k", x, y, grid=1, block=1)'))
    model, x = package.made.Model(), torch.ones(64, 129)

    def after_replays(call):
        for _ in range(CALLS):
            model(x)
        return call()

    def under(mode):
        with mode:
            return model(x)

    for reason, call in {
        "forward-mode": lambda: under(torch.autograd.forward_ad.dual_level()),
        "torch.func": lambda: torch.vmap(lambda y: y + model(x))(torch.ones(2)),
        "strides": lambda: model(x.t().contiguous().t()),
        "shapes": lambda: model(x.double()),
        "not verified": lambda: torch.jit.trace(model, x),
    }.items():
        with pytest.raises(package.Unverified, match=reason):
            after_replays(call)
    assert after_replays(lambda: model(x.clone().requires_grad_())).grad_fn
    assert package.made.op.namespace in str(after_replays(lambda: make_fx(model)(x).graph))


def test_a_launcher_that_counts_its_calls_never_skips_a_number(package_of):
    counting = launcher_of('self.calls += 1\nkernels.launch("k", self.calls, grid=1, block=1)')
    package = package_of(task_of("x + 1"), counting)
    for _ in range(2 * CALLS):
        package.made.made(torch.ones(64, 129))
    first, second = range(1, CALLS_BEFORE_RECORDING + 1), range(1, 2 * CALLS - CALLS_BEFORE_RECORDING + 1)
    assert package.gpu.parameters == list(map(packed, [*first, *second]))


GAIN = "self.gain = torch.nn.Parameter(torch.ones(129))"
PACKING = f"""
def __init__(self):
    super().__init__()
    {GAIN}
def prepare(self):
    self.packed = 2 * self.gain.detach()
"""


def test_a_replay_follows_its_module_its_weights_and_its_stream(package_of):
    launcher = launcher_of('kernels.launch("k", self.gain, self.packed, grid=1, block=1)', members=PACKING)
    package = package_of(task_of("x * self.gain", constructor=GAIN), launcher)
    first, second = (package.made.Model().requires_grad_(False) for _ in range(2))

    def scratch(model):
        for _ in range(CALLS):
            model(torch.ones(64, 129))
            gain, address = struct.unpack("2q", package.gpu.parameters[-1])
            assert (gain, ctypes.c_float.from_address(address).value) == (model.gain.data_ptr(), 2 * model.gain[0])
        return address

    addresses = [scratch(first), scratch(second)]
    package.gpu.stream = 1
    assert len({*addresses, scratch(first)}) == 3
    first.gain.add_(1), scratch(first)
    first.gain.data = torch.rand(129)
    scratch(first)
    assert len(package.gpu.not_replayed) == 5 * CALLS_BEFORE_RECORDING
    weight = weakref.ref(second.gain.untyped_storage())
    del second
    gc.collect()
    assert weight() is None


def test_a_list_that_is_written_through_a_table_of_addresses_is_replayed(package_of):
    task = task_from("""
        class Model(nn.Module):
            def forward(self, params, *, rate):
                for param in params:
                    param.mul_(rate)

        def get_inputs():
            return {"params": [torch.rand(n + 1) for n in range(70)], "rate": 0.5}
        """)
    body = """
        table = []
        for param in params:
            table.append(param.data_ptr().to_bytes(8, "little"))
        kernels.launch("k", b"".join(table), rate, grid=1, block=1)
        """
    package = package_of(task, kernel(body, "__global__ void k() {}\n", arguments="params, *, rate"))
    model = package.made.Model()
    for _ in range(CALLS):
        model(params := [torch.rand(n + 1) for n in range(70)], rate=0.5)
        assert package.gpu.parameters[-1] == packed(*params, 0.5) and params[-1]._version == 1
    assert len(package.gpu.not_replayed) == CALLS_BEFORE_RECORDING
    with pytest.raises(package.Unverified, match="not verified"):
        model(params, rate=0.25)


BACKWARD = """
def backward(self, grad_output, %s):
    kernels.launch("k", grad_output, %s, dx := torch.empty_like(grad_output), grid=2, block=1)
    return dx
"""


def test_both_passes_are_replayed_with_each_calls_own_state_and_saved_tensors(package_of):
    task = task_of("nn.functional.dropout(x)").model_copy(update={"training": True}).with_backward()
    forward = """
        mask = torch.empty(x.shape, dtype=torch.uint8)
        kernels.launch("k", state := philox_state(x.device), mask, grid=1, block=1)
        save_for_backward(state=state, mask=mask)
        """
    package = package_of(task, launcher_of(forward, members=BACKWARD % ("state, mask", "state, mask, mask.stride(0)")))
    model, x, grad = package.made.Model(), torch.ones(64, 129, requires_grad=True), torch.ones(64, 129)
    calls = [(model(x), package.gpu.parameters[-1]) for _ in range(CALLS)]
    assert len({parameters for _, parameters in calls}) == CALLS
    for y, parameters in calls:
        (dx,) = torch.autograd.grad(y, x, grad)
        assert package.gpu.parameters[-1] == packed(grad, parameters, 129, dx)
    assert len(package.gpu.not_replayed) == 2 * CALLS_BEFORE_RECORDING
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.t().contiguous().t(), lambda saved: saved):
        y = model(x)
    torch.autograd.grad(y, x, grad)
    assert package.gpu.parameters[-1][24:32] == packed(1)


def test_a_flat_backward_is_replayed(package_of):
    launcher = launcher_of('kernels.launch("k", x, grid=1, block=1)', members=BACKWARD % ("output", "output"))
    package = package_of(task_of("x.exp()").with_backward(), launcher)
    for _ in range(CALLS):
        y = package.made.made(x := torch.ones(64, 129, requires_grad=True))
        (dx,) = torch.autograd.grad(y, x, grad := torch.ones(64, 129))
        assert package.gpu.parameters[-1] == packed(grad, y, dx)
    assert len(package.gpu.not_replayed) == 2 * CALLS_BEFORE_RECORDING


@pytest.mark.gpu
@pytest.mark.essential
def test_on_a_gpu_a_replay_takes_tensor_maps_streams_graphs_and_threads(tmp_path):
    written = kernelkiln.export(CHECKOUT / "runs/sixteen", tmp_path / "winners", ["linear_gelu", "rope"], test=False)
    script = "import checks_on_gpu, winners\nchecks_on_gpu.replays(winners)\nprint('ok')"
    assert run_without_kernelkiln(script, written.folder, Path(__file__).parent, cwd=written.folder).endswith("ok\n")
