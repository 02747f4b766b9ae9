"""Describes what a task's call does and what it is timed against, for the terminal and the web page."""

import textwrap
from collections import defaultdict

from kernelkiln.records import Argument, ShapeFacts
from kernelkiln.runs.run import TaskRun
from kernelkiln.runs.views.formatting import counted, memory

# A call can have thousands of tensors, and the task's source says the rest.
MAX_CHARACTERS = 400


def describe_task(stored: TaskRun) -> list[tuple[str, str]]:
    """Returns labels with their texts, leaving out what does not apply. Tensors are those of the main shape."""
    task = stored.task
    modes = {
        "training mode": task.training,
        f"autocast to {task.autocast}": task.autocast,
        "forward and backward": task.backward,
    }
    lines = {"Runs": ", ".join(mode for mode, holds in modes.items() if holds)}
    shape = max(task.forward_shapes, key=lambda shape: shape.weight, default=None)
    if shape and (call := stored.facts.shapes.get(shape.name) if stored.facts else None):
        rates = ", ".join(dict.fromkeys(f"{draw.p:g}" for draw in call.dropouts))
        lines |= {
            "Main shape": shape.name if task.forward_shapes[1:] else "",
            "Takes": _inputs(call),
            "Returns": call.outputs_text,
            "Writes in place": ", ".join(call.abridged(call.writes)),
            "Dropout": f"{counted(len(call.dropouts), 'mask')}, at p = {rates}" if rates else "",
        }
    lines |= {
        "Ranges": ", ".join(task.range_texts),
        "Imports": ", ".join(task.files),
        "Reads": ", ".join(f"{path} ({memory(file.size)})" for path, file in task.data.items()),
        "Own baselines": ", ".join(task.baselines),
    }
    notes = [("Note", note) for note in stored.baselines.notes] if stored.baselines else []
    return [(label, _abridged(text)) for label, text in (*lines.items(), *notes) if text]


def _inputs(call: ShapeFacts) -> str:
    """Lists the inputs. Where that is long, it sums up each group of tensors, so that the last arguments show too."""
    if len(call.inputs_text) <= MAX_CHARACTERS:
        return call.inputs_text
    groups: dict[str, list[Argument]] = defaultdict(list)
    for leaf in call.inputs:
        groups[leaf.group].append(leaf)
    return "; ".join(_summed_up(name, leaves) if leaves[1:] else str(leaves[0]) for name, leaves in groups.items())


def _summed_up(name: str, leaves: list[Argument]) -> str:
    tensors = [leaf.tensor for leaf in leaves if leaf.tensor]
    dtypes = " and ".join(dict.fromkeys(tensor.dtype for tensor in tensors))
    return f"{name}: {len(tensors):,} {dtypes} tensors, {memory(sum(tensor.size_bytes for tensor in tensors))}"


def _abridged(text: str) -> str:
    return textwrap.shorten(text, MAX_CHARACTERS, placeholder=" …")
