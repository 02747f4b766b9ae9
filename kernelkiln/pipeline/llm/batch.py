"""Imports results from files in OpenAI's batch format."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelkiln.errors import InputError
from kernelkiln.pipeline.llm.apis import read_body
from kernelkiln.pipeline.llm.failures import FINISH_REASONS, BadBody, classify_error, error_text, needs_responses
from kernelkiln.pipeline.llm.keys import Secrets
from kernelkiln.pipeline.llm.partial import OverLimit, PartialReply, annotate, field
from kernelkiln.records import Attempt, Model, Reply
from kernelkiln.runs.storage.store import Store
from kernelkiln.tasks.text import json_values, read_text

# Results are larger than their requests.
MAX_RESULTS_BYTES = 2**30


@dataclass(frozen=True)
class BatchResult:
    custom_id: str
    outcome: Reply | str
    """The reply, or else the server's error message, which is only shown."""
    too_long: bool = False


@dataclass(frozen=True)
class ImportSummary:
    notes: list[str]
    too_long: set[int]
    """The attempts whose requests are still open because they exceeded the model's context."""


def custom_id(run_id: str, attempt: Attempt) -> str:
    """Gives a request's id. A revised request gets a new id, so that a reply to the old prompt can be told apart."""
    revision = attempt.prompt.revision if attempt.prompt else 0
    return f"kiln-{run_id}-{attempt.id}" + (f"-{revision}" if revision else "")


def id_pattern(run_id: str) -> str:
    """Gives a regex for every `custom_id` of a run. Its first group is the attempt's number."""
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


def import_results(store: Store, results: Sequence[BatchResult], path: Path, secrets: Secrets) -> ImportSummary:
    """Stores each awaited reply, and says what became of the lines. A second import changes nothing."""
    run_id, roster, known = store.run_id, store.settings.roster, store.requests()
    found = ((re.fullmatch(id_pattern(run_id), result.custom_id), result) for result in results)
    own = [(int(match[1]), result) for match, result in found if match and int(match[1]) in known]
    if not own:
        raise InputError(
            f"{path} answers no request of this run: its ids are like {secrets.redact(results[0].custom_id)!r}, "
            f"and this run's start with 'kiln-{run_id}-'."
        )
    still_open = set(store.open_requests())
    before = len(still_open)
    with store.transaction():
        for number, result in own:
            if isinstance(result.outcome, Reply) and number in still_open:
                attempt = store.attempt(number)
                assert attempt.prompt
                reply = secrets.redact_reply(result.outcome, attempt.prompt)
                if result.custom_id != custom_id(run_id, attempt):  # it answers the request as it was before
                    store.update_attempt(number, model=reply.model)
                elif (model := model_of(attempt, roster)).name == attempt.model:
                    reply = annotate(reply, attempt.prompt, model, model.temperature)
                store.update_attempt(number, reply=reply)
                still_open.remove(number)
    notes = [f"Imported {before - len(still_open)} new replies from {len(results)} results."]
    if foreign := len(results) - len(own):
        notes.append(f"{foreign} results belong to another run, and were left out.")
    unanswered = ((number, result) for number, result in own if number in still_open)
    failed = [(n, result) for n, result in unanswered if result.custom_id == custom_id(run_id, store.attempt(n))]
    notes += [f"The request of attempt {number} failed, and stays open: {result.outcome}" for number, result in failed]
    return ImportSummary(notes, {number for number, result in failed if result.too_long})


def model_of(attempt: Attempt, roster: Sequence[Model]) -> Model:
    """Gives the model that an attempt names, or the run's first model if that one is no longer in the run."""
    return next((model for model in roster if model.name == attempt.model), roster[0])


def _result(name: str, entry: dict[str, object], secrets: Secrets) -> BatchResult:
    partial = PartialReply("batch")
    try:
        read_body({"error": entry["error"]} if entry.get("error") else field(entry, "response", "body"), partial)
    except OverLimit as limit:
        return BatchResult(name, partial.as_reply(limit.finish_reason))
    except BadBody as error:
        status, body = field(entry, "response", "status_code"), secrets.redact_json(error.body)
        kind = classify_error(status if isinstance(status, int) else None, body, has_text=bool(partial.characters))
        if kind in FINISH_REASONS:
            return BatchResult(name, partial.as_reply(FINISH_REASONS[kind]))
        advice = " Give --api responses to write it for that API." if needs_responses(body) else ""
        return BatchResult(name, (error_text(body) or str(error)) + advice, kind == "too_long")
    return BatchResult(name, partial.as_reply())
