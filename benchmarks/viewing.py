"""How long the views of a run of 10,000 attempts take, spread over 250 tasks and all in one. Needs no GPU.

The attempts are those of runs/h200-training over and over, so prompts, replies, code and verdicts have their real size.
Their times are made up, and a third are refusals. A command's time is a whole new process, and a page's is from the
request until Chromium has laid it out. Each is the median of five, with the file in the system's cache.
"""

import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from browsers import open_browser
from playwright.sync_api import Browser
from samples import TRAINING_RUN
from staged_runs import SANITIZED, refused, staged

from kernelkiln import Verdict, open_run
from kernelkiln.runs.views.terminal import table

ATTEMPTS, LAYOUTS, REPEATS = 10_000, (250, 1), 5
SHOW = [sys.executable, "-m", "kernelkiln", "show"]
# An installed package has its bytecode.
AS_INSTALLED = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
FAULTS = (
    ("compile_error", 'kernel.cu({0}): error: identifier "v{0}" is undefined\n' + "      v = load(p + i);\n" * 20),
    ("incorrect", "At shape ragged: The output is wrong in {0} of 12301099 values, from index [3, {0}] to [9, 9]."),
    ("crashed", "At shape large: CUDA error: an illegal memory access was encountered"),
)


def slowed(verdict: Verdict, factor: float) -> Verdict:
    def result(found):
        samples = tuple(round(factor * sample, 3) for sample in found.timing.samples_us)
        return found.model_copy(update={"timing": found.timing.model_copy(update={"samples_us": samples})})

    changed = {"results": tuple(map(result, verdict.results)), "confirmed_in": None, "sanitizer": None}
    return verdict.model_copy(update=changed)


def write(folder: Path, tasks: int) -> None:
    real, chance = open_run(TRAINING_RUN), random.Random(0)
    part = real.task("softmax")
    models = [attempt for attempt in part.attempts if attempt.origin == "model"]
    with staged(folder, real.environment) as builder, builder.store.transaction():
        for name in (f"task{n}" for n in range(tasks)):
            builder.store.put_task(part.task.model_copy(update={"name": name}), part.facts)
            earlier, best = [], chance.uniform(0.6, 1.2)
            for place in range(count := ATTEMPTS // tasks):
                like = chance.choice(models)
                verdict = slowed(like.verdict, best * chance.uniform(1.1, 3))
                if place == count // 2:
                    verdict = slowed(like.verdict, best).model_copy(update={"confirmed_in": 1, "sanitizer": SANITIZED})
                elif chance.random() < 1 / 3:
                    status, reason = chance.choice(FAULTS)
                    verdict = refused(status, reason.format(chance.randrange(999)), environment=real.environment)
                parent = chance.choice(earlier[-10:]) if earlier and chance.random() < 0.8 else None
                texts = {column: getattr(like, column) for column in ("idea", "prompt", "reply", "kernel")}
                earlier.append(builder.attempt(name, verdict, parent=parent, **texts))


def seconds(action: Callable[[], object], repeats: int = REPEATS) -> str:
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        action()
        times.append(time.perf_counter() - began)
    return f"{statistics.median(times):.2f} s"


def page_seconds(browser: Browser, address: str, title: str) -> str:
    page = browser.new_page()

    def load() -> None:
        page.goto("about:blank")
        page.goto(address)
        page.wait_for_function(
            "title => document.querySelector('h1').textContent.includes(title) && document.body.offsetHeight", arg=title
        )

    found = seconds(load)
    page.close()
    return found


def measure(browser: Browser, run: Path, tasks: int) -> dict[str, str]:
    def show(*arguments: object) -> None:
        subprocess.run([*SHOW, run, *map(str, arguments)], check=True, env=AS_INSTALLED, stdout=subprocess.DEVNULL)

    winner, file = ATTEMPTS // tasks // 2 + 1, run / "page.html"
    views = {"overview": "Overview", "task-task0": "task0", f"attempt-{winner}": f"#{winner}"}
    names = dict(zip(views, ("overview", "task", "kernel"), strict=True))
    found = {"run file": f"{(run / 'run.sqlite').stat().st_size / 2**20:.0f} MB"}
    commands = {"": [], "TASK": ["task0"], "ATTEMPT": [winner], "--csv": ["--csv"], "--json": ["--json"]}
    for name, arguments in (commands | {"--against RUN": ["--against", run]}).items():
        found[f"show RUN {name}"] = seconds(lambda arguments=arguments: show(*arguments))
    with subprocess.Popen([*SHOW, run, "--serve"], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        try:
            address = server.stdout.readline().decode().strip()
            for key, title in views.items():
                found[f"served {names[key]}"] = page_seconds(browser, f"{address}#{key}", title)
        finally:
            server.terminate()
    found["writing the HTML file"] = seconds(lambda: show("--html", file), repeats=1)
    found["HTML file"] = f"{file.stat().st_size / 2**20:.1f} MB"
    for key, title in views.items():
        found[f"opening it at the {names[key]}"] = page_seconds(browser, f"{file.as_uri()}#{key}", title)
    return found


def main() -> None:
    columns = {}
    with open_browser() as browser:
        for tasks in LAYOUTS:
            with tempfile.TemporaryDirectory() as folder:
                write(Path(folder), tasks)
                columns[f"{tasks} x {ATTEMPTS // tasks}"] = measure(browser, Path(folder), tasks)
    names = next(iter(columns.values()))
    rows = [{"tasks x attempts": name, **{head: found[name] for head, found in columns.items()}} for name in names]
    print(f"{os.cpu_count()} cores\n{table(rows)}")


if __name__ == "__main__":
    main()
