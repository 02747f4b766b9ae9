import email.utils
import time

import pytest
from fake_endpoint import Answer, completion
from hypothesis import given
from hypothesis import strategies as st

from kernelkiln import InputError, SetupError
from kernelkiln.pipeline.llm import retries as module
from kernelkiln.pipeline.llm.apis import request_body
from kernelkiln.pipeline.llm.endpoint import Endpoint
from kernelkiln.pipeline.llm.retries import PromptTooLong, retry_after_seconds
from kernelkiln.records import Model, Prices, Prompt

PROMPT = Prompt(system="s", user="u")
USAGE = {
    "prompt_tokens": 1000,
    "completion_tokens": 100,
    "prompt_tokens_details": {"cached_tokens": 600},
    "completion_tokens_details": {"reasoning_tokens": 70},
}
STREAMING = {"stream": True, "stream_options": {"include_usage": True}}


def ask(endpoint, **settings):
    return Endpoint(endpoint.url).complete(PROMPT, Model(name="m", **settings))


def test_only_what_is_set_is_sent(endpoint):
    endpoint.script("one", "two")
    reply = ask(endpoint)
    ask(endpoint, temperature=0, max_tokens=9)
    assert (reply.text, reply.model, reply.prompt_tokens, reply.completion_tokens) == ("one", "m", 11, 7)
    assert set(endpoint.requests[0]) == {"model", "messages", *STREAMING}
    assert endpoint.requests[1] == endpoint.requests[0] | {"temperature": 0, "max_tokens": 9}
    assert request_body(PROMPT, Model(name="m", max_tokens=9), "max_completion_tokens")["max_completion_tokens"] == 9


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"choices": [{"message": {"content": None}}], "usage": None}, {"text": "", "prompt_tokens": None}),
        (completion("a", reasoning_content="draft"), {"text": "a", "reasoning": "draft"}),
        (completion(None, refusal="No."), {"text": "No.", "finish_reason": "refusal"}),
        (completion([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]), {"text": "ab"}),
        (completion("half \ud83d", "length"), {"text": "half ?", "finish_reason": "length"}),
        (completion("a", reasoning="draft"), {"text": "a", "reasoning": "draft"}),
        (completion("a") | {"usage": USAGE | {"total_tokens": 9000}}, {"completion_tokens": 8000}),
        (completion("a") | {"usage": {"prompt_tokens": 0, "completion_tokens": 0}}, {"completion_tokens": None}),
        (completion("a", "unheard_of"), {"finish_reason": "unheard_of"}),
        (completion("a") | {"usage": {"prompt_tokens_details": None}}, {"cached_tokens": None}),
        (completion("a") | {"usage": USAGE}, {"cached_tokens": 600, "reasoning_tokens": 70, "cost": None}),
    ],
)
@pytest.mark.parametrize("stream", [True, False])
def test_odd_replies_are_still_replies(endpoint, body, expected, stream):
    endpoint.script(Answer(body))
    assert ask(endpoint, stream=stream).model_dump(include=set(expected)) == expected


@pytest.mark.parametrize(
    "failure",
    [
        Answer({"error": "upstream request took too long"}, 500, {"retry-after-ms": "1"}),
        Answer("", 503),
        Answer("<html>"),
        Answer('{"cho'),
        Answer({"error": "x"}),
        Answer({"choices": None, "error": {"code": 502, "message": "upstream"}}),
        Answer({}),
        Answer('{"choices": [', headers={"Content-Length": "999"}),
    ],
)
def test_a_transient_failure_is_tried_five_times_in_all(endpoint, failure):
    endpoint.script(failure, "healed", *[failure] * 9)
    assert ask(endpoint).text == "healed"
    with pytest.raises(SetupError, match=endpoint.url):
        ask(endpoint)
    assert len(endpoint.requests) == 2 + 5


@pytest.mark.parametrize(
    ("status", "error", "phrase"),
    [
        (401, {"message": "Bad key sk-secret-value"}, r"Bad key \[key\] Check OPENAI_API_KEY"),
        (429, {"message": "No credit", "type": "insufficient_quota", "code": None}, "429: No credit"),
        (429, {"message": "Over", "code": "insufficient_quota"}, "429: Over"),
        (429, {"message": "Over", "code": "project_spend_limit_exceeded"}, "429: Over"),
        (429, {"message": "You have reached your spend limit", "code": None}, "spend limit"),
        (402, {"message": "Pay"}, "402: Pay"),
        (200, {"message": "No credit", "code": 402}, "No credit"),
        (400, {"message": "temperature must be under 2", "param": "temperature"}, "under 2"),
        (404, "no such model", "Check --model.* --api responses"),
        (403, {"message": "Budget limit exceeded", "metadata": {"limit_source": "key_limit"}}, "403: Budget"),
        (400, {"message": "Provider error", "metadata": {"raw": '{"error": {"message": "Why"}}'}}, "error: Why"),
        (400, {"message": "x" * 390 + "sk-secret-value"}, r"x\[key\]"),
        (400, {"message": "temperature can be only 1.5 at most", "param": "temperature"}, "at most$"),
        (400, {"message": "Invalid argument."}, "give --no-stream"),
    ],
)
def test_a_permanent_failure_is_not_retried(endpoint, monkeypatch, status, error, phrase):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret-value")
    endpoint.script(Answer({"error": error}, status))
    with pytest.raises(SetupError, match=phrase):
        ask(endpoint, temperature=3)
    assert len(endpoint.requests) == 1


def test_reasoning_effort_and_an_extra_body_are_sent(endpoint):
    endpoint.script("one")
    ask(endpoint, reasoning_effort="high", extra_body={"top_k": 5, "template": {"thinking": True}})
    sent = {key: value for key, value in endpoint.requests[0].items() if key != "messages"}
    assert sent == {"model": "m", "reasoning_effort": "high", "top_k": 5, "template": {"thinking": True}} | STREAMING
    assert endpoint.user_message(0) == "u"


def test_cost_is_known_only_with_prices_and_counts(endpoint):
    endpoint.script(*[Answer(completion("a") | {"usage": usage}) for usage in (USAGE, USAGE, None)])
    prices = {"input": 2, "output": 10}
    assert ask(endpoint, prices=prices).cost == pytest.approx(0.003)
    assert ask(endpoint, prices=prices | {"cached_input": 0.5}).cost == pytest.approx(0.0021)
    assert ask(endpoint, prices=prices).cost is None


def test_a_parameter_that_the_model_refuses_is_dropped_or_renamed_for_good(endpoint):
    def refusal(name, phrase):
        return Answer({"error": {"message": f"Unsupported parameter: '{name}'. {phrase}", "param": name}}, 400)

    endpoint.script(refusal("max_tokens", "Use 'max_completion_tokens'."), refusal("temperature", ""), "one", "two")
    notes = []
    client, model = Endpoint(endpoint.url, notify=notes.append), Model(name="m", temperature=0.5, max_tokens=9)
    assert [client.complete(PROMPT, model).temperature for _ in range(2)] == [None, None]
    assert [set(request) - {"model", "messages", *STREAMING} for request in endpoint.requests[2:]] == [
        {"max_completion_tokens"}
    ] * 2
    assert notes == ["m takes no temperature, so none is sent."]


@pytest.mark.parametrize(
    ("status", "body"),
    [
        (400, {"error": {"message": "No.", "code": "context_length_exceeded"}}),
        (400, {"error": {"message": "No.", "code": 400, "type": "exceed_context_size_error"}}),
        (400, {"object": "error", "message": "This model's maximum context length is 8192 tokens."}),
        (400, {"error": {"message": "prompt is too long: 9 tokens > 8 maximum"}}),
        (200, {"error": {"message": "maximum context length", "code": 400}}),
        (413, "<html>"),
        (429, {"error": {"message": "Request too large for m on tokens per min (TPM): Limit 9, Requested 10."}}),
        (400, {"error": {"message": "Provider returned error", "metadata": {"raw": '{"error": "prompt too long"}'}}}),
        (400, {"error": {"message": "No.", "metadata": {"error_type": "context_length_exceeded"}}}),
    ],
)
def test_a_full_context_is_told_from_other_failures(endpoint, status, body):
    endpoint.script(Answer(body, status))
    with pytest.raises(PromptTooLong):
        ask(endpoint)
    assert len(endpoint.requests) == 1


@pytest.mark.parametrize(
    "phrase",
    [
        "`temperature` may only be set to 1 when thinking is enabled.",
        "invalid temperature: only 1 is allowed for this model",
        "Unsupported value: 'temperature' does not support 0.5 with this model.",
        "`temperature` is deprecated for this model.",
    ],
)
def test_each_wording_of_a_refused_temperature(endpoint, phrase):
    endpoint.script(Answer({"error": {"message": phrase}}, 400), "one")
    assert ask(endpoint, temperature=0.5).temperature is None
    assert ["temperature" in request for request in endpoint.requests] == [True, False]


def test_tokens_written_to_the_cache_cost_more(endpoint):
    usage = USAGE | {"prompt_tokens_details": {"cached_tokens": 600, "cache_write_tokens": 300}}
    endpoint.improvise = lambda _: Answer(completion("a") | {"usage": usage})
    prices = {"input": 2, "output": 10, "cached_input": 0.5}
    reply = ask(endpoint, prices=prices)
    assert reply.cache_write_tokens == 300
    assert reply.cost == pytest.approx((100 * 2 + 600 * 0.5 + 300 * 2.5 + 100 * 10) / 1e6)
    assert ask(endpoint, prices=prices | {"cache_write": 4}).cost == pytest.approx(reply.cost + 300 * 1.5 / 1e6)


@given(*[st.integers(0, 10**6)] * 3)
def test_each_token_of_a_prompt_is_priced_once(sent, cached, written):
    prices = Prices(input=3, output=0, cached_input=3, cache_write=3)
    assert prices.of(sent, 0, cached, written) == pytest.approx(3 * sent / 1e6)


def test_an_address_keeps_its_query_and_does_not_show_it(endpoint):
    endpoint.script(Answer({"error": "Bad code dummy-function-code"}, 401))
    with pytest.raises(SetupError, match=rf"^{endpoint.url} answered 401: Bad code \[key\]"):
        Endpoint(f"{endpoint.url}/?code=dummy-function-code&a=b%2Fc").complete(PROMPT, Model(name="m"))
    assert endpoint.paths == ["/v1/chat/completions?code=dummy-function-code&a=b%2Fc"]


@pytest.mark.parametrize(("counted", "warnings"), [(2048, 1), (7500, 0), (11, 0)])
def test_a_server_that_cuts_prompts_silently_is_noticed(endpoint, counted, warnings):
    endpoint.improvise = lambda _: Answer(completion("a") | {"usage": {"prompt_tokens": counted}})
    notes = []
    client = Endpoint(endpoint.url, notify=notes.append)
    for _ in range(2):
        client.complete(Prompt(system="s", user="word " * 6000), Model(name="m"))
    assert len(notes) == warnings


def test_an_outage_of_a_server_that_has_answered_is_waited_out(endpoint, monkeypatch):
    endpoint.script("one", *[Answer("", 503)] * 9, "two", *[Answer("", 503)] * 99)
    client = Endpoint(endpoint.url)
    assert [client.complete(PROMPT, Model(name="m")).text for _ in range(2)] == ["one", "two"]
    monkeypatch.setattr(module, "_backoff", lambda _: 0.01)
    with pytest.raises(SetupError, match="503"):
        client.complete(PROMPT, Model(name="m", retry_minutes=0.001))
    assert 5 <= len(endpoint.requests) - 11 <= 9


def test_a_rate_limit_is_waited_out_from_the_first_request(endpoint):
    endpoint.script(*[Answer([{"error": {"code": 429, "message": "You exceeded your current quota"}}], 429)] * 9, "one")
    assert ask(endpoint).text == "one"


def test_the_wait_that_is_asked_for_is_kept(endpoint, monkeypatch):
    waits = []
    monkeypatch.setattr("tenacity.sleep_using_event", lambda _: waits.append)
    endpoint.script(Answer({}, 429, {"Retry-After": "7"}), Answer({}, 429, {"retry-after-ms": "250"}), "one")
    assert (ask(endpoint).text, waits) == ("one", [7, 0.25])


def test_a_server_that_has_gone(endpoint):
    endpoint.shutdown()
    endpoint.server_close()
    with pytest.raises(SetupError, match=f"Cannot reach {endpoint.url}"):
        ask(endpoint)


def test_an_address_without_its_scheme():
    with pytest.raises(InputError, match="must be a URL"):
        Endpoint("127.0.0.1:8000/v1")


def test_the_wait_that_a_server_asks_for():
    assert retry_after_seconds({"retry-after-ms": "250", "retry-after": "9"}) == 0.25
    assert [retry_after_seconds({"retry-after": text}) for text in ("3", "-1", "1e9", "nan", "soon")] == [
        3,
        0,
        120,
        None,
        None,
    ]
    assert retry_after_seconds({"retry-after": email.utils.formatdate(time.time() + 100)}) == pytest.approx(100, abs=30)
