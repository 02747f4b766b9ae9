"""The run's state machine. Each step reads the store and commits to it, so resuming is starting again."""

import textwrap
import time
from collections.abc import Callable, Collection

from kernelkiln.errors import OutOfTime
from kernelkiln.evaluator import Evaluator, Refusal
from kernelkiln.evaluator.workers import sandbox
from kernelkiln.pipeline.courier import Courier
from kernelkiln.pipeline.policy import next_round
from kernelkiln.pipeline.recorded import play_next
from kernelkiln.prompts.parse import NoCode, read_idea, read_kernel_from
from kernelkiln.prompts.render import render
from kernelkiln.records import RECORDED_MODEL, Attempt, Verdict
from kernelkiln.runs import standing
from kernelkiln.runs.run import TaskRun
from kernelkiln.runs.store import Store

Progress = Callable[[str], None]

IDLE_SECONDS = 1.0
MAX_PROGRESS_REASON = 200


class Loop:
    def __init__(self, store: Store, evaluator: Evaluator, courier: Courier, progress: Progress) -> None:
        self._store, self._evaluator, self._courier, self._progress = store, evaluator, courier, progress
        self._settings = store.settings

    def work(self, tasks: Collection[str], deadline: float) -> None:
        """Does all that this machine can for the named tasks. Raises OutOfTime at the deadline."""
        self._meet_the_machine()
        while True:
            if (left := deadline - time.monotonic()) <= 0:
                raise OutOfTime
            self._courier.collect()
            # A step each in turn, so that no task's requests wait behind another's judging.
            stepped = [self._step(self._store.read_task(name)) for name in tasks]
            if not any(stepped):
                if not self._courier.in_flight:
                    return
                self._courier.collect(min(left, IDLE_SECONDS))

    def _meet_the_machine(self) -> None:
        here, before = self._evaluator.environment, self._store.environment
        if here is None:
            self._progress(
                self._evaluator.missing_compiler or "No GPU here: kernels are built, and emulated on the CPU."
            )
        elif here != before:
            self._store.set_environment(here)
            if before:
                how = f"on {before}" if before.judge == here.judge else "under other rules"
                self._progress(f"The run was measured {how}. Its kernels are judged afresh on {here}.")
        if gaps := sandbox.gaps():
            self._progress(f"This system cannot keep a kernel's code from {', '.join(gaps)}.")

    def _step(self, part: TaskRun) -> bool:
        """Takes one step for a task. False if it can only wait."""
        if part.error:
            return False
        steps = (self._prepare, self._send, self._parse, self._judge, self._ask, self._confirm, self._sanitize)
        try:
            return any(step(part) for step in steps)
        except Refusal as refusal:
            self._store.put_task(part.task, part.facts, refusal.reason)
            self._progress(f"{part.task.name}: bad_task: {refusal.reason}")
            return True

    def _prepare(self, part: TaskRun) -> bool:
        task, has_gpu = part.task, self._evaluator.environment is not None
        if part.facts and (part.baselines or not has_gpu):
            return False
        task = self._evaluator.scale(task)
        facts = self._evaluator.inspect(task)  # again on each new GPU, since a later version finds more
        self._evaluator.check(task, facts)
        self._store.put_task(task, facts)
        if task.scale:
            self._progress(f"{task.name}: scaled to {task.scale:g}: {'; '.join(shape.name for shape in task.shapes)}")
        if not has_gpu and (words := self._evaluator.too_large(task, facts)):
            self._progress(f"{task.name}: {words}")
        if has_gpu:
            self._progress(f"{task.name}: measuring the PyTorch baselines")
            baselines = self._evaluator.baselines(task, facts)
            self._store.add_baselines(task.name, baselines)
            for note in baselines.notes:
                self._progress(f"{task.name}: {note}")
        return True

    def _send(self, part: TaskRun) -> bool:
        if self._settings.batch or self._settings.model in (None, RECORDED_MODEL):
            return False
        sent = [a for a in part.attempts if a.status == "needs_reply" and self._courier.send(a)]
        for attempt in sent:
            self._report(attempt, f"asked {self._settings.model} to {str(attempt.intent).replace('_', ' ')}")
        return bool(sent)

    def _parse(self, part: TaskRun) -> bool:
        # A reply may leave out a file that it does not change, but only a native kernel's files can stay.
        kernels = {a.id: a.kernel for a in part.attempts if a.kernel and a.kernel.form == "native"}
        for attempt in part.attempts:
            if attempt.reply and not (attempt.kernel or attempt.no_code):
                idea = read_idea(attempt.reply.text)
                try:
                    kernel = read_kernel_from(attempt.reply, kernels.get(attempt.parent) if attempt.parent else None)
                except NoCode as why:
                    self._store.update_attempt(attempt.id, idea=idea, no_code=str(why))
                    self._report(attempt, f"no_code: {why}")
                else:
                    self._store.update_attempt(attempt.id, idea=idea, kernel=kernel)
                return True
        return False

    def _judge(self, part: TaskRun) -> bool:
        if self._evaluator.missing_compiler:
            return False
        has_gpu = self._evaluator.environment is not None
        due = [a for a in part.attempts if not a.verdict or (has_gpu and a.verdict.is_provisional)]
        waiting = [(attempt, attempt.kernel) for attempt in due if attempt.kernel]
        if not waiting:
            return False
        assert part.facts
        for _, kernel in waiting:
            self._evaluator.start_build(part.task, part.facts, kernel, self._settings.timeout)
        attempt, kernel = waiting[0]
        verdict = self._evaluator.evaluate(part.task, part.facts, kernel, self._settings.timeout, part.baselines)
        self._record(attempt, verdict, _good_news(verdict))
        return True

    def _confirm(self, part: TaskRun) -> bool:
        """Measures the leaders again, together, while the GPU has nothing else to do for this task."""
        finalists = standing.finalists(part.attempts)
        if not (finalists and self._evaluator.environment):
            return False
        assert part.facts and part.baselines
        entries = [(attempt.kernel, attempt.verdict) for attempt in finalists if attempt.kernel and attempt.verdict]
        verdicts = self._evaluator.confirm(part.task, part.facts, entries, self._settings.timeout, part.baselines)
        number = standing.last_confirmation(part.attempts) + 1
        with self._store.transaction():
            for place, verdict in verdicts.items():
                confirmed = verdict if verdict.refused else verdict.model_copy(update={"confirmed_in": number})
                self._record(finalists[place], confirmed, f"measured again, {verdict.speedup or 0:.2f}x")
        return True

    def _sanitize(self, part: TaskRun) -> bool:
        leader = standing.confirmed_leader(part.attempts)
        if part.winner or not (leader and self._evaluator.environment):
            return False
        assert part.facts and leader.kernel and leader.verdict
        verdict = self._evaluator.sanitize(part.task, part.facts, leader.kernel, leader.verdict, self._settings.timeout)
        self._record(leader, verdict, f"wins. {verdict.sanitizer and verdict.sanitizer.detail}")
        return True

    def _ask(self, part: TaskRun) -> bool:
        """Opens the task's next round, once the last one has told all that it will."""
        settings, environment = self._settings, self._store.environment
        left = settings.attempts - sum(attempt.origin == "model" for attempt in part.attempts)
        if left <= 0 or self._courier.failure:
            return False
        if settings.model == RECORDED_MODEL:
            return play_next(self._store, part)
        # A run that has met a GPU waits for its verdicts. One that never has may have none coming.
        if any(attempt.waiting if environment else attempt.status == "needs_reply" for attempt in part.attempts):
            return False
        assert part.facts
        gpu = environment.gpu if environment else self._evaluator.gpu
        moves = next_round(part.attempts, min(left, settings.width))
        with self._store.transaction():
            for place, move in enumerate(moves):
                twin = moves[:place].count(move)
                prompt = render(
                    move.intent, part.task, part.facts, gpu, part.baselines, part.attempts, move.parent, twin
                )
                parent = move.parent.id if move.parent else None
                self._store.add_attempt(part.task.name, "model", parent=parent, intent=move.intent, prompt=prompt)
        return True

    def _record(self, attempt: Attempt, verdict: Verdict, good_news: str) -> None:
        if verdict.status == "bad_task":
            raise Refusal("bad_task", verdict.reason)
        self._store.add_verdict(attempt.id, verdict)
        fault = f"{verdict.status}: {textwrap.shorten(verdict.reason, MAX_PROGRESS_REASON)}"
        self._report(attempt, fault if verdict.refused else good_news)

    def _report(self, attempt: Attempt, news: str) -> None:
        kind = " (seed)" if attempt.origin == "seed" else " (recorded)" if attempt.recorded else ""
        self._progress(f"{attempt.task}: attempt {attempt.id}{kind}: {news}")


def _good_news(verdict: Verdict) -> str:
    if verdict.speedup:
        return f"passed, {verdict.speedup:.2f}x"
    news = f"Advice: {verdict.advice[0]}" if verdict.advice else verdict.reason
    return f"needs_gpu: {textwrap.shorten(news, MAX_PROGRESS_REASON)}"
