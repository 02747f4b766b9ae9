"""Stores what a job found, or what a reply held, in its task's tree."""

from kernelkiln.evaluator.service import jobs
from kernelkiln.pipeline.progress_log import ProgressLog, shortened
from kernelkiln.pipeline.scheduling.job_planner import Step
from kernelkiln.pipeline.search.tree import Tree
from kernelkiln.prompts.parse import NoCode, read_idea, read_kernel_from
from kernelkiln.records import Attempt
from kernelkiln.runs import ranking
from kernelkiln.runs.storage.store import Store
from kernelkiln.tasks.exportability import export_warnings


def read_replies(tree: Tree, log: ProgressLog) -> None:
    """Parses a kernel out of each reply that has not been parsed yet."""
    for node in [node for node in tree.nodes.values() if node.status == "needs_build" and not node.has_kernel]:
        reply = tree.attempt(node.id).reply
        assert reply
        # A reply may leave out a file that it does not change, but only a native kernel's files carry over.
        parent = tree.attempt(node.parent).kernel if node.parent else None
        parent = parent if parent and parent.form == "native" else None
        idea = read_idea(reply.text)
        try:
            attempt = tree.set_kernel(node.id, read_kernel_from(reply, parent, node.language), idea)
        except NoCode as why:
            log.add_for_attempt(tree.update(node.id, idea=idea, no_code=str(why)), f"no_code: {why}")
            continue
        if attempt.same_as:
            log.add_for_attempt(attempt, f"the same code as attempt {attempt.same_as}, so it is not judged again")
        elif attempt.verdict:
            log.add_verdict(attempt)


def warn_about_export(tree: Tree, log: ProgressLog) -> None:
    if tree.facts and not tree.error:
        log.add(*(f"{tree.name}: {warning}" for warning in export_warnings(tree.task, tree.facts)))


def record(store: Store, tree: Tree, step: Step, result: jobs.JobResult, log: ProgressLog) -> None:
    match result:
        case jobs.Prepared():
            tree.task, tree.facts = result.task, result.facts
            store.put_task(result.task, result.facts)
            if result.baselines:
                tree.baselines = result.baselines
                store.add_baselines(tree.name, result.baselines)
            log.add(*(f"{tree.name}: {note}" for note in result.notes))
            warn_about_export(tree, log)
        case jobs.Judged():
            for cubins in result.cubins:
                store.add_cubins(cubins)
            _record_verdicts(tree, step, result, log)
        case jobs.TuneResult():
            attempt = _amend(tree, step, tuning=result.tuning)
            log.add_for_attempt(attempt, f"tuning {result.tuning}")
            if result.kernel and not tree.original_of(result.kernel):
                chosen = "; ".join(f"{text} at {shape}" for shape, text in result.tuning.chosen.items())
                tree.set_kernel(tree.add("tuned", parent=attempt.id).id, result.kernel, f"tuning chose {chosen}")
        case jobs.Diagnosed():
            attempt = _amend(tree, step, profile=result.profile)
            problem = result.profile.problem
            log.add_for_attempt(attempt, f"Nsight Compute gave nothing. {problem}" if problem else "profiled")
        case jobs.Scored():
            attempt = tree.add_score(step.attempts[0], result.score)
            log.add_for_attempt(attempt, shortened(f"by KernelBench's rules, {result.score}"))
        case jobs.JobFailed(cause="bad_task"):
            tree.error = result.reason
            tree.facts = tree.facts or (None if tree.task.scale else result.facts)
            store.put_task(tree.task, tree.facts, result.reason)
            log.add(f"{tree.name}: bad_task: {result.reason}")


def _record_verdicts(tree: Tree, step: Step, result: jobs.Judged, log: ProgressLog) -> None:
    number = ranking.last_confirmation(tree.nodes.values()) + 1
    for place, verdict in result.verdicts.items():
        success_text = None
        if step.kind == "confirm" and not verdict.refused:
            verdict = verdict.model_copy(update={"confirmed_in": number})
            success_text = f"measured again, {verdict.speedup:.2f}x"
        elif step.kind == "sanitize" and verdict.sanitizer:
            leader = ranking.confirmed_leader(list(tree.nodes.values()))
            wins = "wins" if leader and leader.id == step.attempts[place] else "is the best at some shape"
            success_text = f"{wins}. {verdict.sanitizer.detail}"
        log.add_verdict(tree.add_verdict(step.attempts[place], verdict), success_text)


def _amend(tree: Tree, step: Step, **findings: object) -> Attempt:
    (number,) = step.attempts
    verdict = tree.attempt(number).verdict
    assert verdict
    return tree.add_verdict(number, verdict.model_copy(update=findings))
