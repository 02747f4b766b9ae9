"""Words a verdict for the model."""

import re

from kernelkiln.records import CUDA_FILE, Attempt, Baselines, Kernel, Verdict

MAX_LEDGER_REASON = 160
MAX_DIAGNOSED_SHAPES = 3
SHORT_REASON = 1000
MOSTLY_OWN = 0.95
LANGUAGE_NAMES = {"cuda": "plain CUDA", "tile": "CUDA Tile C++", "load_inline": "load_inline", "triton": "Triton"}
HEADLINES = {
    "compile_error": "It does not compile:",
    "incorrect": "Its result is wrong:",
    "rejected": "It broke a rule:",
    "crashed": "It failed while running:",
    "timeout": "It ran out of time:",
}


def fenced(text: str, language: str = "") -> str:
    """The fence is longer than any inside the text, so the text cannot end it."""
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
        return f"{HEADLINES[verdict.status]}\n\n{fenced(verdict.reason[:SHORT_REASON] if short else verdict.reason)}"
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
    heads = ["shape", "weight", "this code, µs", "fastest PyTorch, µs", "speedup", "floor, µs", "share of floor speed"]
    shares = [result.timing.own_share for result in verdict.results if result.timing.own_share is not None]
    own = f" Its own kernels do {min(shares):.0%} of the GPU's work." if shares and min(shares) < MOSTLY_OWN else ""
    if verdict.lacks:
        own = f" It has no {verdict.lacks} of its own, so PyTorch did that pass for it. Write one."
    parts = [f"It is right at every shape, and scores {verdict.speedup:.3f}x.{own}", _table(heads, rows)]
    if not short:
        heaviest = sorted(verdict.results, key=lambda result: -result.weight)[:MAX_DIAGNOSED_SHAPES]
        diagnoses = verdict.diagnoses
        shapes = [result.shape for result in heaviest if result.shape in diagnoses]
        parts += ["\n- ".join([f"At shape {shape}:", *diagnoses[shape]]) for shape in shapes]
        parts += [f"Tuning {verdict.tuning}"] if verdict.tuning else []
    return "\n\n".join(parts)


def baseline_table(baselines: Baselines) -> str:
    rows = [
        [
            name,
            ", ".join(f"{kind} {timing.median_us:.2f}" for kind, timing in shape.timings.items()),
            f"{shape.floor_us:.2f}",
        ]
        for name, shape in baselines.shapes.items()
    ]
    return _table(["shape", "PyTorch baselines, µs (tuned is autotuned torch.compile)", "floor, µs"], rows)


def ledger_line(attempt: Attempt) -> str:
    verdict = attempt.verdict
    if attempt.same_as:
        outcome = "the same code as an earlier attempt, so a wasted reply"
    elif verdict and verdict.results:
        shown = verdict.results[:MAX_DIAGNOSED_SHAPES]
        times = ", ".join(f"{result.shape} {result.timing.median_us:.2f} µs" for result in shown)
        outcome = f"scores {verdict.speedup:.3f}x ({times})"
    elif attempt.advice:
        outcome = f"not yet run on a GPU; doubtful: {' '.join(attempt.advice[0].split())[:MAX_LEDGER_REASON]}"
    elif attempt.waiting:
        outcome = "not yet run on a GPU" + "; right where a CPU could emulate it" * attempt.emulated
    else:
        outcome = f"{attempt.status}: {' '.join(attempt.reason.split())[:MAX_LEDGER_REASON]}"
    idea = f'the seed kernel "{attempt.idea}"' if attempt.origin == "seed" else attempt.idea or "no idea stated"
    parent = f", from {attempt.parent}" if attempt.parent else ""
    parent += f" and {attempt.other_parent}" if attempt.other_parent else ""
    if attempt.prompt and attempt.language != attempt.prompt.language:
        written, asked = LANGUAGE_NAMES[attempt.language], LANGUAGE_NAMES[attempt.prompt.language]
        outcome += f" [it is in {written}, and {asked} was asked for]"
    return f"Attempt {attempt.id}{parent}: {idea} => {outcome}"


def _table(heads: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (heads, ["---"] * len(heads), *rows))
