import email.utils
import time

import pytest
from fake_endpoint import Answer, completion

from kernelkiln import InputError, SetupError
from kernelkiln.pipeline.replies import endpoint as module
from kernelkiln.pipeline.replies.chat import request_body
from kernelkiln.pipeline.replies.endpoint import Endpoint, asked_wait
from kernelkiln.records import Prompt, Settings

PROMPT = Prompt(system="s", user="u")


@pytest.fixture(autouse=True)
def no_backoff(monkeypatch):
    monkeypatch.setattr(module, "_backoff", lambda _: 0)


def ask(endpoint, **settings):
    return Endpoint(endpoint.url).complete(PROMPT, Settings(model="m", **settings))


def test_only_what_is_set_is_sent(endpoint):
    endpoint.script("one", "two")
    reply = ask(endpoint)
    ask(endpoint, temperature=0, max_tokens=9)
    assert (reply.text, reply.model, reply.prompt_tokens, reply.completion_tokens) == ("one", "m", 11, 7)
    assert set(endpoint.requests[0]) == {"model", "messages"}
    assert endpoint.requests[1] == endpoint.requests[0] | {"temperature": 0, "max_tokens": 9}
    assert request_body(PROMPT, Settings(max_tokens=9), for_openai=True)["max_completion_tokens"] == 9


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"choices": [{"message": {"content": None}}], "usage": None}, {"text": "", "prompt_tokens": None}),
        (completion("a", reasoning_content="draft"), {"text": "a", "reasoning": "draft"}),
        (completion(None, refusal="No."), {"text": "No.", "finish_reason": "refusal"}),
        (completion([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]), {"text": "ab"}),
        (completion("half \ud83d", "length"), {"text": "half ?", "finish_reason": "length"}),
    ],
)
def test_odd_replies_are_still_replies(endpoint, body, expected):
    endpoint.script(Answer(body))
    assert ask(endpoint).model_dump(include=set(expected)) == expected


@pytest.mark.parametrize(
    "failure",
    [
        Answer({}, 429, {"retry-after-ms": "1"}),
        Answer("", 503),
        Answer("<html>"),
        Answer('{"cho'),
        Answer({"error": "x"}),
    ],
)
def test_a_failure_that_may_heal_is_tried_five_times_in_all(endpoint, failure):
    endpoint.script(failure, "healed", *[failure] * 9)
    assert ask(endpoint).text == "healed"
    with pytest.raises(SetupError, match=endpoint.url):
        ask(endpoint)
    assert len(endpoint.requests) == 2 + 5


@pytest.mark.parametrize(
    ("status", "error", "words"),
    [
        (401, {"message": "Bad key sk-secret-value"}, r"Bad key \[key\] Check OPENAI_API_KEY"),
        (429, {"message": "No credit", "type": "insufficient_quota", "code": None}, "429: No credit"),
        (400, {"message": "maximum context length is 8"}, "maximum context length"),
        (404, "no such model", "Check --model"),
    ],
)
def test_a_failure_that_never_heals_is_not_retried(endpoint, monkeypatch, status, error, words):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret-value")
    endpoint.script(Answer({"error": error}, status))
    with pytest.raises(SetupError, match=words):
        ask(endpoint)
    assert len(endpoint.requests) == 1


def test_a_server_that_has_gone(endpoint):
    endpoint.shutdown()
    endpoint.server_close()
    with pytest.raises(SetupError, match=f"Cannot reach {endpoint.url}"):
        ask(endpoint)


def test_an_address_without_its_scheme():
    with pytest.raises(InputError, match="must be a URL"):
        Endpoint("127.0.0.1:8000/v1")


def test_the_wait_that_a_server_asks_for():
    assert asked_wait({"retry-after-ms": "250", "retry-after": "9"}) == 0.25
    assert [asked_wait({"retry-after": text}) for text in ("3", "-1", "1e9", "nan", "soon")] == [3, 0, 120, None, None]
    assert asked_wait({"retry-after": email.utils.formatdate(time.time() + 100)}) == pytest.approx(100, abs=30)
