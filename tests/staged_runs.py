"""Writes runs straight into a store, with made-up verdicts, for tests of the views."""

import contextlib

import samples
from samples import passed
from scripted_pool import TASK, outcome

from kernelkiln.records import JUDGE_VERSION, Prompt, Reply, Sanitized, Task, Verdict
from kernelkiln.runs.storage.store import write_run

ENVIRONMENT = samples.ENVIRONMENT.model_copy(update={"judge": JUDGE_VERSION})
SANITIZED = Sanitized(state="passed", detail="It found nothing.")
# Text that a page, a terminal or a spreadsheet might obey.
WORDS = '=HYPERLINK("x") </script><script>alert(1)</script><img src=x onerror=alert(1)> [bold]\x1b[2J\u202e {{ 7 * 7 }}'


def timed(time_us, environment=ENVIRONMENT, **fields):
    """A passing verdict, against eager at 20 µs and torch.compile at 12 µs or, tuned, 10 µs."""
    verdict = passed(time_us, environment=environment)
    (result,) = verdict.results
    (baseline,) = passed(10).results
    baselines = {"baselines_us": {"eager": 20, "compile": 12, "tuned": 10}, "fastest_baseline": baseline.timing}
    return verdict.model_copy(update={"results": (result.model_copy(update=baselines),), **fields})


def with_peaks(*shapes, baselines=(("eager", 20, 100), ("compile", 10, 400)), **fields):
    """A passing verdict from each shape's µs and peak MiB. Each baseline is a name, its µs and its peak MiB."""
    theirs = {
        "baselines_us": {name: time_us for name, time_us, _ in baselines},
        "baselines_peak_bytes": {name: mib * 2**20 for name, _, mib in baselines},
    }
    results = []
    for place, (time_us, mib) in enumerate(shapes):
        (result,) = timed(time_us).results
        timing = result.timing.model_copy(update={"peak_bytes": mib and mib * 2**20})
        results.append(result.model_copy(update={"shape": f"shape{place}", "timing": timing, **theirs}))
    return timed(1, results=tuple(results), **fields)


def won(time_us, **fields):
    return timed(time_us, confirmed_in=1, sanitizer=SANITIZED, **fields)


def refused(status="incorrect", reason="The output is wrong.", **fields):
    return Verdict(**{"status": status, "reason": reason, "environment": ENVIRONMENT} | fields)


class Stage:
    def __init__(self, store):
        self.store = store

    def task(self, name, expression="x.relu()", error=None, **fields):
        self.store.put_task(Task(**{"name": name, "source": TASK.format(expression)} | fields), error=error)

    def attempt(self, task, verdict=None, origin="model", source="endpoint", **columns):
        if task not in self.store.task_names:
            self.task(task)
        own = {"kernel": outcome(1, mark=int((verdict and verdict.time_us) or 0)), "idea": "An idea."}
        if origin == "model":
            counts = {"prompt_tokens": 1000, "completion_tokens": 200, "cost": 0.25, "temperature": 0.7}
            own |= {"model": "m", "intent": "speed_up" if columns.get("parent") else "propose"}
            own["prompt"] = Prompt(system="The rules.", user="The task.")
            own["reply"] = Reply(text="The answer.", source=source, model="m", **counts)
        number = self.store.add_attempt(task, origin, **own | columns)
        if verdict:
            self.store.add_verdict(number, verdict)
        return number


@contextlib.contextmanager
def staged(folder, environment=ENVIRONMENT):
    with write_run(folder) as store:
        if environment:
            store.set_environment(environment)
        yield Stage(store)


def mixed_run(folder):
    """Writes a run with each state that a task and an attempt can be in."""
    with staged(folder) as builder, builder.store.transaction():
        builder.attempt("fast", timed(8), "seed", idea="plain")
        builder.attempt("fast", refused("compile_error", 'kernel.cu(3): error: identifier "foo" is undefined'))
        builder.attempt("fast", won(2.5), parent=2, intent="repair")
        builder.attempt("fast", timed(2.52), parent=3, other_parent=1, intent="merge")
        builder.attempt("fast", same_as=3, parent=3)
        builder.attempt("fast", parent=3, reply=None, kernel=None, idea="")
        builder.attempt("level", won(10), "seed", idea="plain")
        builder.attempt("level", kernel=None, no_code="The reply held no fenced block.")
        builder.attempt("leading", timed(5), source="recorded")
        builder.attempt("failing", refused("compile_error", 'kernel.cu(9): error: identifier "bar" is undefined'))
        builder.attempt("failing", refused(environment=None, emulated=True))
        builder.attempt("failing", refused("needs_gpu", "It builds.", environment=None, emulated=True))
        builder.task("broken", error="task.py has no Model.", source="")
    return folder


def wordy_run(folder):
    """Writes a run with WORDS wherever a user, a model or a kernel can put text."""
    with staged(folder) as builder:
        builder.task(WORDS, f"x  # {WORDS}", description=WORDS, shapes=[{"name": WORDS, "sizes": {"mode": WORDS}}])
        kernel = outcome(1).model_copy(update={"files": {"kernel.cu": f"// {WORDS}\n{WORDS}", "model.py": WORDS}})
        reply = Reply(text=WORDS, reasoning=WORDS, source="batch", model=WORDS)
        texts = {"idea": WORDS, "prompt": Prompt(system=WORDS, user=WORDS), "reply": reply, "model": WORDS}
        verdict = won(4, reason=WORDS, notes=(WORDS,))
        result = verdict.results[0].model_copy(update={"shape": WORDS, "diagnosis": (WORDS,)})
        builder.attempt(WORDS, refused("crashed", WORDS), **texts)
        builder.attempt(WORDS, verdict.model_copy(update={"results": (result,)}), parent=1, kernel=kernel, **texts)
        builder.store.set_stopped(WORDS, WORDS)
        builder.task("broken", error=WORDS)
    return folder
