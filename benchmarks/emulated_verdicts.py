"""How long an emulated verdict takes, for each kernel of runs/h200 and for a whole `eval` command.

The GPU is hidden, if there is one, and nothing is cached.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

from kernelkiln import open_run
from kernelkiln.evaluator import Evaluator
from kernelkiln.tasks.finder import BUILTIN

RUN = Path(__file__).parent.parent / "runs/h200"


def verdicts() -> None:
    seconds, emulated = [], 0
    with Evaluator() as evaluator:
        for part in open_run(RUN).tasks.values():
            facts = evaluator.inspect(part.task)
            for attempt in part.attempts:
                began = time.perf_counter()
                verdict = evaluator.evaluate(part.task, facts, attempt.kernel, 60)
                seconds.append(time.perf_counter() - began)
                emulated += verdict.emulated
                if verdict.refused or verdict.advice:
                    sys.exit(f"Attempt {attempt.id} passed on a GPU, but: {verdict.reason} {verdict.advice}")
    print(
        f"{len(seconds)} kernels, {emulated} emulated: "
        f"median {statistics.median(seconds):.1f} s, most {max(seconds):.1f} s"
    )


def commands() -> None:
    for name in tomllib.loads(Path(__file__).with_name("sixteen.toml").read_text())["tasks"]:
        (seed,) = (BUILTIN / name / "seeds").iterdir()
        began = time.perf_counter()
        subprocess.run([sys.executable, "-m", "kernelkiln", "eval", name, seed], check=True, capture_output=True)
        print(f"eval {name}, in a new process: {time.perf_counter() - began:.1f} s")


if __name__ == "__main__":
    for measure in (verdicts, commands):
        with tempfile.TemporaryDirectory() as cache:
            os.environ.update(KERNELKILN_CACHE=cache, CUDA_VISIBLE_DEVICES="")
            measure()
