"""A run's figures at each task's main shape, as Markdown, and how they stand to the targets: sixteen.py [RUN]

It reads the run and needs no GPU. A task's time is that of the kernel which an export runs at that shape.
"""

import sys
from pathlib import Path

import kernelkiln
from kernelkiln.records import Attempt, ShapeResult
from kernelkiln.runs import lineage, ranking
from kernelkiln.runs.run import TaskRun
from kernelkiln.runs.totals import mean_speedup
from kernelkiln.runs.views.formatting import Row, figure, share

RUN = Path(__file__).parent.parent / "runs/sixteen"
MEAN, MEAN_WITHOUT_OUTLIER, LEAST = 1.4, 1.2, 0.97
# PyTorch takes fifty times its floor, so it alone could carry a mean.
OUTLIER = "softmax_topk"
COMPUTE_BOUND = "linear_gelu"
NEAR_FLOOR, NEAR_FLOOR_TASKS = 0.85, 12
HEADS = ("Task", "Seed", "Winner", "Eager", "Compile", "Tuned", "Floor", "Speedup", "Of floor", "Small", "Ragged")


def main_result(part: TaskRun, attempt: Attempt | None) -> ShapeResult | None:
    results = attempt.verdict.results if attempt and attempt.verdict else ()
    return next((result for result in results if result.shape == part.task.main_shape.name), None)


def holder(part: TaskRun) -> Attempt | None:
    if not part.winner:
        return None
    return ranking.shipped(part.winner, part.ranking)[part.task.timed_shapes.index(part.task.main_shape)]


def row(part: TaskRun) -> Row:
    def time_of(attempt: Attempt | None) -> str:
        result = main_result(part, attempt)
        return figure(result.timing.median_us) if result else attempt.status if attempt else ""

    seed = next((attempt for attempt in part.attempts if attempt.origin == "seed"), None)
    found = {"Task": f"`{part.task.name}`", "Seed": time_of(seed)}
    if (best := holder(part)) and (result := main_result(part, best)):
        source = lineage.source_of(best, {attempt.id: attempt for attempt in part.attempts})
        found["Winner"] = time_of(best) + " (seed)" * (source is seed)
        found |= {name.capitalize(): figure(time_us) for name, time_us in result.baselines_us.items()}
        found |= {"Floor": figure(result.floor_us), "Speedup": figure(result.speedup, "x")}
        found["Of floor"] = share(result.share_of_limit)
        for place, own in enumerate(ranking.shipped(part.winner, part.ranking)):
            at_shape = own.verdict.results[place]
            found[at_shape.shape.capitalize()] = figure(at_shape.speedup, "x")
    return found


def targets(parts: dict[str, TaskRun]) -> list[tuple[str, bool]]:
    results = {name: result for name, part in parts.items() if (result := main_result(part, holder(part)))}
    speedups = {name: results[name].speedup if name in results else None for name in parts}
    mean = mean_speedup(speedups.values())
    without = mean_speedup([value for name, value in speedups.items() if name != OUTLIER] or [None])
    checked = [[part.winner, holder(part)] for part in parts.values() if part.winner]
    sanitized = sum(all(own.sanitizer and own.sanitizer.state == "passed" for own in pair) for pair in checked)
    near = sum(result.share_of_limit >= NEAR_FLOOR for name, result in results.items() if name != COMPUTE_BOUND)
    slow = [name for name, value in speedups.items() if value is None or value < LEAST]
    return [
        (f"Every task has a winner that passed the sanitizer: {sanitized} of {len(parts)}", sanitized == len(parts)),
        (f"A geometric mean of {MEAN}x: {mean:.3f}x", mean >= MEAN),
        (f"{MEAN_WITHOUT_OUTLIER}x without `{OUTLIER}`: {without:.3f}x", without >= MEAN_WITHOUT_OUTLIER),
        (f"Every winner at {LEAST}x or more: {'not ' + ', '.join(slow) if slow else 'all are'}", not slow),
        (
            f"{NEAR_FLOOR_TASKS} memory-bound tasks at {NEAR_FLOOR:.0%} of the floor's speed: {near}",
            near >= NEAR_FLOOR_TASKS,
        ),
    ]


def main(folder: str | Path) -> None:
    run = kernelkiln.open_run(folder)
    print(f"Device time in µs, on {run.environment}.\n" if run.environment else "No GPU has judged this run.\n")
    rows = [[found.get(head, "") for head in HEADS] for found in map(row, run.tasks.values())]
    for cells in (HEADS, ["---", *["--:"] * (len(HEADS) - 1)], *rows):
        print(f"| {' | '.join(cells)} |")
    print()
    for target, is_met in targets(run.tasks) if run.environment else ():
        print(f"- **{'Met' if is_met else 'Missed'}.** {target}.")


if __name__ == "__main__":
    if len(sys.argv) > 2:
        sys.exit(__doc__)
    main(sys.argv[1] if sys.argv[1:] else RUN)
