"""Decides which winners stay in the model: those that keep its results accurate and make its whole run faster."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import get_args

from kernelkiln.evaluator.faults import Fault
from kernelkiln.evaluator.workers.untrusted import UntrustedWorker
from kernelkiln.records import CompileMode, Environment, ModelVerdict, PairedTimes, SwapVerdict
from kernelkiln.workloads.interfaces import OwnCodeApi, SwapCounts
from kernelkiln.workloads.judging.swap_offers import SwapOffer
from kernelkiln.workloads.session import MODEL_SECONDS, WorkloadSession

COMPILED_BASELINES = get_args(CompileMode)[1:]
# With 21 rounds, a variant must win 16 for the 95% interval of its speedup to lie above 1.
ROUNDS = 21
# A smaller gain is within what differs between two processes.
MIN_SPEEDUP = 1.005
# A variant with kernels may take this many times its baseline's time, plus a minute, before it is ended.
TIME_FACTOR, SPARE_SECONDS = 10, 60


class Variant:
    """The model in a confined worker of its own, compiled and warm. Its `results` are those of the recorded calls."""

    def __init__(self, session: WorkloadSession, mode: CompileMode, offers: Sequence[SwapOffer] = ()) -> None:
        self.mode, self.offers, self._session = mode, offers, session
        self._worker, self.counts = session.start_variant(), SwapCounts(by_phase={}, total={}, why_no_kernel={})
        self._untrusted = UntrustedWorker(self._worker, MODEL_SECONDS)
        self.results, self.run_seconds = self._worker.scratch / "results.safetensors", float(MODEL_SECONDS)

    def replay(self, device: str, entry_points: Sequence[str], calls: Path, package: Path, seconds: float) -> None:
        self._untrusted.allow(seconds)
        self._untrusted.api.load(self._session.snapshot, device, list(entry_points), self.mode)
        if self.offers:
            self._untrusted.api.swap_in(package, [offer.operation for offer in reversed(self.offers)])
        self._untrusted.api.replay(calls, self.results)

    def try_confined(self, device: str) -> None:
        """Raises Fault if the workload does not run confined."""
        self._untrusted.api.load(self._session.snapshot, device, [], self.mode)
        self._untrusted.api.run()

    def warm_up(self) -> None:
        self.counts = self._untrusted.api.warm_up()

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


class ModelJudge:
    """At most three copies of the model exist at a time: the baseline, the best so far, and the one on trial."""

    def __init__(
        self,
        session: WorkloadSession,
        referee: OwnCodeApi,
        device: str,
        entry_points: Sequence[str],
        package: Path,
        progress: Callable[[str], None],
    ) -> None:
        self._session, self._referee, self._device, self._progress = session, referee, device, progress
        self._entry_points, self._package, self._calls = entry_points, package, session.shared / "calls"
        self._setup_seconds, self._run_seconds = 0.0, 0.0
        self._notes: list[str] = []

    def verdict(
        self, environment: Environment, offers: Sequence[SwapOffer], left_out: Sequence[SwapVerdict]
    ) -> ModelVerdict:
        phases = self._referee.record_calls(self._session.snapshot, self._calls)
        self._notes += phases.notes
        with contextlib.ExitStack() as self._variants:
            baseline, baselines_us = self._best_baseline()
            best, swaps = baseline, dict[str, SwapVerdict]()
            for offer in offers:
                self._progress(f"Judging the whole model with {offer.region}")
                swaps[offer.region], challenger = self._try(offer, best)
                if challenger:
                    swaps |= _displaced(challenger, swaps)
                    if best is not baseline:
                        best.close()
                    best = challenger
            times = interleaved(baseline, best) if best is not baseline else None
        for offer in (offer for offer in best.offers if swaps[offer.region].kept):
            stands = times is not None and is_faster(times)
            changed = {} if stands else {"kept": False, "reason": "the gain did not hold when it was timed again"}
            replacements = best.counts.total.get(offer.operation, 0)
            swaps[offer.region] = swaps[offer.region].model_copy(update={"replacements": replacements, **changed})
        has_kept = any(swap.kept for swap in swaps.values())
        return ModelVerdict(
            environment=environment,
            baselines_us=baselines_us,
            baseline=baseline.mode,
            swaps=(*swaps.values(), *left_out),
            times=times if has_kept else None,
            replacements=_known_counts(best, phases.keys) if has_kept else {},
            notes=tuple(self._notes),
        )

    def _best_baseline(self) -> tuple[Variant, dict[CompileMode, float]]:
        """Times each mode against the best so far. A mode that fails is left out, unless it is eager."""
        best, times_us = self._baseline("eager"), dict[CompileMode, float]()
        times_us["eager"] = best.time_us()
        for mode in COMPILED_BASELINES:
            try:
                other = self._baseline(mode)
                times = interleaved(best, other)
            except Fault as fault:
                self._notes.append(f"The baseline {mode} is left out. {fault.reason}")
                continue
            times_us |= {best.mode: statistics.median(times.before_us), mode: statistics.median(times.after_us)}
            best, loser = (other, best) if times.speedup > 1 else (best, other)
            loser.close()
        self._run_seconds = times_us[best.mode] / 1e6
        return best, times_us

    def _baseline(self, mode: CompileMode) -> Variant:
        self._progress(f"Timing the whole model's baseline: {mode}")
        began = time.monotonic()
        with self._starting(Variant(self._session, mode), MODEL_SECONDS) as variant:
            self._referee.allow_errors_of(variant.results)
            variant.warm_up()
        self._setup_seconds = max(self._setup_seconds, time.monotonic() - began)
        return variant

    @contextlib.contextmanager
    def _starting(self, variant: Variant, seconds: float) -> Iterator[Variant]:
        self._variants.callback(variant.close)
        try:
            variant.replay(self._device, self._entry_points, self._calls, self._package, seconds)
            yield variant
        except Fault:
            variant.close()
            raise

    def _try(self, offer: SwapOffer, best: Variant) -> tuple[SwapVerdict, Variant | None]:
        """Gives the swap's verdict, and the variant with it if that is the new best."""
        challenger, times = Variant(self._session, best.mode, [*best.offers, offer]), None
        challenger.run_seconds = SPARE_SECONDS + TIME_FACTOR * self._run_seconds
        try:
            with self._starting(challenger, SPARE_SECONDS + TIME_FACTOR * self._setup_seconds):
                if not (reason := self._why_refused(challenger, offer)):
                    times = interleaved(best, challenger)
                    reason = None if is_faster(times) else "the whole model was no faster with it"
        except Fault as fault:
            reason = f"the model failed with it. {fault.reason}"
        if reason:
            challenger.close()
        verdict = SwapVerdict(
            region=offer.region,
            attempt=offer.attempt,
            kept=not reason,
            reason=reason or "the whole model is faster with it, and as accurate",
            replacements=challenger.counts.total.get(offer.operation, 0),
            kernel_us=offer.kernel_us,
            times=times,
        )
        return verdict, None if reason else challenger

    def _why_refused(self, challenger: Variant, offer: SwapOffer) -> str | None:
        if why := self._referee.why_inaccurate(challenger.results):
            return f"the model is less accurate with it: {why}"
        challenger.warm_up()
        if not challenger.counts.total.get(offer.operation):
            return "it matched no region of the compiled model"
        if why := challenger.counts.why_no_kernel.get(offer.operation):
            return f"its kernel never ran: {why}"
        return None


def _known_counts(variant: Variant, phases: Sequence[str]) -> dict[str, dict[str, int]]:
    """Takes no text from the variant, since these counts go into exports and a kernel's code has seen the weights."""
    found, names = variant.counts.by_phase, [offer.operation for offer in variant.offers]
    return {key: {name: found[key][name] for name in names if name in found[key]} for key in phases if key in found}


def _displaced(best: Variant, swaps: Mapping[str, SwapVerdict]) -> dict[str, SwapVerdict]:
    """Drops the earlier swaps whose regions the newest one has all taken."""
    lost = [offer for offer in best.offers if not best.counts.total.get(offer.operation)]
    best.offers = [offer for offer in best.offers if offer not in lost]
    changed = {
        "kept": False,
        "replacements": 0,
        "reason": f"it is overlapped by {best.offers[-1].region}, which is faster",
    }
    return {offer.region: swaps[offer.region].model_copy(update=changed) for offer in lost}
