"""Plays back the real replies that ship with the package.

A reply may leave out a file that its parent had, so each comes back with its own prompt and parent.
"""

import functools
from collections.abc import Sequence
from pathlib import Path

from kernelkiln.pipeline.search.tree import Tree
from kernelkiln.records import Attempt, Intent, Prompt, Record, Reply, Task
from kernelkiln.runs.run import TaskRun
from kernelkiln.tasks.finder import BUILTIN
from kernelkiln.tasks.task_reader import read_task

RECORDINGS = Path(__file__).with_name("recordings")


class Recording(Record):
    intent: Intent
    parent: int | str | None
    """The index of an earlier recording in the file, or a seed's name."""
    prompt: Prompt
    text: str


@functools.cache
def _recordings(name: str) -> list[Recording]:
    file = RECORDINGS / f"{name}.jsonl"
    return [Recording.model_validate_json(line) for line in file.read_bytes().splitlines()] if file.exists() else []


def recorded_names() -> list[str]:
    return sorted(file.stem for file in RECORDINGS.glob("*.jsonl"))


def has_recordings(task: Task) -> bool:
    return task.name in recorded_names() and task == read_task(BUILTIN / task.name) and bool(_recordings(task.name))


def play_next(tree: Tree) -> Attempt | None:
    """Adds a task's next recorded reply as an attempt. Gives None when its recordings have run out."""
    attempts = [tree.attempt(number) for number in tree.nodes]
    played = [attempt for attempt in attempts if attempt.recorded]
    recordings = _recordings(tree.name)
    # A run begun under another version may hold other recordings, or another form of the task.
    same_so_far = all(attempt.prompt == known.prompt for attempt, known in zip(played, recordings, strict=False))
    if len(played) >= len(recordings) or not (same_so_far and has_recordings(tree.task)):
        return None
    recording = recordings[len(played)]
    parents = _by_key(played, attempts)
    return tree.add(
        "model",
        parent=None if recording.parent is None else parents.get(recording.parent),
        intent=recording.intent,
        prompt=recording.prompt,
        reply=Reply(text=recording.text, source="recorded"),
    )


def record(part: TaskRun) -> list[Recording]:
    """Turns a task's replies, failed ones included, into the recordings that `play_next` reads."""
    replied = [attempt for attempt in part.attempts if attempt.reply]
    keys = {number: key for key, number in _by_key(replied, part.attempts).items()}
    keys |= {found.id: keys[found.parent] for found in part.attempts if found.origin == "tuned" and found.parent}
    return [
        Recording(
            intent=attempt.intent,
            parent=keys[attempt.parent] if attempt.parent else None,
            prompt=attempt.prompt,
            text=attempt.reply.text,
        )
        for attempt in replied
        if attempt.intent and attempt.prompt and attempt.reply
    ]


def _by_key(replied: list[Attempt], attempts: Sequence[Attempt]) -> dict[int | str, int]:
    keys: dict[int | str, int] = {a.idea: a.id for a in reversed(attempts) if a.origin == "seed"}
    return keys | {place: attempt.id for place, attempt in enumerate(replied)}
