"""Does one job on one evaluator. Every pool comes down to this."""

from kernelkiln.errors import SetupError
from kernelkiln.evaluator.evaluator import Evaluator
from kernelkiln.evaluator.faults import CannotBuild, Fault, MemoryTaken
from kernelkiln.evaluator.service import jobs
from kernelkiln.evaluator.service.jobs import Job, JobFailed, JobResult
from kernelkiln.evaluator.tuning.launcher import is_tunable
from kernelkiln.records import Cubins, Task, TaskFacts, Verdict


class _CannotBeJudged(Fault):
    def __init__(self, fault: Fault, facts: TaskFacts) -> None:
        super().__init__(fault.status, fault.reason, fault.code)
        self.facts = facts


def perform(evaluator: Evaluator, job: Job) -> JobResult:
    try:
        return evaluator.without_false_blame(lambda: _perform(evaluator, job))
    except Fault as fault:
        facts = fault.facts if isinstance(fault, _CannotBeJudged) else None
        return JobFailed(
            cause="bad_task" if fault.status == "bad_task" else "machine", reason=fault.reason, facts=facts
        )
    except MemoryTaken as error:
        return JobFailed(cause="memory_taken", reason=str(error))
    except CannotBuild as error:
        return JobFailed(cause="missing_tool", reason=str(error))
    except SetupError as error:
        return JobFailed(cause="machine", reason=str(error))


def _perform(evaluator: Evaluator, job: Job) -> JobResult:
    cubins: tuple[Cubins, ...] = ()
    match job:
        case jobs.Prepare():
            return _prepare(evaluator, job.task)
        case jobs.Tune():
            tuning, kernel = evaluator.tune(job.task, job.facts, job.kernel, job.timeout, job.allowance)
            return jobs.TuneResult(tuning=tuning, kernel=kernel)
        case jobs.Diagnose():
            found = evaluator.profile(job.task, job.facts, job.kernel, job.timeout)
            return (
                JobFailed(cause="missing_tool", reason=found)
                if isinstance(found, str)
                else jobs.Diagnosed(profile=found)
            )
        case jobs.Rescore():
            return jobs.Scored(score=evaluator.score(job.task, job.facts, job.kernel, job.timeout))
        case jobs.Evaluate():
            verdicts = {0: evaluator.evaluate(job.task, job.facts, job.kernel, job.timeout, job.baselines)}
            cubins = _new_cubins(evaluator, job, verdicts[0])
        case jobs.Confirm():
            verdicts = evaluator.confirm(job.task, job.facts, job.finalists, job.timeout, job.baselines)
        case jobs.Sanitize():
            verdicts = {0: evaluator.sanitize(job.task, job.facts, job.kernel, job.verdict, job.timeout)}
    for verdict in verdicts.values():
        if verdict.status == "bad_task":
            raise Fault("bad_task", verdict.reason, verdict.code)
    return jobs.Judged(verdicts=verdicts, cubins=cubins)


def _new_cubins(evaluator: Evaluator, job: jobs.Evaluate, verdict: Verdict) -> tuple[Cubins, ...]:
    if job.kernel.language != "tile" or verdict.status == "compile_error":
        return ()
    if verdict.status == "needs_gpu" and job.allowance > 1 and is_tunable(job.kernel):
        evaluator.builds.build_settings(job.task, job.facts, job.kernel, job.timeout, job.allowance)
    return evaluator.builds.shelf.take(job.kernel, job.cubins)


def _prepare(evaluator: Evaluator, task: Task) -> jobs.Prepared:
    task = evaluator.scale(task)
    facts = evaluator.inspect(task)  # again on each new GPU, since a later version finds more
    try:
        evaluator.check(task, facts)
        baselines = evaluator.baselines(task, facts) if evaluator.environment else None
    except Fault as fault:
        raise _CannotBeJudged(fault, facts) from None
    notes = [f"scaled to {task.scale:g}: {'; '.join(shape.name for shape in task.shapes)}"] if task.scale else []
    notes += baselines.notes if baselines else filter(None, [evaluator.too_large(task, facts)])
    return jobs.Prepared(task=task, facts=facts, baselines=baselines, notes=tuple(notes))
