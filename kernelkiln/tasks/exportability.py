"""Gives every reason against exporting a task that is known before it has a kernel.

`run` and `tasks` tell the user before any request is paid for, and the exporter goes by the same reasons.
"""

import ast
import re
from collections.abc import Iterator

from kernelkiln.errors import InputError
from kernelkiln.records import ShapeFacts, Task, TaskFacts
from kernelkiln.tasks.model_sizes import differing_sizes, read_by_the_model
from kernelkiln.tasks.neighbours import reference_files

# torch allows an operator 64 arguments, and an export adds some of its own.
MAX_LITERALS = 48
# Matches a path that is relative and has no step upwards, on any system.
PLAIN_PATH = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*", re.ASCII)
# An export reads these names among a constructor's arguments as it does literals.
NAMED_CONSTANT = re.compile(r"\btorch\.\w+|\binf\b")


def reasons_not_to_export(task: Task, facts: TaskFacts) -> list[str]:
    """Each reason is a sentence that continues the task's name."""
    forward = [case.facts for case in (*facts.declared(task), *facts.in_range) if not case.shape.backward]
    reasons = [reason for shape in forward for reason in _of_the_call(shape)]
    for path in (*reference_files(task), *task.data):
        if not PLAIN_PATH.fullmatch(path):
            reasons.append(f"a package cannot hold its file {path}. Name that in ASCII, without spaces.")
    return list(dict.fromkeys(reasons))


def limits_of_export(task: Task) -> list[str]:
    """Says at which of the task's shapes an export would run PyTorch whatever the kernel."""
    others = {shape.name: sizes for shape in task.timed_shapes if (sizes := differing_sizes(task, shape))}
    ranged = read_by_the_model(task) & task.ranges.keys()
    if not (read := sorted(ranged.union(*others.values()))):
        return []
    return [
        f"its Model reads {', '.join(read)} from the top of its file, so an export runs the kernel only with the "
        f"values of shape {task.main_shape.name}. To export others, pass such sizes to the constructor."
    ]


def export_warnings(task: Task, facts: TaskFacts) -> list[str]:
    """Words the reasons, or else the limits, for someone who is about to search."""
    try:
        refusals = [f"it can be judged but not exported: {why}" for why in reasons_not_to_export(task, facts)]
        return refusals or limits_of_export(task)
    except (SyntaxError, ValueError, KeyError, InputError):  # a run's file can hold anything
        return ["it cannot be exported: the run's copy of it is damaged."]


def _of_the_call(facts: ShapeFacts) -> Iterator[str]:
    if not (facts.state or facts.writes or any(given.tensor for given in facts.inputs)):
        yield "it takes no tensor, so nothing says on which device to run."
    if not (facts.constructor_structure or _are_literals(facts.constructor_arguments)):
        yield (
            "its constructor takes a tensor, a module or another value that cannot be described. "
            "Give it literals, or plain objects such as a config."
        )
    for name in facts.updated_state:
        if name not in facts.state and name.rpartition(".")[2].isdigit():
            yield f"its reference writes self.{name}, which it keeps in a list or dict. Register that as a buffer."
    if sum(not given.tensor for given in facts.inputs) > MAX_LITERALS:
        yield f"it takes more than {MAX_LITERALS} literal arguments, which is too many for a torch operator."


def _are_literals(text: str) -> bool:
    try:
        ast.literal_eval(NAMED_CONSTANT.sub("0", text))
    except (ValueError, SyntaxError, TypeError):
        return False
    return True
