"""The process that a tool watches: it only runs a kernel, with no shared buffer and no timer."""

import contextlib
import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from kernelkiln.evaluator import backward, loading, task_source
from kernelkiln.evaluator.backends import backend_of
from kernelkiln.evaluator.building.extensions import ExtensionBuild
from kernelkiln.evaluator.confinement.sandbox import Sandbox
from kernelkiln.evaluator.correctness import weights
from kernelkiln.evaluator.gpu.launch_counter import LaunchCounter
from kernelkiln.evaluator.timing.fixed_draws import fixing
from kernelkiln.evaluator.timing.timing_plan import FixedDraws
from kernelkiln.evaluator.tools.replay.job import FINISHED_FILE, JOB_FILE, KERNEL_FILE, MARKER, STARTED_FILE, ReplayJob
from kernelkiln.runtime.compiler import compile_kernel
from kernelkiln.runtime.gpu import GpuBackend
from kernelkiln.runtime.kernels import replace_backend
from kernelkiln.runtime.launch import Launch
from kernelkiln.runtime.sources import Source
from kernelkiln.runtime.strides import copy_into
from kernelkiln.runtime.torch_compat import TorchDispatchMode, tree_leaves

GPU = torch.device("cuda", 0)
# The second call meets whatever the first left in scratch space.
CALLS = 2
LIBRARY_OPERATOR = re.compile(r"mm(_|$)|convolution|attention")


class MarkLibraryResults(TorchDispatchMode):
    """Rewrites the results of cuBLAS, cuDNN and attention from the host, so that initcheck knows that they are set.

    It misses the writes of some of their kernels on Hopper, and would then accuse a kernel that reads the result.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.namespace == "aten" and LIBRARY_OPERATOR.search(func.overloadpacket.__name__):
            for tensor in tree_leaves(result):
                if isinstance(tensor, torch.Tensor) and tensor.is_cuda:
                    tensor.copy_(tensor.cpu())
        return result


def replay(sandbox: Sandbox) -> None:
    job = ReplayJob.model_validate_json(Path(JOB_FILE).read_bytes())
    torch.zeros(1, device=GPU).item()  # the tool attaches at the first CUDA call, through a socket
    with _profiling(job.profiled):
        pass
    sandbox.model_copy(update={"writable_at_first": (), "hosts_tool": False}).enter()
    Path(STARTED_FILE).touch()

    torch.set_grad_enabled(False)
    if job.under_initcheck:
        MarkLibraryResults().__enter__()  # type: ignore[no-untyped-call]
    candidate = backend_of(job.kernel)
    candidate.build_extension = lambda one: job.extensions.get(one.model_dump_json(), ExtensionBuild(error="unbuilt"))
    candidate.load(task_source.load_task(job.task, job.task.shapes[0], GPU), job.prebuilt)
    replace_backend(counter := LaunchCounter(GpuBackend()))
    for number, shape in enumerate(job.shapes):
        module = task_source.load_task(job.task, shape, GPU)
        model = loading.construct(candidate.model_class(module), module, job.task, GPU)
        weights.prepare(model)
        facts = job.facts[shape.name]
        run = backward.own_call(model, job.kernel, facts, GPU)
        for call in range(1, CALLS + 1):
            with fixing(module, GPU, job.fixed.get(shape.name, FixedDraws())):
                drawn = zip(facts.inputs, loading.make_inputs(module, job.task, GPU), strict=False)
            inputs = [copy_into(loading.allocate(arg.tensor, GPU), x) if arg.tensor else x for arg, x in drawn]
            if facts.backward:
                inputs = backward.joined(facts.backward, inputs, loading.flat_forward(model, facts, GPU)(*inputs))
            timed = run.after_forward(inputs).run if isinstance(run, backward.OwnBackward) else partial(run, *inputs)
            launches = list[Launch]()
            with _profiling(job.profiled and call == CALLS), counter.before_each_launch(launches.append):
                timed()
                torch.cuda.synchronize()
        if job.profiled:
            _write_kernels(number, launches, counter.device_facts().arch)
        with Path(FINISHED_FILE).open("a") as progress:
            progress.write(".")
    os._exit(0)


def _write_kernels(shape: int, launches: list[Launch], arch: str) -> None:
    for number, (source, name) in enumerate(dict.fromkeys((launch.source, launch.kernel) for launch in launches)):
        binary = compile_kernel(source, name, arch)
        lines = " ".join(name.split()).encode(), binary.symbol.encode(), binary.cubin
        Path(KERNEL_FILE.format(shape=shape, kernel=number)).write_bytes(b"\n".join(lines))


@contextlib.contextmanager
def _profiling(wanted: bool) -> Iterator[None]:
    if not wanted:
        yield
        return
    with torch.cuda.profiler.profile():
        marker = Source("marker.cu", f'extern "C" __global__ void {MARKER}() {{}}')
        GpuBackend().launch(Launch(marker, MARKER, (), (1, 1, 1), (1, 1, 1), 0, None, False))
        torch.cuda.synchronize()
        yield
