"""The process that compute-sanitizer watches: it only runs a kernel, with no shared buffer and no profiler."""

import os
from pathlib import Path

import torch

from kernelkiln.evaluator import loading
from kernelkiln.evaluator.building.extensions import Built
from kernelkiln.evaluator.building.forms import Candidate
from kernelkiln.evaluator.correctness import weights
from kernelkiln.evaluator.sanitizing.tool import FINISHED_FILE, JOB_FILE, STARTED_FILE, Job
from kernelkiln.evaluator.workers import sandbox

GPU = torch.device("cuda", 0)
# The second meets whatever the first left in scratch space.
CALLS = 2


def main() -> None:
    job = Job.model_validate_json(Path(JOB_FILE).read_bytes())
    sandbox.limit_writes([Path.cwd(), sandbox.SHARED_MEMORY])
    torch.zeros(1, device=GPU).item()  # on which the sanitizer attaches, through a socket
    sandbox.confine([Path.cwd(), sandbox.SHARED_MEMORY])
    Path(STARTED_FILE).touch()

    torch.set_grad_enabled(False)
    loading.set_precision(job.task)
    candidate = Candidate(
        job.kernel, lambda wanted: job.extensions.get(wanted.model_dump_json(), Built(error="unbuilt"))
    )
    candidate.load(loading.load_task(job.task, job.task.shapes[0], GPU), job.triton_cache)
    for shape in job.shapes:
        module = loading.load_task(job.task, shape, GPU)
        model = loading.construct(candidate.model_class(module), module, job.task, GPU)
        weights.prepare(model)
        for _ in range(CALLS):
            # Dense, as the judge passes them.
            inputs = loading.make_inputs(module, job.task, GPU)
            model(*(value.clone() if isinstance(value, torch.Tensor) else value for value in inputs))
            torch.cuda.synchronize()
        with Path(FINISHED_FILE).open("a") as progress:
            progress.write(".")
    os._exit(0)


if __name__ == "__main__":
    main()
