"""A pool that builds and runs nothing: a kernel's source states its own verdict.

Its records are as large as real ones.
"""

import functools
import itertools
import re
from concurrent.futures import Future

from pydantic import TypeAdapter
from samples import REAL_RUN, reply_with

from kernelkiln.evaluator.service import Machine, jobs
from kernelkiln.evaluator.tuning.launcher import with_settings
from kernelkiln.records import Kernel, LaunchFacts, Profile, Sanitized, Score, TaskFacts, Timing, Tuning, Verdict
from kernelkiln.runs.storage.store import open_run

RESULTS = TypeAdapter(jobs.JobResult)
FLOOR_US, PYTORCH_US, PYTORCH_MIB, TUNED_SHARE = 10, 100, 1000, 0.9
_marks = itertools.count()
TASK = """\
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return {}

def get_inputs():
    return [torch.rand(64, 129)]

def get_init_inputs():
    return []
"""


def outcome(*stated, mark="", tunable=False):
    """A kernel that takes the stated times at its shapes, or gets the stated status. `mark` makes it another kernel.

    A time such as "50/8" also states a peak memory, of 8 MiB.
    """
    cuda = f'const char* OUTCOME = "{" ".join(map(str, stated))}";\n__global__ void k{mark}() {{}}\n'
    body = "threads = tune('threads', 128, 256)" if tunable else "pass"
    return Kernel(files={"kernel.cu": cuda, "model.py": f"class ModelNew:\n    {body}\n"})


def replies(*stated, tunable=False):
    """Returns one reply for each stated outcome, each with another kernel. A tuple gives a time for each shape."""
    kernels = (
        outcome(*(one if isinstance(one, tuple) else [one]), mark=next(_marks), tunable=tunable) for one in stated
    )
    return [reply_with(kernel, f"Aims at {one}.") for kernel, one in zip(kernels, stated, strict=True)]


def write_tasks(folder, **expressions):
    folder.mkdir(parents=True, exist_ok=True)
    for name, expression in expressions.items():
        (folder / f"{name}.py").write_text(TASK.format(expression))
    return folder


@functools.cache
def real():
    return open_run(REAL_RUN).task("softmax")


class ScriptedPool:
    def __init__(self, *_, **machine):
        environment = real().baselines.environment
        self.machine = Machine(**{"environment": environment, "gpu": environment.gpu, "has_sanitizer": True} | machine)
        self.kinds = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def submit(self, job):
        future = Future()
        future.set_result(self.perform(job))
        return future

    def perform(self, job):
        self.kinds.append(job.kind)
        return getattr(self, job.kind)(job)

    def prepare(self, job):
        facts = TaskFacts(shapes={shape.name: real().facts.shapes["large"] for shape in job.task.shapes})
        baselines = real().baselines.model_copy(update={"environment": self.machine.environment})
        return jobs.Prepared(task=job.task, facts=facts, baselines=baselines)

    def evaluate(self, job):
        stated = re.search(r'OUTCOME = "(.*)"', job.kernel.files["kernel.cu"])[1].split()
        if not stated[0][0].isdigit():
            verdict = Verdict(status=stated[0], reason="As it says.", environment=self.machine.environment)
            return jobs.Judged(verdicts={0: verdict})
        share = TUNED_SHARE if "TUNED" in job.kernel.files["model.py"] else 1
        model = real().attempts[0].verdict.results
        results = [_result(found, stated[min(n, len(stated) - 1)], share) for n, found in enumerate(model)]
        verdict = Verdict(status="passed", reason="", environment=self.machine.environment, results=results)
        return jobs.Judged(verdicts={0: verdict})

    def score(self, job):
        """A launcher that holds SCORE = <time> is correct by KernelBench's rules, whatever its verdict."""
        text = job.kernel.files["model.py"] + job.kernel.files["kernel.cu"]
        if not (stated := re.search(r'(?:SCORE = |OUTCOME = ")([\d.]+)', text)) or not float(stated[1]):
            return jobs.Scored(score=Score(compiled=True, correct=False, reason="As it says."))
        times = {"time_us": float(stated[1]), "eager_us": PYTORCH_US}
        return jobs.Scored(score=Score(compiled=True, correct=True, reason="Right.", **times))

    def tune(self, job):
        tuning = Tuning(tried=2, chosen={"large": "threads=256"}, knobs=("threads",))
        return jobs.TuneResult(tuning=tuning, kernel=with_settings(job.kernel, {"threads": "256"}, {}))

    def diagnose(self, job):
        return jobs.Diagnosed(profile=Profile(findings={"large": ("It is bound by a script.",)}))

    def confirm(self, job):
        return jobs.Judged(verdicts={place: verdict for place, (_, verdict) in enumerate(job.finalists)})

    def sanitize(self, job):
        state = "passed" if self.machine.has_sanitizer else "unavailable"
        return jobs.Judged(
            verdicts={0: job.verdict.model_copy(update={"sanitizer": Sanitized(state=state, detail="")})}
        )


class RemotePool(ScriptedPool):
    """Jobs and results go through JSON."""

    def perform(self, job):
        result = super().perform(jobs.JOBS.validate_json(job.model_dump_json()))
        return RESULTS.validate_json(result.model_dump_json())


def _result(like, stated, share):
    stated_us, _, mib = stated.partition("/")
    time_us, peak_bytes = share * float(stated_us), int(mib) * 2**20 if mib else None
    timing = Timing(samples_us=[time_us] * len(like.timing.samples_us), wall_us=time_us, peak_bytes=peak_bytes)
    counts = {"count": 1, "blocks": 9, "threads": 32, "registers": 32, "local_bytes": 0, "shared_bytes": 0}
    changed = {"timing": timing, "floor_us": FLOOR_US, "baselines_us": {"eager": PYTORCH_US}}
    changed["baselines_peak_bytes"] = {"eager": PYTORCH_MIB * 2**20} if mib else {}
    launches = (LaunchFacts(kernel="k", blocks_per_sm=1, **counts),)
    return like.model_copy(update=changed | {"launches": launches, "diagnosis": ("Scripted. " * 12,) * 2})
