"""A filtered or cut-off reply costs one attempt, in every form that providers give it."""

import json

import pytest
from fake_endpoint import DONE, Answer, Stream, chunk, completion, response
from scripted_pool import RemotePool, replies

from kernelkiln import open_run
from kernelkiln.pipeline.start import advance

FILTERED, CUT_OFF = "gave no answer", "cut off at the token limit"


def error(message, **fields):
    return {"error": {"message": message, **fields}}


def without_a_message(finish_reason):
    return {"choices": [{"finish_reason": finish_reason, "index": 0}]}


def incomplete(reason):
    return response("Idea:", "incomplete", incomplete_details={"reason": reason})


LIMIT_REACHED = error("Could not finish the message because max_tokens or model output limit was reached.")
FORMS = {
    "OpenRouter's moderation": (403, error("Flagged.", code=403, metadata={"reasons": ["x"]}), FILTERED),
    "OpenRouter's guardrail": (403, error("Request blocked", code=403, metadata={"patterns": ["x"]}), FILTERED),
    "OpenRouter's refusal": (200, error("No.", code=403, metadata={"error_type": "refusal"}), FILTERED),
    "OpenRouter's limit": (400, error("No.", code=400, metadata={"error_type": "max_tokens_exceeded"}), CUT_OFF),
    "Gemini's filter": (200, without_a_message("content_filter: PROHIBITED_CONTENT"), FILTERED),
    "Gemini's recitation": (200, without_a_message("content_filter: RECITATION"), FILTERED),
    "Gemini's limit": (200, without_a_message("length"), CUT_OFF),
    "OpenAI's limit": (400, LIMIT_REACHED, CUT_OFF),
    "Azure's filter": (400, error("No.", code="content_filter"), FILTERED),
    "Anthropic's filter": (400, error("Output blocked by content filtering policy"), FILTERED),
    "a filter's finish reason": (200, completion("Idea:", "content_filter"), FILTERED),
    "a response's limit": (200, incomplete("max_output_tokens"), CUT_OFF),
    "a response's filter": (200, incomplete("content_filter"), FILTERED),
    "a response's policy": (200, response("", "failed", error={"code": "bio_policy", "message": "No."}), FILTERED),
    "a response's refusal": (
        200,
        response("", output=[{"type": "message", "content": [{"refusal": "No."}]}]),
        FILTERED,
    ),
}


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("form", FORMS)
def test_in_an_endpoints_answer(search, endpoint, form, stream):
    status, body, words = FORMS[form]
    endpoint.script(Answer(body, status), *replies(50))
    first, second = search(attempts=2, stream=stream, api="responses" if "response" in form else "chat").attempts
    assert (first.status, second.status, len(endpoint.requests)) == ("no_code", "passed", 2) and words in first.reason


@pytest.mark.parametrize("form", FORMS)
def test_in_a_batchs_results(search, tmp_path, form):
    status, body, words = FORMS[form]
    folder = search(batch=True, attempts=2, width=2).folder
    first, second = (json.loads(line)["custom_id"] for line in (folder / "requests.jsonl").read_text().splitlines())
    answered = {"response": {"status_code": status, "body": body}}
    lines = [{"custom_id": first} | answered, {"custom_id": second} | (answered if status == 200 else body)]
    (file := tmp_path / "results.jsonl").write_text("\n".join(map(json.dumps, lines)))
    advance([], folder, {}, replies=file, open_pool=RemotePool)
    assert [(a.status, words in a.reason) for a in open_run(folder).attempts] == [("no_code", True)] * 2


@pytest.mark.parametrize(
    ("end", "words"),
    [
        ({"choices": [{"index": 0, "finish_reason": "content_filter", "content_filter_results": {}}]}, FILTERED),
        (error("Output blocked by content filtering policy"), FILTERED),
        (chunk("", "error") | error("No.", code=400, metadata={"error_type": "context_length_exceeded"}), CUT_OFF),
    ],
)
def test_halfway_through_a_stream(search, endpoint, end, words):
    endpoint.script(Answer(Stream([chunk("Idea: half"), end, DONE])))
    (attempt,) = search(attempts=1).attempts
    assert words in attempt.reason and attempt.reply.text == "Idea: half"


def test_a_reply_that_used_up_its_tokens_unseen_counts_them(search, endpoint):
    endpoint.improvise = lambda _: Answer(LIMIT_REACHED, 400)
    assert len(search(attempts=6, max_tokens=100_000, budget={"tokens": 250_000}).attempts) == 2
