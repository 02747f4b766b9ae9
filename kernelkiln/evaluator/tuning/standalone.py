"""Tunes a kernel outside any run, by the jobs that a run would use, and says what came of it."""

from collections.abc import Callable
from typing import Any, TypeVar

from kernelkiln.evaluator.backends import backend_of
from kernelkiln.evaluator.faults import Fault
from kernelkiln.evaluator.service import jobs
from kernelkiln.evaluator.tuning.launcher import is_tunable, without_settings
from kernelkiln.records import CUDA_FILE, LAUNCHER_FILE, Verdict
from kernelkiln.records.fingerprint import fingerprint
from kernelkiln.records.tuned import TunedKernel, TunedVerdict, TuningOutcome

DoJob = Callable[[jobs.Job], jobs.JobResult]
AnyResult = TypeVar("AnyResult")

NOT_TUNABLE = f"Only a folder with {CUDA_FILE} and {LAUNCHER_FILE} can be tuned, and this kernel is a single file."
HOW_TO_DECLARE = 'Declare a setting as in threads = tune("threads", 256, 128, 512), with tune from kernelkiln.runtime.'


def not_passed(refusal: Verdict) -> TunedVerdict:
    return _report(refusal, "not_passed", "Only a kernel that passes is tuned.")


def tune_kernel(do: DoJob, job: jobs.Evaluate, verdict: Verdict, allowance: int, sanitize: bool) -> TunedVerdict:
    """Tunes the kernel of `job`, which got `verdict`. The tuned kernel is judged in full, and timed beside it."""
    if verdict.refused:
        return not_passed(verdict)
    if not backend_of(job.kernel).launches_through_runtime:
        return _report(verdict, "not_tunable", NOT_TUNABLE)
    if not is_tunable(job.kernel):
        return _report(verdict, "nothing_to_tune", f"{LAUNCHER_FILE} never calls tune(). {HOW_TO_DECLARE}")
    if not verdict.results:
        return _report(verdict, "needs_gpu", "Tuning times each setting, so it needs a GPU.")
    try:
        return _tune(do, job, verdict, allowance, sanitize)
    except Fault as fault:  # of the task
        return not_passed(fault.verdict(verdict.environment))


def _tune(do: DoJob, job: jobs.Evaluate, verdict: Verdict, allowance: int, sanitize: bool) -> TunedVerdict:
    common: dict[str, Any] = {"task": job.task, "facts": job.facts, "timeout": job.timeout}
    found = _expect(jobs.TuneResult, do(jobs.Tune(kernel=job.kernel, allowance=allowance, **common)))
    before = verdict.model_copy(update={"tuning": found.tuning})
    if not found.tuning.knobs:
        if found.tuning.failures:
            return _report(before, "no_gain", "It failed when it was loaded for tuning, so no setting was timed.")
        reason = "No call of tune() that ran lists two or more values that are Python literals."
        return _report(before, "nothing_to_tune", f"{reason} {HOW_TO_DECLARE}")
    # Where the first values win, they replace any that an earlier tuning wrote into the launcher.
    kernel = found.kernel or without_settings(job.kernel)
    if fingerprint(kernel) == fingerprint(job.kernel):
        return _report(before, "no_gain", "No setting beat the values that it has.")
    after = _expect(jobs.Judged, do(jobs.Evaluate(kernel=kernel, **common))).verdicts[0]
    if not after.refused:
        baselines = _expect(jobs.Prepared, do(jobs.Prepare(task=job.task))).baselines
        assert baselines
        confirm = jobs.Confirm(finalists=((job.kernel, before), (kernel, after)), baselines=baselines, **common)
        verdicts = _expect(jobs.Judged, do(confirm)).verdicts
        before, after = verdicts.get(0, before), verdicts.get(1, after)
    if before.refused:
        return not_passed(before)
    if not (after.refused or _is_faster(after, before)):
        reason = "Timed side by side, the tuned kernel is not clearly faster."
        return _report(before, "no_gain", reason, verdict=after, gain=_gain(after, before))
    if sanitize and not after.refused:
        after = _expect(jobs.Judged, do(jobs.Sanitize(kernel=kernel, verdict=after, **common))).verdicts[0]
    if after.refused:
        reason = "The tuned kernel is refused. A launcher must be right at every value that tune() lists."
        return _report(before, "refused", reason, verdict=after)
    gain = _gain(after, before)
    reason = f"Timed side by side, the tuned kernel is {gain:.2f}x as fast."
    return _report(before, "faster", reason, verdict=after, gain=gain, kernel=kernel)


def _report(before: Verdict, outcome: TuningOutcome, reason: str, **fields: Any) -> TunedVerdict:
    return TunedVerdict.of(before, TunedKernel(outcome=outcome, reason=reason, **fields))


def _is_faster(after: Verdict, before: Verdict) -> bool:
    """Whether the mean time is lower, and some shape gains beyond the noise."""
    shapes = zip(after.results, before.results, strict=True)
    return _gain(after, before) > 1 and any(new.timing.interval_us.beats(old.timing.interval_us) for new, old in shapes)


def _gain(after: Verdict, before: Verdict) -> float:
    assert after.time_us and before.time_us
    return before.time_us / after.time_us


def _expect(kind: type[AnyResult], result: jobs.JobResult) -> AnyResult:
    if isinstance(result, jobs.JobFailed):
        raise Fault("bad_task", result.reason)
    assert isinstance(result, kind)
    return result
