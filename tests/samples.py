"""Small tasks and kernels that tests vary."""

import textwrap
import zipfile
from pathlib import Path

import pytest

from kernelkiln.evaluator.building.cache import TRITON_ARCHIVE
from kernelkiln.evaluator.confinement.sandbox import find_support
from kernelkiln.evaluator.gpu.known_gpus import known_gpu
from kernelkiln.records import Baselines, Environment, Kernel, Shape, ShapeBaselines, ShapeResult, Task, Timing, Verdict
from kernelkiln.runs.storage.store import write_run

CHECKOUT = Path(__file__).parent.parent
TUNED_RUN = CHECKOUT / "tests/data/tuned-run"
REAL_RUN = CHECKOUT / "runs/h200"
TRAINING_RUN = CHECKOUT / "runs/h200-training"
TILE_RUN = CHECKOUT / "runs/tile"
CAN_CONFINE = all(dict(find_support()).values())
needs_sandbox = pytest.mark.skipif(not CAN_CONFINE, reason="needs Landlock and seccomp")
ENVIRONMENT = Environment(gpu=known_gpu("H100"), torch="2", triton=None, nvrtc="13", driver_cuda="13")

LEAKY_SOURCE = """\
import torch

rows = 64
cols = 129


class Model(torch.nn.Module):
    def forward(self, x):
        return torch.nn.functional.leaky_relu(x, 0.1)


def get_inputs():
    return [torch.rand(rows, cols)]


def get_init_inputs():
    return []
"""
LEAKY = Task(
    name="leaky",
    source=LEAKY_SOURCE,
    shapes=(Shape(name="main"), Shape(name="tiny", sizes={"rows": 3, "cols": 5}, weight=0)),
)

AFFINE = Task(
    name="affine",
    source="""\
import torch

cols = 48


class Model(torch.nn.Module):
    def __init__(self, cols):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(cols))

    def forward(self, x, power):
        return x * self.gain, x.argmax(dim=1) ** power


def get_inputs():
    return [torch.randn(7, cols), 2]


def get_init_inputs():
    return [cols]
""",
)

GAIN = Task(
    name="gain",
    source="""\
import torch

rows = 7
cols = 48


class Model(torch.nn.Module):
    def __init__(self, cols, shift=0.5):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.rand(cols) + 0.5)
        self.shift = shift

    def forward(self, x):
        return (x + self.shift) * self.gain


def get_inputs():
    return [torch.randn(rows, cols)]


def get_init_inputs():
    return [cols]
""",
).with_backward()
GAIN_CONSTRUCTOR = """
def __init__(self, cols, shift=0.5):
    super().__init__()
    self.gain = torch.nn.Parameter(torch.rand(cols) + 0.5)
    self.shift = shift
"""

LEAKY_CUDA = """\
__global__ void leaky(const float* x, float* y, int count) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) y[i] = x[i] > 0.f ? x[i] : 0.1f * x[i];
}
"""
LAUNCH = 'kernels.launch("leaky", x, y, x.numel(), grid=x.numel() // 256 + 1, block=256)'
TRITON = """
import triton
import triton.language as tl

@triton.autotune([triton.Config({"BLOCK": block}) for block in (256, 512)], key=[])
@triton.jit
def leaky(x, y, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, mask=at < count)
    tl.store(y + at, tl.where(value > 0, value, 0.1 * value), mask=at < count)

class ModelNew(torch.nn.Module):
    def forward(self, x):
        y = torch.empty_like(x)
        leaky[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, y, x.numel())
        return y
"""
# END marks where a test can make it overrun.
HOST_EXTENSION = '''
from torch.utils.cpp_extension import load_inline

SOURCE = """
torch::Tensor run(torch::Tensor x) {
    x = x.contiguous();
    auto y = torch::empty(x.sizes(), x.options().dtype(torch::kFloat32));
    const float* from = x.data_ptr<float>();
    for (int64_t i = 0; i < x.numel() END; ++i) y.data_ptr<float>()[i] = from[i] > 0 ? from[i] : 0.1f * from[i];
    return y;
}"""

class ModelNew(Model):
    def __init__(self):
        super().__init__()
        self.built = load_inline("one_name", SOURCE, functions=["run"], build_directory="/nowhere")

    def forward(self, x):
        return self.built.run(x)
'''


def leaky_task(old, new):
    assert old in LEAKY_SOURCE
    return LEAKY.model_copy(update={"source": LEAKY_SOURCE.replace(old, new)})


def task_of(expression, inputs="torch.rand(64, 129)", arguments="x", constructor="pass"):
    source = f"""import torch
from torch import nn

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        {constructor}

    def forward(self, {arguments}):
        return {expression}

def get_inputs():
    return [{inputs}]

def get_init_inputs():
    return []
"""
    return Task(name="made", source=source)


def module_kernel(source):
    return Kernel(form="module", files={"model.py": textwrap.dedent(source)})


def launcher(body, arguments="x", members=""):
    return (
        "import os, time, torch\nfrom kernelkiln.runtime import Kernels\n\n"
        'kernels = Kernels("kernel.cu")\n\n\nclass ModelNew(torch.nn.Module):\n    calls = 0\n'
        f"{textwrap.indent(textwrap.dedent(members), '    ')}\n    def forward(self, {arguments}):\n"
        f"{textwrap.indent(textwrap.dedent(body), ' ' * 8)}\n"
    )


def kernel(body=f"y = torch.empty_like(x)\n{LAUNCH}\nreturn y", cuda=LEAKY_CUDA, **options):
    return Kernel(files={"kernel.cu": cuda, "model.py": launcher(body, **options)})


def stand_in_kernel(body="return torch.where(x > 0, x, 0.1 * x)", **options):
    """A kernel for cpu_hardware: `body` computes with torch, after a launch that does nothing."""
    body = textwrap.dedent(body)
    return kernel(f'kernels.launch("idle", grid=1, block=1)\n{body}', "__global__ void idle() {}\n", **options)


def tile_kernel(body='kernels.launch("idle<8>", grid=1)\nreturn torch.where(x > 0, x, 0.1 * x)', comment=""):
    """A kernel for cpu_hardware, in CUDA Tile C++."""
    return kernel(body, f"{comment}#include <cuda_tile.h>\ntemplate <int WIDTH> __tile_global__ void idle() {{}}\n")


def gain_kernel(
    backward="return grad_output * self.gain, (grad_output * (x + self.shift)).sum(0)",
    asks_for="x",
    forward="return (x + self.shift) * self.gain",
    members=GAIN_CONSTRUCTOR,
):
    """A kernel for the task GAIN on cpu_hardware, with a backward method."""
    method = f'def backward(self, grad_output, {asks_for}):\n    kernels.launch("idle", grid=1, block=1)\n'
    return stand_in_kernel(forward, members=members + (method + textwrap.indent(backward, "    ") if backward else ""))


def autograd_kernel(weight="gain", factor=1):
    """As `gain_kernel`, with an autograd.Function in place of the method."""
    members = GAIN_CONSTRUCTOR.replace("gain", weight)
    files = gain_kernel(None, forward=f"return Scale.apply(x + 0.5, self.{weight})", members=members).files
    function = f"""
class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.save_for_backward(x, gain)
        return x * gain

    @staticmethod
    def backward(ctx, dy):
        kernels.launch("own_backward", grid=1, block=1)
        x, gain = ctx.saved_tensors
        return dy * gain, (dy * x).sum(0) * {factor}
"""
    cuda = files["kernel.cu"] + "__global__ void own_backward() {}\n"
    return Kernel(files={"kernel.cu": cuda, "model.py": files["model.py"] + function})


def reply_with(kernel, idea="Try this."):
    blocks = "".join(f"{name}\n```\n{text}```\n\n" for name, text in kernel.files.items())
    return f"Idea: {idea}\n\n{blocks}"


def write_kernel(folder, kernel):
    folder.mkdir(parents=True)
    for name, text in kernel.files.items():
        (folder / name).write_text(text)
    return folder


def judge(evaluator, kernel, task=LEAKY, timeout=60):
    return evaluator.evaluate(task, evaluator.inspect(task), kernel, timeout)


def triton_cubins(evaluator, kernel):
    """Counts the kernel's cubins in its Triton cache."""
    with zipfile.ZipFile(evaluator.builds.folder_of(kernel) / TRITON_ARCHIVE) as archive:
        return sum(name.endswith(".cubin") for name in archive.namelist())


def with_made_up_baselines(evaluator, facts):
    """Returns baselines that save minutes of torch.compile, or None without a GPU."""
    timings = {"eager": Timing(samples_us=(1, 1), wall_us=1)}
    shapes = dict.fromkeys(facts.shapes, ShapeBaselines(timings=timings, floor_us=0))
    return evaluator.environment and Baselines(environment=evaluator.environment, copy_gb_per_s=1, shapes=shapes)


def passed(time_us, baseline_us=10.0, environment=ENVIRONMENT, shape="main"):
    """A made-up verdict, for tests of what is done with verdicts."""
    timing = Timing(samples_us=(time_us, time_us), wall_us=time_us)
    result = ShapeResult(shape=shape, weight=1, timing=timing, baselines_us={"eager": baseline_us}, floor_us=1)
    return Verdict(status="passed", reason="", environment=environment, results=(result,))


def run_with_seeds(folder, evaluator, task, *verdicts, seed=None, idea="mine"):
    """A run in which one kernel was given each of the verdicts."""
    with write_run(folder) as store:
        store.set_environment(verdicts[0].environment or ENVIRONMENT)
        store.put_task(task, evaluator.inspect(task))
        for verdict in verdicts:
            store.add_verdict(store.add_attempt(task.name, "seed", idea=idea, kernel=seed or kernel()), verdict)
    return folder


# On the default stream, as most published kernels are.
EXTENSION_CUDA = f"""#include <torch/extension.h>
{LEAKY_CUDA}
torch::Tensor forward(torch::Tensor x) {{
    x = x.contiguous();
    auto y = torch::empty_like(x);
    leaky<<<x.numel() / 256 + 1, 256>>>(x.data_ptr<float>(), y.data_ptr<float>(), x.numel());
    return y;
}}
"""
OTHER_FORMS = {
    "inline": module_kernel(
        f"from torch.utils.cpp_extension import load_inline\nextension = load_inline('own', "
        f"'torch::Tensor forward(torch::Tensor);', {EXTENSION_CUDA!r}, functions=['forward'])\n\n"
        "class ModelNew(torch.nn.Module):\n    def forward(self, x):\n        return extension.forward(x)\n"
    ),
    "pybind": Kernel(
        form="pybind",
        files={
            "kernel.cu": EXTENSION_CUDA + 'PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("forward", &forward); }'
        },
    ),
    "triton": module_kernel(TRITON),
}
