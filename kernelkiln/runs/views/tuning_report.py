"""Shows what `eval --tune` found, as text and as JSON."""

import difflib
from typing import Any

from kernelkiln.records import LAUNCHER_FILE, Kernel, Verdict
from kernelkiln.records.tuned import TunedKernel, TunedVerdict
from kernelkiln.runs.views.formatting import Row, figure, memory, span
from kernelkiln.runs.views.json_report import verdict_data
from kernelkiln.runs.views.terminal import filled, table, verdict_text


def tuned_data(tuned: TunedKernel) -> dict[str, Any]:
    return {
        **tuned.model_dump(mode="json", include={"outcome", "reason", "gain", "folder"}),
        "verdict": tuned.verdict and verdict_data(tuned.verdict),
        "files": tuned.kernel and tuned.kernel.files,
    }


def tuned_text(before: TunedVerdict, given: Kernel) -> str:
    """Describes the outcome, to follow the text of the verdict on the kernel as it was given."""
    tuned, after = before.tuned, before.tuned.verdict
    sections = [f"After tuning\n{verdict_text(after)}"] if after and tuned.outcome != "no_gain" else []
    if after and tuned.gain:
        sections.append(f"Before and after\n{table(filled(_rows(before, after)))}")
    lines = [f"Tuning: {tuned.outcome.replace('_', ' ')}. {tuned.reason}"]
    if tuned.folder:
        lines.append(f"Wrote the tuned kernel to {tuned.folder}.")
    elif tuned.kernel:
        old, new = (kernel.files[LAUNCHER_FILE].splitlines() for kernel in (given, tuned.kernel))
        lines.append(
            f"Nothing was written. --out DIR keeps the tuned kernel, which has these changes to {LAUNCHER_FILE}:"
        )
        lines += difflib.unified_diff(old, new, LAUNCHER_FILE, LAUNCHER_FILE, n=1, lineterm="")
    return "\n\n".join([*sections, "\n".join(lines)])


def _rows(before: Verdict, after: Verdict) -> list[Row]:
    chosen = before.tuning.chosen if before.tuning else {}
    changes_memory = before.peak_bytes != after.peak_bytes
    return [
        {
            "shape": old.shape,
            "µs before": figure(old.timing.median_us),
            "interval before": span(old.timing.interval_us),
            "µs after": figure(new.timing.median_us),
            "interval after": span(new.timing.interval_us),
            "gain": figure(old.timing.median_us / new.timing.median_us, "x"),
            "peak before": memory(old.timing.peak_bytes) if changes_memory else "",
            "peak after": memory(new.timing.peak_bytes) if changes_memory else "",
            "chosen": chosen.get(old.shape, ""),
        }
        for old, new in zip(before.results, after.results, strict=True)
    ]
