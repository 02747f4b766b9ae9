"""The figures of the nine serving and training tasks, as Markdown, and how they stand to the targets: hard.py [RUN]

It reads the run and needs no GPU. A task's kernel is its winner, or until it has one, the fastest that has passed.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import kernelkiln
from kernelkiln.records import Attempt, ShapeResult
from kernelkiln.runs.run import TaskRun
from kernelkiln.runs.totals import mean_speedup
from kernelkiln.runs.views.formatting import figure, share

RUN = Path(__file__).parent.parent / "runs/hard"
MEAN, LEAST = 1.2, 0.9
# PyTorch sorts the whole vocabulary, so this task alone could carry a mean.
OUTLIER, OUTLIER_SPEEDUP = "top_p_sample", 10
SHARES_OF_LIMIT = {"paged_decode": 0.8, "int4_linear": 0.6}
LEAN = "linear_cross_entropy"
HEADS = ("Task", "Shape", "Fastest baseline", "Its time", "Kernel", "Floor", "Speedup", "Of floor")


def best(part: TaskRun) -> Attempt:
    return part.winner or part.ranking[0]


def results(part: TaskRun) -> tuple[ShapeResult, ...]:
    verdict = best(part).verdict
    return verdict.results if verdict else ()


def rows(part: TaskRun) -> Iterator[tuple[str, ...]]:
    for place, result in enumerate(results(part)):
        name, baseline_us = min(result.baselines_us.items(), key=lambda item: item[1])
        task = f"`{part.task.name}`" + " (seed)" * (best(part).origin == "seed")
        times = map(figure, (baseline_us, result.timing.median_us, result.floor_us))
        gains = figure(result.speedup, "x"), share(result.share_of_limit)
        yield ("" if place else task, result.shape, f"`{name}`", *times, *gains)


def targets(parts: dict[str, TaskRun]) -> Iterator[tuple[str, bool]]:
    winners = [part.winner for part in parts.values() if part.winner]
    sanitized = sum(bool(winner.sanitizer and winner.sanitizer.state == "passed") for winner in winners)
    yield f"Every task has a winner that passed the sanitizer: {sanitized} of {len(parts)}", sanitized == len(parts)
    least = min(result.speedup for part in parts.values() for result in results(part))
    yield f"No shape is under {LEAST}x: {least:.2f}x", least >= LEAST
    mean = mean_speedup(best(part).speedup for name, part in parts.items() if name != OUTLIER)
    yield f"A geometric mean of {MEAN}x without `{OUTLIER}`: {mean:.3f}x", mean >= MEAN
    (sampling,) = results(parts[OUTLIER])
    yield f"`{OUTLIER}` at {OUTLIER_SPEEDUP}x: {sampling.speedup:.1f}x", sampling.speedup >= OUTLIER_SPEEDUP
    for name, wanted in SHARES_OF_LIMIT.items():
        found = min(result.share_of_limit for result in results(parts[name]))
        yield f"`{name}` at {wanted:.0%} of the floor's speed: {found:.0%}", found >= wanted
    (head,) = results(parts[LEAN])
    own, compiled = (head.timing.peak_bytes or 0) / 1e9, head.baselines_peak_bytes["compile"] / 1e9
    yield f"`{LEAN}` peaks below `compile`: {own:.2f} GB against {compiled:.2f}", 0 < own < compiled


def main(folder: str | Path) -> None:
    run = kernelkiln.open_run(folder)
    if waiting := [name for name, part in run.tasks.items() if not part.ranking]:
        sys.exit(f"No kernel has passed on a GPU for {', '.join(waiting)}.")
    print(f"Device time in µs, on {run.environment}.\n")
    alignment = ["---"] * 3 + ["--:"] * (len(HEADS) - 3)
    for cells in (HEADS, alignment, *(row for part in run.tasks.values() for row in rows(part))):
        print(f"| {' | '.join(cells)} |")
    print()
    for target, is_met in targets(run.tasks):
        print(f"- **{'Met' if is_met else 'Missed'}.** {target}.")


if __name__ == "__main__":
    if len(sys.argv) > 2:
        sys.exit(__doc__)
    main(sys.argv[1] if sys.argv[1:] else RUN)
