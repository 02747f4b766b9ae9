"""How long a kernel takes from source to verdict, against stock load_inline. Needs a GPU and nvcc.

The native kernels are those of runs/h200, each compiled afresh on a task that is already prepared.
The stock side is a new process that builds one small kernel, checks it once and times it. --native leaves it out.
"""

import os
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import kernelkiln
from kernelkiln.evaluator import Evaluator
from kernelkiln.records import CUDA_FILE, LAUNCHER_FILE, Baselines, Kernel, Task, TaskFacts
from kernelkiln.runs.views.terminal import table

RUN = Path(__file__).parent.parent / "runs/h200"
TIMEOUT = 60
# They wait for other blocks with no bound, so they could hang a GPU.
UNBOUNDED = (4, 5)
SOFTMAX = Path(__file__).with_name("softmax_inline.py").read_text(encoding="utf-8")
# load_inline itself adds torch/extension.h to the C++ file. Most published kernels have it in the CUDA source too.
INLINE = {
    "extension.h in both files": SOFTMAX,
    "extension.h in the C++ file only": SOFTMAX.replace("#include <torch/extension.h>\n", ""),
}
STOCK_JUDGE = """
print(time.perf_counter() - began)
model, x = ModelNew(), torch.randn(16384, 4096, device="cuda")
assert torch.allclose(model(x), x.softmax(1), atol=1e-4)
for _ in range(100):
    model(x)
torch.cuda.synchronize()
"""


def verdict_seconds(evaluator: Evaluator, task: Task, facts: TaskFacts, kernel: Kernel, baselines: Baselines) -> float:
    """The run's stored baselines serve, since measuring them is no part of a verdict."""
    began = time.perf_counter()
    verdict = evaluator.evaluate(task, facts, kernel, TIMEOUT, baselines)
    assert verdict.status == "passed", verdict.reason
    return time.perf_counter() - began


def uncached(kernel: Kernel) -> Kernel:
    return Kernel(files=kernel.files | {CUDA_FILE: f"{kernel.files[CUDA_FILE]}\n// {secrets.token_hex()}\n"})


def stock_seconds(source: str) -> tuple[float, float]:
    """Of the build alone, and of the whole process."""
    with tempfile.TemporaryDirectory() as folder:
        script = f"import time, torch.utils.cpp_extension\nbegan = time.perf_counter()\n{source}{STOCK_JUDGE}"
        began = time.perf_counter()
        output = subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"TORCH_EXTENSIONS_DIR": folder}
        )
        return float(output.split()[-1]), time.perf_counter() - began


def main() -> None:
    run, native, rows = kernelkiln.open_run(RUN), [], []
    with Evaluator() as evaluator:
        if not evaluator.environment:
            sys.exit("This needs a GPU.")
        for name, part in run.tasks.items():
            task, facts = part.task, evaluator.inspect(part.task)
            evaluator.check(task, facts)
            kernels = [uncached(own.kernel) for own in part.attempts if own.kernel and own.id not in UNBOUNDED]
            seconds = [verdict_seconds(evaluator, task, facts, kernel, part.baselines) for kernel in kernels]
            native += seconds
            figures = {"median s": statistics.median(seconds), "least s": min(seconds), "most s": max(seconds)}
            rows.append({"task": name, "kernels": str(len(seconds)), **{k: f"{v:.2f}" for k, v in figures.items()}})
        median = statistics.median(native)
        print(
            f"{evaluator.environment}, {os.cpu_count()} cores\n{table(rows)}\nNative median: {median:.2f} s\n",
            flush=True,
        )
        if "--native" in sys.argv:
            return

        softmax, baselines = run.task("softmax").task, run.task("softmax").baselines
        facts = evaluator.inspect(softmax)
        evaluator.check(softmax, facts)
        rows = []
        # Side by side, to save minutes: each build takes two cores at most.
        with ThreadPoolExecutor() as threads:
            stock = {name: threads.submit(stock_seconds, source) for name, source in INLINE.items()}
            fresh = Kernel(
                form="module", files={LAUNCHER_FILE: SOFTMAX.replace("inline_softmax", f"m{secrets.token_hex(4)}")}
            )
            ours = verdict_seconds(evaluator, softmax, facts, fresh, baselines)
        for name, future in stock.items():
            build, whole = future.result()
            ratios = {
                "over a native verdict": f"{whole / median:.1f}x",
                "build over our verdict on it": f"{build / ours:.1f}x",
            }
            rows.append({"stock load_inline": name, "build s": f"{build:.1f}", "process s": f"{whole:.1f}", **ratios})
        print(f"{table(rows)}\nOur build and verdict of the first: {ours:.1f} s")


if __name__ == "__main__":
    main()
