"""The process that a tool watches: it only runs a kernel, with no shared buffer and no timer."""

import contextlib
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

from kernelkiln.evaluator import backward, loading, task_source
from kernelkiln.evaluator.backends import backend_of
from kernelkiln.evaluator.backward import OwnBackward
from kernelkiln.evaluator.building.extensions import ExtensionBuild
from kernelkiln.evaluator.confinement.sandbox import Sandbox
from kernelkiln.evaluator.correctness import weights
from kernelkiln.evaluator.gpu.launch_counter import LaunchCounter
from kernelkiln.evaluator.timing.fixed_draws import fixing
from kernelkiln.evaluator.timing.timing_plan import FixedDraws
from kernelkiln.evaluator.tools.replay.initcheck import MarkLibraryResults, mark_tensor_maps
from kernelkiln.evaluator.tools.replay.job import FINISHED_FILE, JOB_FILE, KERNEL_FILE, MARKER, STARTED_FILE, ReplayJob
from kernelkiln.runtime.compiler import compile_kernel
from kernelkiln.runtime.gpu import GpuBackend
from kernelkiln.runtime.kernels import replace_backend
from kernelkiln.runtime.launch import Launch
from kernelkiln.runtime.sources import Source
from kernelkiln.runtime.strides import copy_into

GPU = torch.device("cuda", 0)
# The second call meets whatever the first left in scratch space.
CALLS = 2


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
            given = [x for x in (*inputs, *model.state_dict().values()) if isinstance(x, torch.Tensor)]
            listener: Callable[[Launch], None]
            listener = partial(mark_tensor_maps, written=given) if job.under_initcheck else lambda _: None
            with counter.before_each_launch(listener):
                if facts.backward:
                    inputs = backward.joined(facts.backward, inputs, loading.flat_forward(model, facts, GPU)(*inputs))
                timed = run.after_forward(inputs).run if isinstance(run, OwnBackward) else partial(run, *inputs)
            launches = list[Launch]()
            listener = launches.append if job.profiled else listener
            with _profiling(job.profiled and call == CALLS), counter.before_each_launch(listener):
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
