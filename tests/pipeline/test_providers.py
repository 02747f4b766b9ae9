"""Each recipe of docs/providers.md, against a loopback mock that answers in that provider's shape."""

import re
import tomllib
from dataclasses import dataclass
from urllib.parse import urlsplit

import pytest
from fake_endpoint import DONE, USAGE, Answer, Stream, chunk, response, response_stream
from samples import CHECKOUT
from scripted_pool import replies, write_tasks

from kernelkiln.pipeline.llm import providers
from kernelkiln.pipeline.llm.endpoint_check import check_endpoint

SECTIONS = re.split(r"^## ", (CHECKOUT / "docs/providers.md").read_text(), flags=re.MULTILINE)[1:]
RECIPES = {
    section.split("\n")[0] + ", dated" * number: recipe
    for section in SECTIONS
    for number, recipe in enumerate(re.findall(r"```toml\n(.*?)```", section, re.DOTALL))
}
KEYS = ("OPENAI", "ANTHROPIC", "GEMINI", "OPENROUTER", "AZURE_OPENAI")
STREAMING = {"stream": True, "stream_options": {"include_usage": True}}
COUNTS = {"choices": [], "usage": USAGE}


def from_openai(head, tail):
    return response_stream(response(head + tail))


def from_anthropic(head, tail):
    return [chunk(role="assistant"), chunk(head), {"type": "ping"}, chunk(tail), chunk(None, "stop"), COUNTS, DONE]


def from_gemini(head, tail):
    """Every chunk has counts, and the reasoning is only in their total."""
    early, late = ({"prompt_tokens": 11, "completion_tokens": n, "total_tokens": 11 + n + 3} for n in (2, 4))
    return [chunk(head, role="assistant") | {"usage": early}, chunk(tail, "stop") | {"usage": late}, DONE]


def from_openrouter(head, tail):
    thought, counts = chunk("", reasoning="draft"), chunk("") | {"usage": USAGE}
    return [": OPENROUTER PROCESSING\n\n", thought, chunk(head), chunk(tail), chunk("", "stop"), counts, DONE]


def from_azure(head, tail):
    """Azure's filter findings come in chunks without a choice or a delta, also after the end."""
    first = {"id": "", "model": "", "choices": [], "usage": None, "prompt_filter_results": [{"prompt_index": 0}]}
    findings = {"model": "", "choices": [{"index": 0, "finish_reason": None, "content_filter_results": {}}]}
    return [first, chunk(head), findings, chunk(tail), chunk(None, "stop"), findings, COUNTS, DONE]


def from_a_local_server(head, tail):
    return [chunk("", role="assistant", reasoning="draft"), chunk(head), chunk(tail), chunk("", "stop"), COUNTS, DONE]


@dataclass
class Documented:
    host: str
    path: str
    authorization: dict
    body: dict
    """The fields of the request's body, apart from the prompt."""
    stream: object


AZURE_BODY = {"model": "DEPLOYMENT", "max_completion_tokens": 32000} | STREAMING
DOCUMENTED = {
    "OpenAI": Documented(
        "https://api.openai.com",
        "/v1/responses",
        {"Authorization": "Bearer dummy-OPENAI"},
        {"model": "NAME", "max_output_tokens": 32000, "reasoning": {"effort": "high"}, "store": False, "stream": True},
        from_openai,
    ),
    "Anthropic": Documented(
        "https://api.anthropic.com",
        "/v1/chat/completions",
        {"Authorization": "Bearer dummy-ANTHROPIC"},
        {"model": "NAME", "max_tokens": 32000, "thinking": {"type": "enabled", "budget_tokens": 16000}} | STREAMING,
        from_anthropic,
    ),
    "Gemini": Documented(
        "https://generativelanguage.googleapis.com",
        "/v1beta/openai/chat/completions",
        {"Authorization": "Bearer dummy-GEMINI"},
        {"model": "NAME", "reasoning_effort": "high"} | STREAMING,
        from_gemini,
    ),
    "OpenRouter": Documented(
        "https://openrouter.ai",
        "/api/v1/chat/completions",
        {"Authorization": "Bearer dummy-OPENROUTER"},
        {"model": "AUTHOR/NAME", "reasoning_effort": "high", "max_tokens": 32000} | STREAMING,
        from_openrouter,
    ),
    "Azure": Documented(
        "https://RESOURCE.openai.azure.com",
        "/openai/v1/chat/completions",
        {"Authorization": "Bearer dummy-AZURE_OPENAI"},
        AZURE_BODY,
        from_azure,
    ),
    "Azure, dated": Documented(
        "https://RESOURCE.openai.azure.com",
        "/openai/deployments/DEPLOYMENT/chat/completions?api-version=2024-10-21",
        {"api-key": "dummy-AZURE_OPENAI"},
        AZURE_BODY,
        from_azure,
    ),
    "vLLM": Documented(
        "http://127.0.0.1:8000",
        "/v1/chat/completions",
        {"Authorization": "Bearer none"},
        {"model": "NAME", "top_k": 20} | STREAMING,
        from_a_local_server,
    ),
    "Ollama": Documented(
        "http://127.0.0.1:11434",
        "/v1/chat/completions",
        {"Authorization": "Bearer none"},
        {"model": "NAME", "max_tokens": 8000} | STREAMING,
        from_a_local_server,
    ),
}


@pytest.fixture
def recipe_for(endpoint, monkeypatch, tmp_path):
    """Writes the recipe as a run.toml. The mock takes the provider's place in it, and in the table of providers."""
    for name in KEYS:
        monkeypatch.setenv(f"{name}_API_KEY", f"dummy-{name}")

    def recipe_for(provider):
        host = DOCUMENTED[provider].host
        monkeypatch.setitem(providers.BY_DOMAIN, "127.0.0.1", providers.provider_at(host))
        text = RECIPES[provider].replace(f'"{host}/', f'"{endpoint.url.removesuffix("v1")}')
        settings = tomllib.loads(text)
        assert urlsplit(settings.get("models", [settings])[0]["base_url"]).port == endpoint.server_port
        write_tasks(tmp_path / "tasks", relu="x.relu()")
        (tmp_path / "run.toml").write_text(f'tasks = "tasks"\nattempts = 1\n{text}')
        return tmp_path / "run.toml"

    return recipe_for


@pytest.mark.parametrize("provider", sorted(RECIPES.keys() | DOCUMENTED.keys()))
def test_a_recipe_sends_what_its_provider_documents(search, endpoint, recipe_for, provider):
    documented, (text,) = DOCUMENTED[provider], replies(50)
    endpoint.script(Answer(Stream(documented.stream(text[:40], text[40:]))))
    (attempt,) = search(recipe_for(provider), model=None, base_url=None).attempts
    system, user = attempt.prompt.system, attempt.prompt.user
    messages = [{"role": "system", "content": system}, {"role": "user", "content": user}]
    prompt = {"instructions": system, "input": user} if provider == "OpenAI" else {"messages": messages}
    assert (endpoint.paths, endpoint.requests) == ([documented.path], [documented.body | prompt])
    (headers,) = endpoint.headers
    assert {name: headers[name] for name in ("Authorization", "api-key") if name in headers} == documented.authorization
    assert headers["Content-Type"] == "application/json"
    reply = attempt.reply
    assert (attempt.status, reply.text, reply.finish_reason) == ("passed", text, "stop")
    assert (reply.prompt_tokens, reply.completion_tokens) == (11, 7)


def test_what_anthropic_would_ignore_is_reported_and_not_recorded(search, endpoint, recipe_for):
    endpoint.script("No code.")
    run = search(recipe_for("Anthropic"), model=None, base_url=None, temperature=1.5, reasoning_effort="high")
    assert "reasoning_effort" not in endpoint.requests[0] and "ignores reasoning_effort" in str(search.notes)
    assert endpoint.requests[0]["temperature"] == run.attempt(1).reply.temperature == 1


@pytest.mark.parametrize("provider", ["Anthropic", "Azure"])
def test_doctor_ignores_a_model_list_without_usable_names(endpoint, recipe_for, provider):
    recipe_for(provider)
    assert check_endpoint(None, endpoint.url).state == "absent"
    endpoint.script("Yes.")
    assert check_endpoint("scripted", endpoint.url).found.endswith("answers a request to scripted")


def test_a_host_that_only_ends_like_a_providers_is_no_provider():
    assert providers.provider_at("https://notanthropic.com/v1") == providers.Provider()
