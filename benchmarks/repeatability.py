"""Judges a built-in task's seed kernel twenty times, and against its own copies: repeatability.py [TASK...]

Needs a GPU. Each verdict has a process, inputs and samples of its own.
"""

import itertools
import sys

from kernelkiln.evaluator import Evaluator
from kernelkiln.records import Verdict
from kernelkiln.runs.views.terminal import table
from kernelkiln.tasks.finder import builtin_names
from kernelkiln.tasks.task_reader import read_task, read_task_seeds

VERDICTS, COPIES, TIMEOUT = 20, 4, 60


def span(times: list[float]) -> str:
    return f"{min(times):.2f}-{max(times):.2f} µs, {max(times) / min(times) - 1:.2%}"


def wins(verdicts: list[Verdict]) -> str:
    pairs = list(itertools.combinations([verdict.interval_us for verdict in verdicts], 2))
    return f"{sum(a.beats(b) or b.beats(a) for a, b in pairs if a and b)} of {len(pairs)}"


def main(names: list[str]) -> None:
    with Evaluator() as evaluator:
        if not evaluator.environment:
            sys.exit("This needs a GPU.")
        print(evaluator.environment)
        for name in names:
            task, kernel = read_task(name), read_task_seeds(name)[0].kernel
            facts = evaluator.inspect(task)
            baselines = evaluator.baselines(task, facts)
            verdicts = [evaluator.evaluate(task, facts, kernel, TIMEOUT) for _ in range(VERDICTS)]
            assert all(verdict.status == "passed" for verdict in verdicts), verdicts
            copies = [(kernel, verdicts[0])] * COPIES
            together = list(evaluator.confirm(task, facts, copies, TIMEOUT, baselines).values())
            found = {"all shapes": span([verdict.time_us or 0 for verdict in verdicts])}
            for place, shape in enumerate(task.timed_shapes):
                found[shape.name] = span([verdict.results[place].timing.median_us for verdict in verdicts])
            found["pairs that are no tie, judged apart"] = wins(verdicts)
            found["pairs that are no tie, interleaved"] = wins(together)
            print(table([{name: what, "": figure} for what, figure in found.items()]), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or builtin_names())
