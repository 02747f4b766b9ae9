"""Writes verdicts, baselines and earlier attempts as text for a prompt. The templates call these by name."""

import re

from kernelkiln.records import CUDA_FILE, Attempt, Baselines, Kernel, Verdict

MAX_LEDGER_REASON = 160
MAX_DIAGNOSED_SHAPES = 3
MAX_SHORT_REASON = 1000
MIN_OWN_SHARE = 0.95  # Below this, the model is told what share of the GPU's work its own kernels do.
LANGUAGE_NAMES = {"cuda": "plain CUDA", "tile": "CUDA Tile C++", "load_inline": "load_inline", "triton": "Triton"}
HEADLINES = {
    "compile_error": "It does not compile:",
    "incorrect": "Its result is wrong:",
    "rejected": "It broke a rule:",
    "crashed": "It failed while running:",
    "timeout": "It ran out of time:",
}


def fenced(text: str, language: str = "") -> str:
    """Wraps text in a Markdown fence that is longer than any inside it, so that the text cannot end the block."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def files(kernel: Kernel) -> str:
    return "\n\n".join(
        f"{name}\n{fenced(text, 'cuda' if name == CUDA_FILE else 'python')}" for name, text in kernel.files.items()
    )


def feedback(verdict: Verdict, short: bool = False) -> str:
    if verdict.advice:
        return f"No GPU has run it yet. Emulation on a CPU found what may be a fault:\n\n{fenced(verdict.advice[0])}"
    if verdict.status != "passed":
        reason = verdict.reason[:MAX_SHORT_REASON] if short else verdict.reason
        return f"{HEADLINES[verdict.status]}\n\n{fenced(reason)}"
    rows = [
        [
            result.shape,
            f"{result.weight:g}",
            f"{result.timing.median_us:.2f}",
            f"{min(result.baselines_us.values()):.2f}",
            f"{result.speedup:.2f}x",
            f"{result.floor_us:.2f}",
            f"{result.share_of_limit:.0%}",
        ]
        for result in verdict.results
    ]
    header = ["shape", "weight", "this code, µs", "fastest PyTorch, µs", "speedup", "floor, µs", "share of floor speed"]
    shares = [result.timing.own_share for result in verdict.results if result.timing.own_share is not None]
    own = f" Its own kernels do {min(shares):.0%} of the GPU's work." if shares and min(shares) < MIN_OWN_SHARE else ""
    if verdict.lacks:
        own = f" It has no {verdict.lacks} of its own, so PyTorch did that pass for it. Write one."
    if all(result.timing.peak_bytes is not None and result.baselines_peak_bytes for result in verdict.results):
        header += ["peak MiB", "leanest PyTorch's peak MiB"]
        for row, result in zip(rows, verdict.results, strict=True):
            row += [_mebibytes(result.timing.peak_bytes or 0), _mebibytes(min(result.baselines_peak_bytes.values()))]
    parts = [f"It is right at every shape, and scores {verdict.speedup:.3f}x.{own}", _table(header, rows)]
    if not short:
        heaviest = sorted(verdict.results, key=lambda result: -result.weight)[:MAX_DIAGNOSED_SHAPES]
        diagnoses = verdict.diagnoses
        shapes = [result.shape for result in heaviest if result.shape in diagnoses]
        parts += ["\n- ".join([f"At shape {shape}:", *diagnoses[shape]]) for shape in shapes]
        parts += [f"Tuning {verdict.tuning}"] if verdict.tuning else []
    return "\n\n".join(parts)


def baseline_table(baselines: Baselines) -> str:
    rows = []
    for name, shape in baselines.shapes.items():
        times = ", ".join(f"{kind} {timing.median_us:.2f}" for kind, timing in shape.timings.items())
        rows.append([name, times, f"{shape.floor_us:.2f}"])
    return _table(["shape", "PyTorch baselines, µs (tuned is autotuned torch.compile)", "floor, µs"], rows)


def ledger_line(attempt: Attempt) -> str:
    """Summarises an attempt in one line, for the prompt's list of earlier attempts."""
    verdict = attempt.verdict
    if attempt.same_as:
        outcome = "the same code as an earlier attempt, so a wasted reply"
    elif verdict and verdict.results:
        shown = verdict.results[:MAX_DIAGNOSED_SHAPES]
        times = ", ".join(f"{result.shape} {result.timing.median_us:.2f} µs" for result in shown)
        outcome = f"scores {verdict.speedup:.3f}x ({times})"
        if attempt.prefer == "memory" and verdict.peak_bytes is not None:
            outcome = f"peaks at {_mebibytes(verdict.peak_bytes)} MiB, and in speed {outcome}"
    elif attempt.advice:
        outcome = f"not yet run on a GPU; doubtful: {' '.join(attempt.advice[0].split())[:MAX_LEDGER_REASON]}"
    elif attempt.waiting:
        outcome = "not yet run on a GPU" + ("; right where a CPU could emulate it" if attempt.emulated else "")
    else:
        outcome = f"{attempt.status}: {' '.join(attempt.reason.split())[:MAX_LEDGER_REASON]}"
    idea = f'the seed kernel "{attempt.idea}"' if attempt.origin == "seed" else attempt.idea or "no idea stated"
    parent = f", from {attempt.parent}" if attempt.parent else ""
    parent += f" and {attempt.other_parent}" if attempt.other_parent else ""
    if attempt.prompt and attempt.language != attempt.prompt.language:
        written, asked = LANGUAGE_NAMES[attempt.language], LANGUAGE_NAMES[attempt.prompt.language]
        outcome += f" [it is in {written}, and {asked} was asked for]"
    return f"Attempt {attempt.id}{parent}: {idea} => {outcome}"


def _mebibytes(size: int) -> str:
    return f"{size / 2**20:.1f}"


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))
