import itertools
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from fake_endpoint import DONE, Answer, Stream, chunk, completion, response, response_stream
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scripted_pool import replies

from kernelkiln import SetupError, open_run
from kernelkiln.pipeline.llm import apis, connection
from kernelkiln.pipeline.llm.endpoint import Endpoint
from kernelkiln.pipeline.llm.replies import PartialReply
from kernelkiln.pipeline.llm.retries import BadBody, ReplyInterrupted, classify_error, error_text, refused_parameter
from kernelkiln.records import Model, Prompt

PROMPT = Prompt(system="s", user="u")
# All of a kernel's code, so that only the stream's end can tell that the reply is not whole.
(CODE,) = replies(30)
LOST = {"code": 502, "message": "Provider disconnected"}
BROKEN = {
    "the connection drops": Answer(Stream([chunk(CODE)], dies=True)),
    "the stream just ends": Answer(Stream([chunk(CODE)])),
    "half an event": Answer(Stream([chunk(CODE), 'data: {"choices": [{"finish_reason": "stop"'])),
    "an error event": Answer(Stream([chunk(CODE), {"error": LOST}, DONE])),
    "an error beside a choice": Answer(Stream([chunk(CODE), chunk("", "error") | {"error": LOST}])),
    "an error in a choice": Answer({"choices": [{"message": {"content": CODE}, "error": LOST}]}, ignores_stream=True),
    "no resources": Answer(completion(CODE, "insufficient_system_resource")),
    "aborted": Answer(completion(CODE, "aborted"), ignores_stream=True),
    "abort": Answer(completion(CODE, "abort")),
    "a response that ends early": Answer(Stream([*response_stream(response(CODE))[:-1], DONE])),
    "a response that fails": Answer(response(CODE, "failed", error={"code": "server_error", "message": "Lost."})),
    "a response's error event": Answer(Stream([*response_stream(response(CODE))[:-1], {"type": "error"} | LOST])),
}


def ask(endpoint, **options):
    return Endpoint(endpoint.url).complete(PROMPT, Model(name="m", **options))


@pytest.mark.parametrize("how", BROKEN)
def test_a_reply_that_breaks_off_is_paid_for_and_asked_for_again(search, endpoint, how):
    endpoint.script(BROKEN[how], *replies(50))
    run = search(attempts=1, api="responses" if "response" in how else "chat", prices={"input": 1e6, "output": 1e6})
    (attempt,) = run.attempts
    (broken,) = attempt.reply.broken_tries
    assert attempt.time_us == pytest.approx(50) and endpoint.requests[0] == endpoint.requests[1]
    assert broken.completion_tokens >= len(CODE) // 3
    assert run.spending.money == pytest.approx(18 + broken.prompt_tokens + broken.completion_tokens)
    assert "in 1 try that broke off" in str(run.spending) and "the reply broke off" in str(search.notes)


def test_broken_tries_use_up_the_budget_over_all_commands(search, endpoint):
    endpoint.improvise = lambda _: Answer(Stream([chunk("x" * 30_000)], dies=True))
    for _ in range(2):
        (attempt,) = search(attempts=1, max_tokens=10_000, budget={"tokens": 35_000}).attempts
        assert (attempt.status, len(attempt.prompt.broken_tries), len(endpoint.requests)) == ("needs_reply", 2, 2)


def test_five_broken_tries_stop_the_run_and_leave_the_request_open(search, endpoint, tmp_path):
    endpoint.improvise = lambda _: BROKEN["the connection drops"]
    with pytest.raises(SetupError, match="broke off 5 times"):
        search(attempts=1)
    assert (len(endpoint.requests), open_run(tmp_path / "run").attempt(1).status) == (5, "needs_reply")
    endpoint.script(*replies(50))
    assert search().spending.broken_tries == 5


def test_an_error_before_the_reply_begins_costs_nothing(search, endpoint):
    limited = chunk("", "error") | {"error": {"code": 429, "message": "Rate limit exceeded"}}
    endpoint.script(Answer(Stream([": PROCESSING\n\n", limited])), Answer(Stream([], dies=True)), *replies(50))
    assert search(attempts=1).spending.broken_tries == 0 and len(endpoint.requests) == 3


def test_a_stream_that_loses_only_its_counts_is_whole(endpoint):
    endpoint.script(Answer(Stream([chunk("a"), chunk("b", "stop")], dies=True)))
    assert ask(endpoint).model_dump(include={"text", "prompt_tokens"}) == {"text": "ab", "prompt_tokens": None}


def test_a_stream_without_a_finish_reason_counts_as_cut_off(search, endpoint):
    endpoint.script(*(Answer(Stream([chunk(text), DONE])) for text in (CODE, CODE[:-20])))
    whole, half = search(attempts=2).attempts
    assert whole.status == "passed" and "cut off (no finish reason)" in half.reason


@pytest.mark.parametrize("stream", [True, False])
def test_silence_breaks_a_reply_off(endpoint, stream):
    endpoint.script(Answer(Stream([chunk("a"), endpoint.closing])) if stream else Answer("", held=True))
    with pytest.raises(ReplyInterrupted, match=r"sent nothing for .* \(idle_minutes\)"):
        ask(endpoint, stream=stream, idle_minutes=0.002)


@pytest.mark.parametrize("how", ["silent", "chatty", "held"])
def test_a_reply_is_cut_off_at_its_time_limit(endpoint, how):
    rest = [endpoint.closing] if how == "silent" else itertools.repeat(": PROCESSING\n\n")
    endpoint.script(Answer(Stream(itertools.chain([chunk("a")], rest)), held=how == "held"))
    assert ask(endpoint, reply_minutes=0.005).finish_reason == "at reply_minutes"


def test_a_reply_is_cut_off_at_its_size_limit(endpoint, monkeypatch):
    monkeypatch.setattr("kernelkiln.pipeline.llm.replies.MAX_REPLY_CHARACTERS", 10)
    monkeypatch.setattr(connection, "MAX_BODY_BYTES", 1000)
    endpoint.script(Answer(Stream(itertools.repeat(chunk("abc")))), Answer(Stream(itertools.repeat("[1, "))))
    assert [(reply.text, reply.finish_reason) for reply in (ask(endpoint), ask(endpoint))] == [
        ("abcabcabca", "at the size limit"),
        ("", "at the size limit"),
    ]
    endpoint.script(Answer(Stream(itertools.chain([chunk("a"), "data: "], itertools.repeat("x" * 100)))))
    with pytest.raises(ReplyInterrupted, match="exceeded"):
        ask(endpoint)


@pytest.mark.parametrize("through_a_proxy", [False, True])
def test_the_socket_has_keepalive_and_closing_ends_the_request(endpoint, other, monkeypatch, through_a_proxy):
    if through_a_proxy:
        monkeypatch.setenv("http_proxy", endpoint.url.removesuffix("/v1"))
        monkeypatch.setenv("no_proxy", "")
    endpoint.script(Answer(Stream([chunk("a"), endpoint.closing])))
    client, begun = Endpoint(other.url if through_a_proxy else endpoint.url), threading.Event()
    with ThreadPoolExecutor(1) as threads:
        asking = threads.submit(client.complete, PROMPT, Model(name="m"), lambda _: begun.set())
        try:
            assert begun.wait(60)
            ours = [c for c in psutil.Process().net_connections() if c.raddr and c.raddr.port == endpoint.server_port]
            with socket.fromfd(ours[0].fd, socket.AF_INET, socket.SOCK_STREAM) as live:
                assert live.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
                assert live.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL) == 20
        finally:
            client.close()
        assert asking.result(60).text == "a"


def test_streaming_can_be_turned_off_and_a_server_may_ignore_it(endpoint):
    mislabelled = {"Content-Type": "text/event-stream"}
    endpoint.script(
        "one",
        Answer(completion("two"), ignores_stream=True),
        Answer("\n\n " + json.dumps(completion("three")), headers=mislabelled),
        Answer(f"data: {json.dumps(chunk('four', 'stop'))}", headers={"Content-Type": "text/plain"}),
    )
    assert [ask(endpoint, stream=stream).text for stream in (False, True, True, True)] == [
        *("one", "two", "three", "four")
    ]
    assert set(endpoint.requests[0]) == {"model", "messages"}


@pytest.mark.parametrize(
    ("status", "body", "left"),
    [
        (400, {"error": {"message": "Your organization must be verified to stream this model."}}, set()),
        (400, {"error": {"message": "No.", "param": "stream"}}, set()),
        (500, {"error": "Streaming is not supported"}, set()),
        (400, {"error": {"message": "Unknown parameter: 'stream_options'."}}, {"stream"}),
        (422, {"detail": [{"loc": ["body", "stream_options"], "msg": "Extra inputs are not permitted"}]}, {"stream"}),
    ],
)
def test_what_a_server_refuses_of_streaming_is_left_out_for_good(endpoint, status, body, left):
    endpoint.script(Answer(body, status), "one", "two")
    client = Endpoint(endpoint.url)
    assert [client.complete(PROMPT, Model(name="m")).text for _ in range(2)] == ["one", "two"]
    assert [set(request) - {"model", "messages"} for request in endpoint.requests[1:]] == [left] * 2


def test_an_outage_that_mentions_the_stream_does_not_turn_it_off(endpoint):
    endpoint.script(Answer({"error": "unknown stream error"}, 502), "one")
    assert ask(endpoint).text == "one" and endpoint.requests[1]["stream"]


def test_a_key_that_is_split_over_events_is_redacted(endpoint, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-dummy-value")
    endpoint.script(Answer(completion("sk-dummy-value", reasoning="sk-dummy-value")))
    assert ask(endpoint).model_dump(include={"text", "reasoning"}) == {"text": "[key]", "reasoning": "[key]"}


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.text(), min_size=1, max_size=5), st.sampled_from(["\n", "\r\n"]), st.integers(1, 40))
def test_any_text_comes_through_however_the_bytes_are_split(endpoint, texts, ending, size):
    events = [*map(chunk, texts), chunk(None, "stop")]
    wire = "".join(f": ping{ending}data:{json.dumps(e, ensure_ascii=False)}{ending * 2}" for e in events).encode()
    endpoint.script(Answer(Stream([wire[start : start + size] for start in range(0, len(wire), size)])))
    assert ask(endpoint).text == "".join(texts)


def test_a_character_whose_surrogates_come_apart(endpoint):
    endpoint.script(Answer(Stream([chunk("\ud83d"), chunk("\ude00", "stop")])))
    assert ask(endpoint).text == "\U0001f600"


WORDS = st.sampled_from(
    [
        "choices",
        "delta",
        "message",
        "content",
        "text",
        "finish_reason",
        "usage",
        "prompt_tokens",
        "total_tokens",
        "error",
        "metadata",
        "raw",
        "type",
        "code",
        "param",
        "output",
        "response",
        "status",
        "object",
        "model",
        "response.completed",
        "response.output_text.delta",
        "incomplete",
    ]
)
BODIES = st.recursive(
    st.none() | st.booleans() | st.integers() | WORDS | st.just("\ud83d"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=4),
)


@settings(max_examples=300)
@given(BODIES, st.sampled_from([apis.read_body, apis.read_event]))
def test_any_json_is_a_reply_that_can_be_stored_or_an_error_that_can_be_shown(body, read):
    partial = PartialReply("endpoint")
    try:
        read(body, partial)
    except BadBody as error:
        assert classify_error(None, error.body) == "transient" and refused_parameter(error.body) is None
        assert len(error_text(error.body).encode()) <= 400
    reply = partial.as_reply()
    assert reply.model_validate_json(reply.model_dump_json()) == reply
