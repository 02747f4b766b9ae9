"""How long tuning takes, and what it gains, on the kernels of runs/h200. Needs a GPU.

Nothing is cached. The time covers building and timing the settings, and the full verdict on the one chosen.
The gain is from timing the kernel and its tuned copy interleaved, as a run does before it names a winner.
Give attempt numbers to take only those.
"""

import os
import sys
import time

from verdict_time import RUN, TIMEOUT, uncached

import kernelkiln
from kernelkiln.evaluator import Evaluator
from kernelkiln.evaluator.tuning.launcher import is_tunable
from kernelkiln.records import Settings
from kernelkiln.runs.views.terminal import table


def main() -> None:
    run, rows = kernelkiln.open_run(RUN), []
    with Evaluator() as evaluator:
        if not evaluator.environment:
            sys.exit("This needs a GPU.")
        for attempt in map(run.attempt, map(int, sys.argv[1:])) if sys.argv[1:] else run.attempts:
            if not (attempt.kernel and is_tunable(attempt.kernel)):
                continue
            task, kernel = run.task(attempt.task).task, uncached(attempt.kernel)
            facts = evaluator.inspect(task)
            baselines = evaluator.baselines(task, facts)
            first = evaluator.evaluate(task, facts, kernel, TIMEOUT)
            began = time.perf_counter()
            tuning, tuned = evaluator.tune(task, facts, kernel, TIMEOUT, Settings().tune)
            verdict = tuned and evaluator.evaluate(task, facts, tuned, TIMEOUT)
            seconds = time.perf_counter() - began
            gains = verdict.status if verdict else "none chosen"
            if tuned and verdict and verdict.results:
                before, after = evaluator.confirm(
                    task, facts, [(kernel, first), (tuned, verdict)], TIMEOUT, baselines
                ).values()
                gains = ", ".join(
                    f"{old.shape} {old.timing.median_us:.2f} to {new.timing.median_us:.2f}"
                    for old, new in zip(before.results, after.results, strict=True)
                )
                gains = f"{(before.time_us or 0) / (after.time_us or 1):.3f}x: {gains}"
            figures = {"settings": str(tuning.tried), "s": f"{seconds:.1f}", "failed": str(len(tuning.failures))}
            rows.append({"task": attempt.task, "attempt": str(attempt.id), **figures, "gain, and µs": gains})
            print(*rows[-1].values(), tuning.chosen, *tuning.failures, file=sys.stderr, flush=True)
        print(f"{evaluator.environment}, {os.cpu_count()} cores\n{table(rows)}")


if __name__ == "__main__":
    main()
