import pytest
from fake_endpoint import Answer, Stream, response, response_stream
from scripted_pool import replies

from kernelkiln.pipeline.llm.endpoint import Endpoint
from kernelkiln.records import Model, Prompt

PROMPT = Prompt(system="s", user="u")
USAGE = {
    "input_tokens": 1000,
    "input_tokens_details": {"cached_tokens": 600, "cache_write_tokens": 300},
    "output_tokens": 100,
    "output_tokens_details": {"reasoning_tokens": 70},
    "total_tokens": 1100,
}


@pytest.mark.parametrize("stream", [True, False])
def test_a_request_is_not_stored_and_a_reply_has_its_reasoning_and_counts(endpoint, stream):
    body = response("answer", usage=USAGE, model="m-dated")
    body["output"].insert(0, {"type": "reasoning", "summary": [{"type": "summary_text", "text": "draft"}]})
    endpoint.script(Answer(body))
    options = {"max_tokens": 99, "reasoning_effort": "high", "extra_body": {"reasoning": {"summary": "auto"}}}
    reply = Endpoint(endpoint.url).complete(PROMPT, Model(name="m", api="responses", stream=stream, **options))
    assert endpoint.paths == ["/v1/responses"]
    assert endpoint.requests[0] == ({"stream": True} if stream else {}) | {
        "model": "m",
        "instructions": "s",
        "input": "u",
        "max_output_tokens": 99,
        "reasoning": {"effort": "high", "summary": "auto"},
        "store": False,
    }
    assert (reply.text, reply.reasoning, reply.model, reply.finish_reason) == ("answer", "draft", "m-dated", "stop")
    counts = ("prompt", "cached", "cache_write", "completion", "reasoning")
    assert [getattr(reply, f"{name}_tokens") for name in counts] == [1000, 600, 300, 100, 70]


def test_a_last_event_without_its_output_keeps_what_was_streamed(endpoint):
    events = [*response_stream(response("answer"))[:-1], response_stream(response("", output=[]))[-1]]
    endpoint.script(Answer(Stream([*events, endpoint.closing])))
    assert Endpoint(endpoint.url).complete(PROMPT, Model(name="m", api="responses")).text == "answer"


@pytest.mark.parametrize(
    ("status", "phrase"),
    [
        (404, "This model is only supported in v1/responses and not in v1/chat/completions."),
        (404, "This is not a chat model and thus not supported in the v1/chat/completions endpoint."),
        (400, "The chatCompletion operation does not work with the specified model, m."),
    ],
)
def test_a_model_that_exists_only_there_works_without_the_setting(search, endpoint, status, phrase):
    endpoint.script(Answer({"error": {"message": phrase, "param": "model"}}, status), *replies(50, 40))
    assert [attempt.status for attempt in search(attempts=2).attempts] == ["passed"] * 2
    assert endpoint.paths == ["/v1/chat/completions", "/v1/responses", "/v1/responses"]
    assert sum('api = "responses"' in note for note in search.notes) == 1


def test_the_command_line_sets_the_api_and_streaming_and_the_run_remembers_them(command, endpoint, leaky_file):
    endpoint.script("No code.", "No code.")
    common = ["--out", "r", "--base-url", endpoint.url, "--attempts"]
    assert command("run", leaky_file, *common, 1, "--model", "m", "--api", "responses", "--no-stream").status == 0
    assert command("run", *common, 2).status == 0
    assert [set(request) for request in endpoint.requests] == [{"model", "instructions", "input", "store"}] * 2
