"""Whether the KernelBench column agrees with KernelBench's own evaluator, kernel by kernel. Needs a GPU.

    python benchmarks/against_kernelbench.py CHECKOUT PAIRS.tsv

CHECKOUT is KernelBench's repository. PAIRS.tsv is as for `eval --list`, and names single files. Its evaluator runs
them with no sandbox, so give only kernels that you trust. The status is 1 if the two differ on any outcome.

Its builds take about a minute each. They go side by side, unless TORCH_EXTENSIONS_DIR names a folder to keep them in.
"""

import multiprocessing
import os
import runpy
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

from kernelkiln.evaluator.api import judge_pairs
from kernelkiln.records import DEFAULT_TIMEOUT, Score
from kernelkiln.runs.views.formatting import figure
from kernelkiln.runs.views.terminal import table
from kernelkiln.tasks.kernel_reader import read_kernel, read_pairs

# This calls KernelBench's evaluator as its own scripts do.
TRIALS = {"num_correct_trials": 5, "num_perf_trials": 100, "measure_performance": True}
SECONDS, BUILD_SECONDS = 180, 600
# KernelBench imports these to reach models, which is not done here.
UNUSED = ("dotenv", "litellm", "openai", "requests", "tqdm")
BUILDS = "TORCH_EXTENSIONS_DIR"
PROCESSES = multiprocessing.get_context("forkserver")
FAILED = Score(compiled=False, correct=False, reason="Its evaluator gave no result.")


def evaluate(checkout: Path, task: Path, kernel: Path, precision: str = "fp32") -> Score:
    import torch

    sys.path.insert(0, str(checkout / "src"))
    with mock.patch.dict(sys.modules, {name: mock.MagicMock() for name in UNUSED}):
        from kernelbench import eval as theirs
        from kernelbench import timing

        device = torch.device("cuda:0")
        common = {"device": device, "precision": theirs.get_torch_dtype_from_string(precision)}
        # The baseline is timed before the sample loads, since KernelBench has another script for it.
        eager = timing.measure_ref_program_time(task.name, task.read_text(), **common)
        backend = "triton" if read_kernel(kernel).language == "triton" else "cuda"
        found = theirs.eval_kernel_against_ref(
            task.read_text(), kernel.read_text(), backend=backend, **TRIALS, **common
        )
    if not found:
        return FAILED
    times = {"time_us": 1e3 * found.runtime, "eager_us": eager and 1e3 * eager["mean"]} if found.runtime > 0 else {}
    return Score(compiled=found.compiled, correct=found.correctness, reason=str(found.metadata), **times)


def save_score(checkout: Path, task: Path, kernel: Path, file: Path) -> None:
    file.write_text(evaluate(checkout, task, kernel).model_dump_json())


def work_in(folder: Path, work: Callable[..., object], *arguments: object) -> None:
    os.environ.setdefault(BUILDS, str(folder))
    os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")  # for ninja
    os.chdir(folder)
    with Path("output").open("w") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    work(*arguments)


def in_new_process(folder: Path, seconds: float, work: Callable[..., object], *arguments: object) -> None:
    folder.mkdir(exist_ok=True)
    (process := PROCESSES.Process(target=work_in, args=(folder, work, *arguments))).start()
    process.join(seconds)
    process.kill()
    process.join()


def build_all(kernels: list[Path], folders: list[Path]) -> None:
    def build(kernel: Path, folder: Path) -> None:
        in_new_process(folder, BUILD_SECONDS, runpy.run_path, str(kernel))

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        list(threads.map(build, kernels, folders))


def their_score(checkout: Path, task: Path, kernel: Path, folder: Path) -> Score:
    in_new_process(folder, SECONDS, save_score, checkout, task, kernel, file := folder / "score")
    return Score.model_validate_json(file.read_text()) if file.exists() else FAILED


def outcome(score: Score) -> str:
    return "correct" if score.correct else "not correct" if score.compiled else "not compiled"


def main(checkout: Path, listed: Path, top: Path) -> int:
    pairs = [(task.resolve(), kernel.resolve()) for task, kernel in read_pairs(listed)]
    folders = [top / str(number) for number in range(len(pairs))]
    PROCESSES.set_forkserver_preload(["torch"])
    if BUILDS not in os.environ:
        build_all([kernel for _, kernel in pairs], folders)
    rows, differing = [], []
    judged = judge_pairs(pairs, DEFAULT_TIMEOUT, None, scores=True)
    for (task, kernel), folder, (verdict, ours) in zip(pairs, folders, judged, strict=True):
        if not ours:
            sys.exit(f"{kernel.name} was not scored, which takes a GPU and a task that runs. {verdict.reason}")
        theirs = their_score(checkout, task, kernel, folder)
        print(f"{kernel.stem}\n  theirs: {theirs}\n  ours: {ours}\n  the judge: {verdict.reason}", file=sys.stderr)
        rows.append(
            {"kernel": kernel.stem, "theirs": outcome(theirs), "our column": outcome(ours)}
            | {"their speedup": figure(theirs.speedup, "x"), "our column's": figure(ours.speedup, "x")}
            | {"the judge": verdict.status, "its speedup": figure(verdict.speedup, "x")}
        )
        differing += [kernel.stem] * (outcome(ours) != outcome(theirs))
    print(table(rows), f"The outcomes agree on {len(rows) - len(differing)} of {len(rows)}.", sep="\n")
    if differing:
        print(f"They differ on {', '.join(differing)}.")
    return bool(differing)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]), Path(scratch)))
