"""Exports a run's winners for the whole model's judge, and orders them by the time that they promise to save."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from kernelkiln.exporter.package import NothingToExport, export
from kernelkiln.records import SwapVerdict
from kernelkiln.runs.run import Run

PACKAGE = "kernelkiln_swaps"


class SwapOffer(NamedTuple):
    region: str
    attempt: int
    operation: str
    """The name of its module in the package."""
    kernel_us: float
    saving_us: float
    overlaps: tuple[str, ...]


def export_offers(run: Run, folder: Path, progress: Callable[[str], None]) -> tuple[list[SwapOffer], list[SwapVerdict]]:
    """Writes the package PACKAGE in `folder`. Gives its swaps, and a verdict for each region that has none."""
    assert run.workload
    offers, left_out = [], []
    try:
        written = export(run, folder, test=False, progress=progress, offers_all_swaps=True)
        modules, skipped = written.modules, written.skipped
    except NothingToExport as nothing:
        modules, skipped = {}, nothing.skipped
    for name in run.workload.profile.searched:
        winner = run.tasks[name].winner
        if winner and winner.verdict and name in modules:
            results = winner.verdict.results
            kernel_us = sum(result.weight * result.timing.median_us for result in results)
            saving_us = sum(result.weight * min(result.baselines_us.values()) for result in results) - kernel_us
            operation, overlaps = modules[name].rpartition(".")[2], run.workload.profile.region(name).overlaps
            offers.append(SwapOffer(name, winner.id, operation, kernel_us, saving_us, overlaps))
        else:
            reason = (run.tasks[name].error or skipped[name]).rstrip(".")
            left_out.append(SwapVerdict(region=name, attempt=run.winners.get(name), kept=False, reason=reason))
    return sorted(offers, key=lambda offer: -offer.saving_us), left_out
