"""The caller's handle to one variant of a model, which is a baseline or one with kernels, and how two are timed."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kernelkiln.evaluator.workers.untrusted import UntrustedWorker
from kernelkiln.records import CompileMode, PairedTimes
from kernelkiln.workloads.interfaces import SwapCounts
from kernelkiln.workloads.judging.swap_offers import SwapOffer
from kernelkiln.workloads.session import MODEL_SECONDS, WorkloadSession

# With 21 rounds, a variant must win 16 for the 95% interval of its speedup to lie above 1.
ROUNDS = 21
# A smaller gain is within what differs between two processes.
MIN_SPEEDUP = 1.005


class VariantSetup(NamedTuple):
    device: str
    entry_points: Sequence[str]
    calls: Path
    """The folder of recorded calls."""
    package: Path


class Variant:
    """The model in a confined worker of its own. Its `results` are those of the recorded calls."""

    def __init__(self, session: WorkloadSession, mode: CompileMode, offers: Sequence[SwapOffer] = ()) -> None:
        self.mode, self.offers, self._session = mode, offers, session
        self._worker = session.start_variant(has_kernels=bool(offers))
        self._untrusted = UntrustedWorker(self._worker, MODEL_SECONDS)
        self.results, self.run_seconds = self._worker.scratch / "results.safetensors", float(MODEL_SECONDS)
        self.counts, self.setup_seconds = SwapCounts(by_phase={}, total={}, why_no_kernel={}), 0.0

    def prepare(self, setup: VariantSetup, seconds: float) -> None:
        """Compiles the model, makes the recorded calls, and warms the workload up."""
        began, worker = time.monotonic(), self._untrusted.api
        self._untrusted.allow(seconds)
        worker.use_compile_cache(self._session.compile_cache, is_writable=not self.offers)
        worker.load(self._session.snapshot, setup.device, list(setup.entry_points), self.mode)
        if self.offers:
            worker.swap_in(setup.package, [offer.operation for offer in reversed(self.offers)])
        worker.replay(setup.calls, self.results)
        self.counts, self.setup_seconds = worker.warm_up(), time.monotonic() - began

    def try_confined(self, device: str) -> None:
        """Raises Fault if the workload does not run confined."""
        self._untrusted.api.load(self._session.snapshot, device, [], self.mode)
        self._untrusted.api.run_uncompiled()

    def time_us(self) -> float:
        """Times a run from this process, whose clock no kernel's code can reach."""
        self._untrusted.allow(self.run_seconds)
        began = time.perf_counter()
        self._untrusted.api.run()
        return (time.perf_counter() - began) * 1e6

    def close(self) -> None:
        self._worker.close()


def interleaved(before: Variant, after: Variant) -> PairedTimes:
    times: dict[Variant, list[float]] = {before: [], after: []}
    for number in range(ROUNDS):
        for variant in (after, before) if number % 2 else (before, after):
            times[variant].append(variant.time_us())
    return PairedTimes(before_us=tuple(times[before]), after_us=tuple(times[after]))


def is_faster(times: PairedTimes) -> bool:
    return times.interval.low > 1 and times.speedup >= MIN_SPEEDUP
