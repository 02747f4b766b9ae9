"""Whether the KernelBench column agrees with KernelBench's own evaluator, kernel by kernel. Needs a GPU.

    python benchmarks/against_kernelbench.py CHECKOUT PAIRS.tsv

CHECKOUT is KernelBench's repository. PAIRS.tsv is as for `eval --list`, and names single files. Its evaluator runs
them with no sandbox, so give only kernels that you trust. The status is 1 if the two differ on any outcome.
"""

import json
import os
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

from kernelkiln.evaluator.pairs import judge_pairs
from kernelkiln.records import DEFAULT_TIMEOUT, Score
from kernelkiln.runs.tables import figure
from kernelkiln.runs.terminal import table
from kernelkiln.tasks.kernel_reader import read_kernel, read_pairs

# As its scripts call it.
TRIALS = {"num_correct_trials": 5, "num_perf_trials": 100, "measure_performance": True}
SECONDS, BUILD_SECONDS = 180, 600
# It imports these to reach models, which is not done here.
UNUSED = ("dotenv", "litellm", "openai", "requests", "tqdm")
FAILED = Score(compiled=False, correct=False, reason="Its evaluator gave no result.")


def evaluate(checkout: Path, task: Path, kernel: Path, precision: str = "fp32") -> Score:
    import torch

    sys.path.insert(0, str(checkout / "src"))
    with mock.patch.dict(sys.modules, {name: mock.MagicMock() for name in UNUSED}):
        from kernelbench import eval as theirs
        from kernelbench import timing

        device = torch.device("cuda:0")
        common = {"device": device, "precision": theirs.get_torch_dtype_from_string(precision)}
        # Before the sample is loaded, as its baseline comes from another script.
        eager = timing.measure_ref_program_time(task.name, task.read_text(), **common)
        backend = "triton" if read_kernel(kernel).language == "triton" else "cuda"
        found = theirs.eval_kernel_against_ref(
            task.read_text(), kernel.read_text(), backend=backend, **TRIALS, **common
        )
    if not found:
        return FAILED
    times = {"time_us": 1e3 * found.runtime, "eager_us": eager and 1e3 * eager["mean"]} if found.runtime > 0 else {}
    return Score(compiled=found.compiled, correct=found.correctness, reason=str(found.metadata), **times)


def in_new_process(folder: Path, seconds: float, *arguments: object) -> None:
    folder.mkdir(exist_ok=True)
    path = os.pathsep.join([os.environ["PATH"], sysconfig.get_path("scripts")])  # for ninja
    environment = os.environ | {"TORCH_EXTENSIONS_DIR": str(folder), "PATH": path}
    command = ["timeout", "--signal=KILL", str(seconds), sys.executable, *map(str, arguments)]
    subprocess.run(command, env=environment, cwd=folder, capture_output=True)


def their_scores(checkout: Path, pairs: list[tuple[Path, Path]], top: Path) -> list[Score]:
    """The builds go side by side, and the scoring one at a time."""
    folders = [top / str(number) for number in range(len(pairs))]
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        list(threads.map(lambda folder, pair: in_new_process(folder, BUILD_SECONDS, pair[1]), folders, pairs))
    scores = []
    for folder, pair in zip(folders, pairs, strict=True):
        in_new_process(folder, SECONDS, Path(__file__).resolve(), "--theirs", checkout, *pair, file := folder / "score")
        scores.append(Score(**json.loads(file.read_text())) if file.exists() else FAILED)
    return scores


def outcome(score: Score) -> str:
    return "correct" if score.correct else "not correct" if score.compiled else "not compiled"


def main(checkout: Path, listed: Path) -> int:
    pairs = [(task.resolve(), kernel.resolve()) for task, kernel in read_pairs(listed)]
    judged = list(judge_pairs(pairs, DEFAULT_TIMEOUT, None, scores=True))
    if not any(score for _, score in judged):
        sys.exit("Nothing was scored: this needs a GPU.")
    with tempfile.TemporaryDirectory() as top:
        scores = their_scores(checkout.resolve(), pairs, Path(top))
    rows, differing = [], []
    for (_, kernel), (verdict, ours), theirs in zip(pairs, judged, scores, strict=True):
        ours = ours or FAILED
        speeds = {"their speedup": figure(theirs.speedup, "x"), "our column's": figure(ours.speedup, "x")}
        rows.append(
            {"kernel": kernel.stem, "theirs": outcome(theirs), "our column": outcome(ours)}
            | speeds
            | {"the judge": verdict.status}
        )
        if outcome(ours) != outcome(theirs):
            differing.append(f"{kernel.stem}\n  theirs: {theirs.reason}\n  ours: {ours.reason}")
    print(table(rows), *differing, f"The outcomes agree on {len(rows) - len(differing)} of {len(rows)}.", sep="\n")
    return bool(differing)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--theirs", checkout, task, kernel, out]:
            Path(out).write_text(evaluate(Path(checkout), Path(task), Path(kernel)).model_dump_json())
        case [checkout, listed]:
            sys.exit(main(Path(checkout), Path(listed)))
        case _:
            sys.exit(__doc__)
