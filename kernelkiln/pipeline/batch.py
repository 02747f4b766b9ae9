"""Requests out, and results in, as files in OpenAI's batch format."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelkiln.errors import InputError, SetupError
from kernelkiln.pipeline.chat import BadBody, error_text, field, read_reply, request_body
from kernelkiln.records import Reply
from kernelkiln.runs.store import Store
from kernelkiln.runs.summary import REQUESTS_FILE
from kernelkiln.tasks.text import json_values, read_text

# Results are larger than their requests, which OpenAI limits to 200 MB.
MAX_RESULTS_BYTES = 2**30


@dataclass(frozen=True)
class Result:
    custom_id: str
    outcome: Reply | str
    """A reply, or why the request failed."""


def custom_id(run_id: str, attempt: int) -> str:
    return f"kiln-{run_id}-{attempt}"


def write_requests(store: Store) -> None:
    """The file holds exactly the requests that still wait, and is removed when none does."""
    run, run_id, file = store.read(), store.run_id, store.folder / REQUESTS_FILE
    lines = [
        {
            "custom_id": custom_id(run_id, attempt.id),
            "method": "POST",
            "url": "/v1/chat/completions",
            "body": request_body(attempt.prompt, run.settings, for_openai=True),
        }
        for attempt in run.attempts
        if attempt.prompt and attempt.status == "needs_reply" and run.settings.batch
    ]
    try:
        if not lines:
            file.unlink(missing_ok=True)
            return
        part = file.with_suffix(".part")
        part.write_text("".join(json.dumps(line) + "\n" for line in lines), encoding="utf-8")
        part.replace(file)
    except OSError as error:
        raise SetupError(f"Cannot write {file}: {error.strerror}. The requests are safe in the run.") from None


def read_results(path: Path) -> list[Result]:
    """Reads the whole file before any of it is used, so that a bad one changes nothing."""
    results = []
    for line, entry in json_values(read_text(path, MAX_RESULTS_BYTES), path):
        name = field(entry, "custom_id")
        if not isinstance(entry, dict) or not isinstance(name, str):
            raise InputError(f"{path}, line {line}: a batch result needs a custom_id.")
        if "response" not in entry and "error" not in entry:
            hint = " This looks like the requests file." if "body" in entry else ""
            raise InputError(f"{path}, line {line}: a batch result needs a response or an error.{hint}")
        results.append(Result(name, _outcome(entry)))
    if not results:
        raise InputError(f"{path} holds no results.")
    return results


def import_results(store: Store, results: Sequence[Result], path: Path) -> list[str]:
    """Stores each awaited reply, and says what became of the lines. A second import changes nothing."""
    run_id = store.run_id
    known = {custom_id(run_id, attempt.id): attempt for attempt in store.read().attempts if attempt.prompt}
    own = [(known[result.custom_id], result.outcome) for result in results if result.custom_id in known]
    if not own:
        raise InputError(
            f"{path} answers no request of this run: its ids are like {results[0].custom_id!r}, "
            f"and this run's start with 'kiln-{run_id}-'."
        )
    answered = {attempt.id for attempt in known.values() if attempt.reply}
    before = len(answered)
    with store.transaction():
        for attempt, outcome in own:
            if isinstance(outcome, Reply) and attempt.id not in answered:
                store.update_attempt(attempt.id, reply=outcome)
                answered.add(attempt.id)
    notes = [f"Imported {len(answered) - before} new replies from {len(results)} results."]
    if foreign := len(results) - len(own):
        notes.append(f"{foreign} results belong to another run, and were left out.")
    failed = ((attempt.id, outcome) for attempt, outcome in own if attempt.id not in answered)
    return notes + [f"The request of attempt {number} failed, and stays open: {why}" for number, why in failed]


def _outcome(entry: dict[str, object]) -> Reply | str:
    if entry.get("error"):
        return error_text(entry)
    try:
        return read_reply(field(entry, "response", "body"), "batch")
    except BadBody as error:
        return str(error)
