"""Makes up for the checks that a stored kernel has not had, before it is exported."""

import dataclasses
from collections.abc import Callable

from kernelkiln.errors import SetupError
from kernelkiln.evaluator import Evaluator, Fault
from kernelkiln.exporter.selection import Entry, Shipped
from kernelkiln.records import Verdict

UNSANITIZED = (
    "has not passed compute-sanitizer, and that could not be done here. Export it on a machine with the CUDA toolkit "
    "and a GPU of its architecture, or give --allow-unsanitized."
)


@dataclasses.dataclass(frozen=True)
class MissingChecks:
    evaluator: Evaluator | None
    allow_unsanitized: bool
    timeout: float
    progress: Callable[[str], None]

    def of(self, entry: Entry) -> tuple[Entry | None, list[str]]:
        """The entry without the kernels that fail, and why each does. None if its winner is among them."""
        kept: list[Shipped] = []
        reasons = []
        for shipped in entry.kernels:
            verdict = self._verdict(entry, shipped)
            if not verdict.refused and (verdict.is_sanitized or self.allow_unsanitized):
                kept.append(dataclasses.replace(shipped, verdict=verdict))
                continue
            why = f"is now refused. {verdict.reason}" if verdict.refused else UNSANITIZED
            if not kept:
                return None, [f"its winner, attempt {shipped.attempt.id}, {why}"]
            reasons.append(f"The winner runs in place of attempt {shipped.attempt.id}, which {why}")
            kept[0] = dataclasses.replace(kept[0], shapes=kept[0].shapes + shipped.shapes)
        return dataclasses.replace(entry, kernels=tuple(kept)), reasons

    def _verdict(self, entry: Entry, shipped: Shipped) -> Verdict:
        """Its stored one, with what this machine can add. What the machine lacks is not held against the kernel."""
        if not self.evaluator or (shipped.verdict.is_sanitized and not shipped.verdict.is_of_older_judge):
            return shipped.verdict
        try:
            return self._checked(self.evaluator, entry, shipped)
        except (Fault, SetupError) as error:
            self.progress(f"{entry.task.name}: attempt {shipped.attempt.id} could not be checked here. {error}")
            return shipped.verdict

    def _checked(self, evaluator: Evaluator, entry: Entry, shipped: Shipped) -> Verdict:
        """Raises Fault for a task that does not run here. A kernel's own refusal is a verdict."""
        verdict, task, kernel = shipped.verdict, entry.task, shipped.kernel
        if not (evaluator.environment and evaluator.gpu.capability == entry.environment.gpu.capability):
            return verdict
        is_older, needs_sanitizing = verdict.is_of_older_judge, not verdict.is_sanitized and evaluator.has_sanitizer
        if not (is_older or needs_sanitizing):
            return verdict
        self.progress(f"{task.name}: checking attempt {shipped.attempt.id} again")
        evaluator.builds.shelf.put(entry.cubins)
        facts = evaluator.inspect(task)

        def check() -> Verdict:
            checked = evaluator.recheck(task, facts, kernel, verdict, self.timeout) if is_older else verdict
            if needs_sanitizing and not checked.refused:
                return evaluator.sanitize(task, facts, kernel, checked, self.timeout)
            return checked

        return evaluator.without_false_blame(check)
