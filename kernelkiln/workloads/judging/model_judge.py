"""Decides which winners stay in the model: those that keep its results accurate and make its whole run faster."""

import contextlib
import functools
import statistics
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple, get_args

from kernelkiln.evaluator.faults import Fault
from kernelkiln.evaluator.workers.client import HARNESS_SECONDS
from kernelkiln.records import CompileMode, Environment, ModelVerdict, SwapVerdict
from kernelkiln.workloads.concurrency import run_together
from kernelkiln.workloads.interfaces import OwnCodeApi
from kernelkiln.workloads.judging.swap_offers import SwapOffer
from kernelkiln.workloads.judging.variants import Variant, VariantSetup, interleaved, is_faster
from kernelkiln.workloads.session import MODEL_SECONDS, WorkloadSession

COMPILED_BASELINES = get_args(CompileMode)[1:]
# A variant with kernels may take this many times its baseline's time before it is ended. It gets SPARE_SECONDS more
# for a run, and HARNESS_SECONDS more to compile, since its baseline may have come from the cache.
TIME_FACTOR, SPARE_SECONDS = 10, 60

Offers = tuple[SwapOffer, ...]


class _PreparedVariant(NamedTuple):
    variant: Variant
    preparation: Future[None]
    """Its `result` raises the Fault of a variant that failed."""


class ModelJudge:
    """Three copies of the model exist at a time: the baseline, the best so far, and the one on trial.

    Where more fit, the variants that are likely to be tried next compile beside it. That changes no decision.
    """

    def __init__(
        self, session: WorkloadSession, referee: OwnCodeApi, setup: VariantSetup, progress: Callable[[str], None]
    ) -> None:
        self._session, self._referee, self._setup, self._progress = session, referee, setup, progress
        self._setup_seconds, self._run_seconds = 0.0, 0.0
        self._notes: list[str] = []
        self._ahead: dict[Offers, _PreparedVariant] = {}

    def verdict(
        self, environment: Environment, offers: Sequence[SwapOffer], left_out: Sequence[SwapVerdict]
    ) -> ModelVerdict:
        phases = self._referee.record_calls(self._session.snapshot, self._setup.calls)
        self._notes += phases.notes
        with contextlib.ExitStack() as self._variants:
            baseline, baselines_us = self._best_baseline(phases.copies)
            best, swaps = baseline, dict[str, SwapVerdict]()
            for place, offer in enumerate(offers):
                self._progress(f"Judging the whole model with {offer.region}")
                room = max(1, phases.copies - len({baseline, best}))
                swaps[offer.region], challenger = self._try(best, self._challenger(best, offers[place : place + room]))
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

    def _best_baseline(self, copies: int) -> tuple[Variant, dict[CompileMode, float]]:
        """Times each mode against the best so far. A tuned mode that fails is left out."""
        waiting: list[CompileMode] = ["eager", *COMPILED_BASELINES]
        ready = self._baselines(waiting, copies)
        best = self._accepted_baseline(ready.pop(0))
        times_us: dict[CompileMode, float] = {"eager": best.time_us()}
        while ready := ready or self._baselines(waiting, max(1, copies - 1)):
            other = ready[0].variant
            try:
                times = interleaved(best, self._accepted_baseline(ready.pop(0)))
            except Fault as fault:
                if other.mode == "compile":  # a gain over eager alone could be a loss
                    raise fault.but(reason=f"Its torch.compile baseline failed. {fault.reason}") from None
                self._notes.append(f"The baseline {other.mode} is left out. {fault.reason}")
                other.close()
                continue
            times_us[best.mode], times_us[other.mode] = map(statistics.median, (times.before_us, times.after_us))
            best, loser = (other, best) if times.speedup > 1 else (best, other)
            loser.close()
        self._run_seconds = times_us[best.mode] / 1e6
        return best, times_us

    def _baselines(self, waiting: list[CompileMode], count: int) -> list[_PreparedVariant]:
        """Takes up to `count` modes from `waiting`, and prepares them together."""
        modes, waiting[:] = waiting[:count], waiting[count:]
        if not modes:
            return []
        self._progress(f"Timing the whole model's baselines: {', '.join(modes)}")
        return self._prepared([(mode, ()) for mode in modes], MODEL_SECONDS)

    def _accepted_baseline(self, prepared: _PreparedVariant) -> Variant:
        prepared.preparation.result()
        self._referee.allow_errors_of(prepared.variant.results)
        self._setup_seconds = max(self._setup_seconds, prepared.variant.setup_seconds)
        return prepared.variant

    def _challenger(self, best: Variant, coming: Sequence[SwapOffer]) -> _PreparedVariant:
        """Gives the best model so far with the first of these swaps. Those for the others are prepared beside it."""
        likely = likely_trials(tuple(best.offers), coming)
        if likely[0] not in self._ahead:
            for unneeded in self._ahead.values():
                unneeded.variant.close()
            seconds = HARNESS_SECONDS + TIME_FACTOR * self._setup_seconds
            self._ahead = dict(zip(likely, self._prepared([(best.mode, own) for own in likely], seconds), strict=True))
        return self._ahead.pop(likely[0])

    def _prepared(self, wanted: Sequence[tuple[CompileMode, Offers]], seconds: float) -> list[_PreparedVariant]:
        variants = [self._variants.enter_context(contextlib.closing(Variant(self._session, *own))) for own in wanted]
        steps = run_together([functools.partial(variant.prepare, self._setup, seconds) for variant in variants])
        return list(map(_PreparedVariant, variants, steps))

    def _try(self, best: Variant, prepared: _PreparedVariant) -> tuple[SwapVerdict, Variant | None]:
        """Gives the verdict on a variant's newest swap, and the variant if it is the new best."""
        challenger, offer, times = prepared.variant, prepared.variant.offers[-1], None
        challenger.run_seconds = SPARE_SECONDS + TIME_FACTOR * self._run_seconds
        try:
            prepared.preparation.result()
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
        if not challenger.counts.total.get(offer.operation):
            return "it matched no region of the compiled model"
        if why := challenger.counts.why_no_kernel.get(offer.operation):
            return f"its kernel never ran: {why}"
        return None


def likely_trials(kept: Offers, coming: Sequence[SwapOffer]) -> list[Offers]:
    """Gives the swaps of each coming trial, if every swap stays unless it overlaps one that promised more."""
    trials = []
    for offer in coming:
        trials.append((*kept, offer))
        if not any(own.region in offer.overlaps for own in kept):
            kept = trials[-1]
    return trials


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
