"""An export leaves its user's global settings alone, and still computes under those that it was judged with."""

import logging
import os
import random
import runpy
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from exported import falls_back, run_without_kernelkiln
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import LEAKY, leaky_task, module_kernel, task_of

from kernelkiln.evaluator.gpu.tf32_flags import set_tf32
from kernelkiln.exporter.export_runtime.global_state import SETTINGS, GlobalState
from kernelkiln.exporter.source_analysis import CHANGED_BY, state_changes
from kernelkiln.records import Tf32

pytestmark = pytest.mark.filterwarnings("ignore:torch.set_default_tensor_type")

IMPORTS = (
    "import logging, os, random, sys, warnings\nimport numpy as np\nimport torch\nfrom torch.backends import cudnn\n"
)
RELU = "import torch\nclass ModelNew(torch.nn.Module):\n    def forward(self, x):\n        return x.relu()\n"
CHANGES = [
    "torch.manual_seed(0)",
    "torch.default_generator.manual_seed(1)",
    "torch.cuda.manual_seed(2)",
    "torch.cuda.set_rng_state(torch.zeros(16, dtype=torch.uint8))",
    "np.random.seed(3)",
    "random.seed(4)",
    "torch.set_grad_enabled(False)",
    "torch.set_default_dtype(torch.float64)",
    "torch.set_default_tensor_type(torch.DoubleTensor)",
    "torch.set_default_device('meta')",
    "torch.set_float32_matmul_precision('medium')",
    "torch.backends.cuda.matmul.allow_tf32 = True",
    "cudnn.allow_tf32 = False",
    "cudnn.benchmark = True",
    "setattr(cudnn, 'deterministic', True)",
    "torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False",
    "torch.backends.cuda.enable_flash_sdp(False)",
    "torch.use_deterministic_algorithms(True, warn_only=True)",
    "torch.set_autocast_enabled('cpu', True)",
    "torch.set_flush_denormal(True)",
    "torch.autograd.set_detect_anomaly(True)",
    "torch.set_num_threads(7)",
    "torch.set_num_interop_threads(7)",
    "torch.set_printoptions(precision=1)",
    "torch.nn.functional.own_function = len",
    "np.set_printoptions(precision=1)",
    "os.environ['TORCH_CUDA_ARCH_LIST'] = 'own'",
    "os.environ.pop('PATH', None)",
    "os.chdir('/')",
    "sys.path.insert(0, '/nowhere')",
    "sys.setrecursionlimit(4321)",
    "warnings.filterwarnings('ignore', 'own')",
    "logging.getLogger().setLevel(7)",
]
# With these a task would not run, or would import torch's compiler in each worker.
NOT_IN_A_TASK = ("set_rng_state", "meta", "autocast", "interop", "chdir", "PATH", "deterministic_alg")
EVERYDAY = [line for line in CHANGES if not any(word in line for word in NOT_IN_A_TASK)]


def precision():
    def old(read):
        try:
            return read()
        except RuntimeError:
            return "mixed"

    backends = torch.backends
    shipped = (backends, backends.cuda.matmul, backends.cudnn, backends.cudnn.conv, backends.cudnn.rnn)
    return [
        *(own.fp32_precision for own in (*shipped, backends.mkldnn.matmul, backends.mkldnn.conv)),
        old(torch.get_float32_matmul_precision),
        old(lambda: backends.cuda.matmul.allow_tf32),
        old(lambda: backends.cudnn.allow_tf32),
    ]


def observed():
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    return {
        "torch's generator": torch.get_rng_state().tolist(),
        "CUDA's seed": (torch.cuda.is_initialized(), list(torch.cuda._lazy_seed_tracker.get_calls())),
        "CUDA's state": [entry for entry in torch.cuda._queued_calls if "set_rng_state" in repr(entry[0])],
        "other generators": (random.getstate(), numpy.random.get_state()[1].tolist()),
        "modes": (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.is_anomaly_enabled()),
        "defaults": (torch.empty(0).dtype, torch.empty(0).device, torch.get_default_device()),
        "precision": (precision(), cuda.matmul.allow_fp16_reduced_precision_reduction, sys.float_info.min / 2),
        "backends": (cudnn.benchmark, cudnn.deterministic, cuda.flash_sdp_enabled()),
        "deterministic": torch.get_deterministic_debug_mode(),
        "threads": (torch.get_num_threads(), torch.get_num_interop_threads()),
        "printing": (str(torch.tensor(1 / 3, device="cpu")), str(numpy.array([1 / 3]))),
        "patches": hasattr(torch.nn.functional, "own_function"),
        "process": (dict(os.environ), os.getcwd(), list(sys.path), sys.getrecursionlimit()),  # noqa: PTH109
        "reports": (list(warnings.filters), logging.root.level),
    }


@pytest.fixture(autouse=True)
def after_the_compilers_import():
    """That import sets variables and filters of torch's own."""
    import torch._dynamo
    import torch._inductor.config
    import torch.utils.cpp_extension  # noqa: F401


def everywhere(lines, name):
    """A module that makes the changes as it loads, is built, is prepared and is called."""
    changes = "; ".join(lines)
    return f"""{IMPORTS}{changes}
class {name}(torch.nn.Module):
    def __init__(self):
        super({name}, self).__init__()
        {changes}
    def prepare(self):
        {changes}
    def forward(self, x):
        {changes}
        return x.relu()
"""


@pytest.mark.parametrize("line", CHANGES)
def test_a_change_is_undone_wherever_it_is_made(line):
    source, x, before = everywhere([line], "Model"), torch.ones(2), observed()
    state = GlobalState(*state_changes(source))
    with state.loading():
        exec(source, names := {"__name__": "own"})
    assert observed() == before
    (model := state.guard(names["Model"], "own")()).prepare()
    model(x)
    assert observed() == before


def test_each_setting_that_is_looked_for_can_be_guarded():
    before = observed()
    with GlobalState(list(CHANGED_BY)).loading():
        pass
    assert CHANGED_BY.keys() == SETTINGS.keys() and observed() == before


@pytest.mark.parametrize("culprit", ["task", "launcher"])
def test_a_package_and_its_one_file_change_nothing(package_of, culprit):
    inputs = "def get_inputs():\n    return [torch.rand(4, dtype=torch.float32)]\ndef get_init_inputs():\n    return []"
    task = LEAKY.model_copy(
        update={"source": everywhere(EVERYDAY if culprit == "task" else ["pass"], "Model") + inputs}
    )
    task = task.model_copy(update={"shapes": task.shapes[:1]})
    own = module_kernel(everywhere(EVERYDAY if culprit == "launcher" else ["pass"], "ModelNew") + "Model\n")
    package, x = package_of(task, own, formats="kernelbench"), torch.randn(4)
    before = observed()
    model = package.leaky.Model()
    file = runpy.run_path(f"{package.__path__[0]}/../formats/kernelbench/leaky.py")
    for call in (model, package.leaky.leaky, package.leaky.reference.Model(), file["ModelNew"]()):
        assert torch.equal(call(x), x.relu())
    assert torch.equal(falls_back(package, lambda: model(x[:2]), "shapes"), x[:2].relu())
    assert observed() == before


def test_a_new_process_keeps_the_seed_that_it_queued_for_cuda(write):
    written = write(
        leaky_task("rows = 64", "torch.manual_seed(0)\ntable = torch.randn(3)\nrows = 64"), module_kernel(RELU)
    )
    script = f"""import torch
torch.manual_seed(123)
queued, state = torch.cuda._lazy_seed_tracker.get_calls(), torch.get_rng_state()
import {written.package}.leaky
print(torch.cuda._lazy_seed_tracker.get_calls() == queued, torch.equal(torch.get_rng_state(), state))
print(torch.cuda.is_initialized(), "torch._dynamo" in sys.modules)"""
    assert run_without_kernelkiln(script, written.folder).split() == ["True", "True", "False", "False"]


def test_a_tasks_default_dtype_still_holds_for_its_model_and_its_kernel(package_of):
    task = task_of("x * self.gain + torch.tensor([0.1])", "torch.rand(4)", constructor="self.gain = torch.ones(4) / 3")
    task = task.model_copy(update={"source": task.source + "torch.set_default_dtype(torch.float64)\n"})
    package = package_of(task, module_kernel(RELU.replace("x.relu()", "x * (torch.ones(4) / 3) + torch.tensor([0.1])")))
    model, x = package.made.Model(), torch.ones(4, dtype=torch.float64)
    compiled = torch.compile(package.made.made, backend="aot_eager", fullgraph=True)
    for call in (model, compiled, package.made.reference.Model()):
        assert call(x).tolist() == [1 / 3 + 0.1] * 4
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize(
    ("in_task", "setting", "judged"), [("", None, [1, 0]), ("allow_tf32 = True", None, [1, 1]), ("", False, [0, 0])]
)
def test_a_launcher_runs_with_the_tf32_that_it_was_judged_with(package_of, in_task, setting, judged):
    task = task_of("x * 1", "torch.rand(2)")
    task = task.model_copy(
        update={"source": task.source + (in_task and f"torch.backends.cudnn.{in_task}"), "tf32": setting}
    )
    flags = "torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32"
    own = module_kernel(RELU.replace("x.relu()", f"x.new_tensor([{flags}])") + f"{flags} = True, False\n")
    function = package_of(task, own).made.made
    try:
        for users in (Tf32(True, False), Tf32(False, True)):
            set_tf32(users)
            before = precision()
            assert function(torch.ones(2)).tolist() == judged and precision() == before
    finally:
        set_tf32(Tf32())


SWITCHES = st.lists(
    st.sampled_from(
        [
            *(f"torch.set_float32_matmul_precision({value!r})" for value in ("highest", "high", "medium")),
            *(
                f"torch.backends.{at}.allow_tf32 = {value}"
                for at in ("cuda.matmul", "cudnn")
                for value in (True, False)
            ),
            *(
                f"torch.backends{at}.fp32_precision = {value!r}"
                for at in ("", ".cuda.matmul", ".cudnn", ".cudnn.conv", ".cudnn.rnn", ".mkldnn.matmul")
                for value in ("ieee", "tf32", "none")
            ),
        ]
    ),
    max_size=4,
).map("\n".join)


@given(SWITCHES, SWITCHES)
@settings(max_examples=300, derandomize=True, deadline=None)
def test_any_mix_of_the_old_and_new_tf32_switches_comes_back(users, own):
    state = GlobalState(["precision"], ["precision"])
    with GlobalState(["precision"]).applied():
        exec(users)
        before = precision()
        with state.applied():
            exec(own)
            left = precision()
        assert precision() == before
        with state.calling():
            assert precision() == left


def test_a_constructor_that_does_not_seed_draws_as_the_original_does():
    source = """from torch import manual_seed, nn
class Model(nn.Linear):
    def __init__(self, seed=None):
        if seed is not None:
            manual_seed(seed)
        super().__init__(4, 4)
"""
    state = GlobalState(*state_changes(source))
    with state.loading():
        exec(source, names := {"__name__": "own"})
    model_class = state.guard(names["Model"], "own")
    torch.manual_seed(5)
    expected = [torch.nn.Linear(4, 4).weight for _ in range(2)]
    torch.manual_seed(5)
    first, seeded, second = model_class(), model_class(seed=5), model_class()
    assert all(map(torch.equal, (first.weight, second.weight, seeded.weight), (*expected, expected[0])))


def test_a_failure_and_other_threads_leave_nothing_behind():
    state, before = GlobalState(["torch.backends.cudnn.benchmark", "environment"]), observed()

    def fail(_):
        with pytest.raises(LookupError), state.applied():
            torch.backends.cudnn.benchmark, os.environ["OWN"] = True, "1"
            os.sched_yield()
            raise LookupError

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(fail, range(100)))
    assert observed() == before


def test_a_class_that_the_task_only_imports_is_not_patched():
    forward = torch.nn.Linear.forward
    model = GlobalState(["default_dtype"], ["default_dtype"]).guard(torch.nn.Linear, "own")(2, 2)
    assert isinstance(model, torch.nn.Linear) and torch.nn.Linear.forward is forward


@pytest.mark.parametrize(
    ("source", "names", "in_calls"),
    [
        ("import os\nos.environ['A'] = '1'", ["environment"], []),
        ("import os, triton\nos.environ['A'] = '1'", ["environment"], ["environment"]),
        ("import os\ndef f():\n    return os.environ.get('A'), os.environ['B'], os.path.sep", [], []),
        ("from torch import manual_seed as s\ndef f():\n    s(0)", ["seeds"], ["seeds"]),
        ("import torch\ndef get_inputs():\n    torch.manual_seed(0)", [], []),
        ("import torch\nif __name__ == '__main__':\n    torch.set_grad_enabled(False)", [], []),
        ("import torch\nflag = torch.backends.cudnn.allow_tf32  # torch.manual_seed(0)", [], []),
        ("import torch\nc = torch._dynamo.config\nc.limit = 1", *[["torch._dynamo.config.limit"]] * 2),
        ("import torch\ndef f(self, x):\n    self.seed = x.data = torch.zeros(1)", [], []),
    ],
)
def test_only_what_the_code_can_change_is_guarded(source, names, in_calls):
    assert state_changes(source) == (tuple(names), tuple(in_calls), None)


def test_one_file_keeps_its_strings_when_it_is_guarded(write):
    own = module_kernel(f'from __future__ import annotations\n{RELU}torch.manual_seed(0)\nTEXT = """a\n\n b\\\nc"""\n')
    assert (
        runpy.run_path(write(LEAKY, own, formats="kernelbench").formats["kernelbench"] / "leaky.py")["TEXT"]
        == "a\n\n bc"
    )


@pytest.mark.gpu
@pytest.mark.parametrize("start", ["", "torch.cuda.init()"], ids=["before CUDA starts", "after"])
def test_the_gpus_generator_is_left_alone(write, start):
    task = leaky_task("rows = 64", "torch.manual_seed(0)\ntable = torch.randn(3, device='cuda')\nrows = 64")
    own = RELU.replace("return x.relu()", "torch.manual_seed(1)\n        return torch.where(x > 0, x, 0.1 * x)")
    written = write(task, module_kernel(own), test=False)
    script = f"""import torch
torch.manual_seed(123)
{start}
import {written.package} as package
package.set_strict()
package.leaky.Model()(torch.ones(3, 5, device="cuda"))
drawn = torch.rand(4, device="cuda")
torch.manual_seed(123)
print(torch.equal(drawn, torch.rand(4, device="cuda")))"""
    assert run_without_kernelkiln(script, written.folder) == "True\n"
