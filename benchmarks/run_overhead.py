"""What a run itself costs an attempt, in time and memory, at 25 and at 250 tasks of 40 attempts. Needs no GPU.

The endpoint is scripted, on loopback, and answers at once with the recorded replies, each made unlike the others.
The evaluator is a stand-in that answers at once, with verdicts of real size; a third of them are refusals.
The time is the whole wall time of the command's work, from reading the tasks to the summary, in a new process.
Give a folder to keep the runs on that disk.
"""

import itertools
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from fake_endpoint import FakeEndpoint
from scripted_pool import ScriptedPool, real, write_tasks

import kernelkiln
from kernelkiln.pipeline.start import advance
from kernelkiln.runs.storage.reader import open_leaderboard
from kernelkiln.runs.views.run_summary import findings
from kernelkiln.runs.views.terminal import table

SIZES, ATTEMPTS = (25, 250), 40
OPERATIONS = ("softmax(1)", "relu().sum(1)", "exp().mean(1)", "sigmoid().softmax(1)", "tanh().cumsum(1)")


def serve(endpoint: FakeEndpoint) -> None:
    numbers, chance = itertools.count(), random.Random(0)
    kernels = [attempt.kernel for attempt in real().attempts if attempt.origin == "model"]

    def answer(_: object) -> str:
        endpoint.requests.clear()
        files = chance.choice(kernels).files
        stated = "incorrect" if chance.random() < 1 / 3 else f"{chance.uniform(20, 200):.2f}"
        cuda = f'const char* OUTCOME = "{stated}";\nconstexpr int NUMBER = {next(numbers)};\n{files["kernel.cu"]}'
        return f"Idea: {real().attempts[-1].idea}\n\n```cuda\n{cuda}```\n\n```python\n{files['model.py']}```\n"

    endpoint.improvise = answer


def peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(folder: Path, url: str) -> None:
    began = time.perf_counter()
    options = {"model": "scripted", "base_url": url, "attempts": ATTEMPTS, "patience": 0}
    advance(folder / "tasks", folder / "run", options, open_pool=ScriptedPool)
    run = open_leaderboard(folder / "run")
    findings(run)
    seconds, command_mb, asked, count = time.perf_counter() - began, peak_mb(), run.spending.replies, len(run.entries)
    assert asked == ATTEMPTS * len(run.tasks) and all(part.winner for part in run.tasks.values())
    figures = {"replies": asked, "with tuned": count, "s": seconds, "ms a reply": 1e3 * seconds / asked}
    print(json.dumps(figures | {"peak MB": command_mb, "file MB": (folder / "run/run.sqlite").stat().st_size / 2**20}))


def measure_opening(folder: Path) -> None:
    """What the Python API returns holds every prompt, reply and kernel."""
    kernelkiln.open_run(folder / "run")
    print(json.dumps({"MB to open it whole": peak_mb()}))


def in_new_process(*arguments: str) -> dict[str, float]:
    return json.loads(subprocess.check_output([sys.executable, __file__, *arguments]))


def main() -> None:
    rows = []
    with FakeEndpoint().serving() as endpoint:
        serve(endpoint)
        for size in SIZES:
            with tempfile.TemporaryDirectory(dir=next(iter(sys.argv[1:]), None)) as folder:
                tasks = {f"task{n}": f"x.{OPERATIONS[n % len(OPERATIONS)]} + {n}" for n in range(size)}
                write_tasks(Path(folder, "tasks"), **tasks)
                found = in_new_process("--run", folder, endpoint.url) | in_new_process("--open", folder)
            rows.append(
                {"tasks": str(size), **{name: f"{value:.1f}".removesuffix(".0") for name, value in found.items()}}
            )
    print(f"{os.cpu_count()} cores\n{table(rows)}")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--run", folder, url]:
            measure(Path(folder), url)
        case ["--open", folder]:
            measure_opening(Path(folder))
        case _:
            main()
