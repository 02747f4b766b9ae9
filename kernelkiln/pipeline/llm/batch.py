"""Imports results from files in OpenAI's batch format."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelkiln.errors import InputError
from kernelkiln.pipeline.llm.apis import read_body
from kernelkiln.pipeline.llm.bodies import BadBody, error_text, field
from kernelkiln.pipeline.llm.failures import FINISH_REASONS, kind_of, needs_responses
from kernelkiln.pipeline.llm.keys import Secrets
from kernelkiln.pipeline.llm.partial import OverLimit, PartialReply, as_asked
from kernelkiln.records import Attempt, Model, Reply
from kernelkiln.runs.storage.store import Store
from kernelkiln.tasks.text import json_values, read_text

# Results are larger than their requests.
MAX_RESULTS_BYTES = 2**30


@dataclass(frozen=True)
class BatchResult:
    custom_id: str
    outcome: Reply | str
    """A reply, or why the request failed."""
    too_long: bool = False


@dataclass(frozen=True)
class Imported:
    notes: list[str]
    too_long: set[int]
    """Open requests that the model's context did not hold."""


def custom_id(run_id: str, attempt: Attempt) -> str:
    """A request that was changed gets a new one, so that an answer to the old one is not taken for its own."""
    revision = attempt.prompt.revision if attempt.prompt else 0
    return f"kiln-{run_id}-{attempt.id}" + (f"-{revision}" if revision else "")


def id_pattern(run_id: str) -> str:
    """Matches each `custom_id` of a run. Its first group is the attempt's number."""
    return rf"kiln-{re.escape(run_id)}-(\d{{1,18}})(-\d+)?"


def read_results(path: Path, secrets: Secrets) -> list[BatchResult]:
    """Reads the whole file before any of it is used, so that a bad one changes nothing."""
    results = []
    for line, entry in json_values(read_text(path, MAX_RESULTS_BYTES), path):
        name = field(entry, "custom_id")
        if not isinstance(entry, dict) or not isinstance(name, str):
            raise InputError(f"{path}, line {line}: a batch result needs a custom_id.")
        if "response" not in entry and "error" not in entry:
            hint = " This looks like the requests file." if "body" in entry else ""
            raise InputError(f"{path}, line {line}: a batch result needs a response or an error.{hint}")
        results.append(_result(name, entry, secrets))
    if not results:
        raise InputError(f"{path} holds no results.")
    return results


def import_results(store: Store, results: Sequence[BatchResult], path: Path, secrets: Secrets) -> Imported:
    """Stores each awaited reply, and says what became of the lines. A second import changes nothing."""
    run_id, roster, known = store.run_id, store.settings.roster, store.requests()
    found = ((re.fullmatch(id_pattern(run_id), result.custom_id), result) for result in results)
    own = [(int(match[1]), result) for match, result in found if match and int(match[1]) in known]
    if not own:
        raise InputError(
            f"{path} answers no request of this run: its ids are like {secrets.blank(results[0].custom_id)!r}, "
            f"and this run's start with 'kiln-{run_id}-'."
        )
    still_open = set(store.open_requests())
    before = len(still_open)
    with store.transaction():
        for number, result in own:
            if isinstance(result.outcome, Reply) and number in still_open:
                attempt = store.attempt(number)
                assert attempt.prompt
                reply = secrets.blank_reply(result.outcome, attempt.prompt)
                if result.custom_id != custom_id(run_id, attempt):  # it answers the request as it was before
                    store.update_attempt(number, model=reply.model)
                elif (model := model_of(attempt, roster)).name == attempt.model:
                    reply = as_asked(reply, attempt.prompt, model, model.temperature)
                store.update_attempt(number, reply=reply)
                still_open.remove(number)
    notes = [f"Imported {before - len(still_open)} new replies from {len(results)} results."]
    if foreign := len(results) - len(own):
        notes.append(f"{foreign} results belong to another run, and were left out.")
    failed = [
        (n, result) for n, result in own if n in still_open and result.custom_id == custom_id(run_id, store.attempt(n))
    ]
    notes += [f"The request of attempt {number} failed, and stays open: {result.outcome}" for number, result in failed]
    return Imported(notes, {number for number, result in failed if result.too_long})


def model_of(attempt: Attempt, roster: Sequence[Model]) -> Model:
    """The one that the attempt names, or the first if that has left the run."""
    return next((model for model in roster if model.name == attempt.model), roster[0])


def _result(name: str, entry: dict[str, object], secrets: Secrets) -> BatchResult:
    partial = PartialReply("batch")
    try:
        read_body({"error": entry["error"]} if entry.get("error") else field(entry, "response", "body"), partial)
    except OverLimit as limit:
        return BatchResult(name, partial.as_reply(limit.finish_reason))
    except BadBody as error:
        status, body = field(entry, "response", "status_code"), secrets.blank_json(error.body)
        kind = kind_of(status if isinstance(status, int) else None, body, has_text=bool(partial.characters))
        if kind in FINISH_REASONS:
            return BatchResult(name, partial.as_reply(FINISH_REASONS[kind]))
        advice = " Give --api responses to write it for that API." * needs_responses(body)
        return BatchResult(name, (error_text(body) or str(error)) + advice, kind == "too_long")
    return BatchResult(name, partial.as_reply())
