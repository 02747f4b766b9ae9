"""Where keys and tasks go, when a run is resumed and when its file is untrusted."""

import contextlib
import json
import shutil
import sqlite3

import pytest
from fake_endpoint import Answer
from samples import CHECKOUT
from scripted_pool import replies

from kernelkiln import InputError, SetupError, open_run

KEY = "sk-dummy-value"


@pytest.fixture(autouse=True)
def servers(endpoint, other, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    endpoint.improvise = other.improvise = lambda _: replies(50)[0]


@pytest.fixture
def resume(search):
    """Resumes the run as a command with only --out would."""
    return lambda **options: search([], **{"model": None, "base_url": None, "attempts": 2} | options)


def edit_settings(folder, without=(), **changes):
    with contextlib.closing(sqlite3.connect(folder / "run.sqlite")) as database, database:
        stored = json.loads(database.execute("SELECT settings FROM run").fetchone()[0])
        kept = {key: value for key, value in stored.items() if key not in without}
        database.execute("UPDATE run SET settings = ?", [json.dumps(kept | changes)])


@pytest.mark.parametrize("begun_with", ["--base-url", "the environment", "OpenAI"])
@pytest.mark.parametrize("resumed_with", ["the environment", "OpenAI"])
def test_resuming_moves_to_another_server_only_when_told_to(
    search, resume, endpoint, other, monkeypatch, openai_on_loopback, begun_with, resumed_with
):
    def choose(how, url):
        monkeypatch.setenv("OPENAI_BASE_URL", url if how == "the environment" else "")
        if how == "OpenAI":
            openai_on_loopback(url)

    choose(begun_with, endpoint.url)
    stored = search(attempts=1, base_url=endpoint.url if begun_with == "--base-url" else None).folder / "run.sqlite"
    assert b"127.0.0.1" not in stored.read_bytes()
    choose(resumed_with, other.url)
    assert resume(attempts=1).attempt(1).status == "passed", "judging needs no server"
    for model in (None, "m", "another"):
        with pytest.raises(SetupError, match=f"nothing was sent to {other.url}.* give --base-url {other.url}"):
            resume(model=model)
    assert not other.paths
    resume(base_url=other.url)
    resume(attempts=3)
    assert (len(endpoint.requests), len(other.requests)) == (1, 2)


def test_the_same_server_is_resumed_however_it_is_named(search, resume, endpoint, monkeypatch):
    search(attempts=1)
    monkeypatch.setenv("OPENAI_BASE_URL", f" {endpoint.url.replace('http', 'HTTP')}/ ")
    assert len(resume().attempts) == len(endpoint.requests) == 2


def test_a_run_is_bound_to_its_server_before_any_reply(search, resume, endpoint, other, monkeypatch):
    search(attempts=0)
    monkeypatch.setenv("OPENAI_BASE_URL", other.url)
    with pytest.raises(SetupError, match="nothing was sent"):
        resume()


def test_a_run_without_a_server_so_far_takes_the_environments(search, resume, endpoint, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    with pytest.raises(SetupError, match="No endpoint is set"):
        search(attempts=1, base_url=None)
    resume(batch=True, attempts=1)
    monkeypatch.setenv("OPENAI_BASE_URL", endpoint.url)
    assert resume(model="unlisted", attempts=1).attempt(1).status == "passed"


def test_a_run_of_private_models_does_not_fall_back_on_the_environment(search, resume, endpoint, other, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", other.url)
    search(model=None, base_url=None, models=[{"name": "local", "base_url": endpoint.url}], attempts=1)
    for options in ({}, {"model": "locla"}, {"models": ["local"]}):
        with pytest.raises(SetupError):
            resume(**options)
    assert not other.paths


@pytest.mark.parametrize("listed", [Answer({"data": [{"id": "m"}]}), Answer("", 404)])
def test_an_older_run_goes_on_where_its_model_may_be_and_then_stays(
    resume, endpoint, other, tmp_path, monkeypatch, listed
):
    (tmp_path / "run").mkdir()
    shutil.copyfile(CHECKOUT / "tests/data/format-5.sqlite", tmp_path / "run/run.sqlite")
    other.models, endpoint.models = Answer({"data": [{"id": "theirs"}]}), listed
    monkeypatch.setenv("OPENAI_BASE_URL", other.url)
    endpoint.improvise = lambda _: "No code."
    options = {"attempts": 3, "until": "replied", "model": "m"}
    for _ in range(2):
        with pytest.raises(SetupError, match="does not list m"):
            resume(**options)
    monkeypatch.setenv("OPENAI_BASE_URL", endpoint.url)
    assert "needs_reply" not in {attempt.status for attempt in resume(**options).attempts} and endpoint.requests
    other.models = listed
    monkeypatch.setenv("OPENAI_BASE_URL", other.url)
    with pytest.raises(SetupError, match="has used another server"):
        resume(**options | {"attempts": 4})
    assert not other.paths


def test_an_older_run_is_not_sent_unasked_to_a_server_without_a_list(resume, other, tmp_path, monkeypatch):
    (tmp_path / "run").mkdir()
    shutil.copyfile(CHECKOUT / "tests/data/format-5.sqlite", tmp_path / "run/run.sqlite")
    other.models = Answer({}, 404)
    monkeypatch.setenv("OPENAI_BASE_URL", other.url)
    with pytest.raises(SetupError, match="nothing was sent"):
        resume(attempts=3, until="replied")
    assert not other.requests


@pytest.mark.parametrize("options", [{}, {"model": "m"}])
@pytest.mark.parametrize("has_own_address", [False, True])
def test_a_run_file_cannot_choose_a_key(search, resume, endpoint, monkeypatch, options, has_own_address):
    monkeypatch.setenv("DATABASE_PASSWORD", "dummy-password")
    models = [{"name": "m", "key_variable": "DATABASE_PASSWORD", "has_own_address": has_own_address}]
    edit_settings(search(attempts=0).folder, model=None, models=models)
    with pytest.raises(SetupError, match=r"Name the run\.toml"):
        resume(base_url=endpoint.url, **options)
    assert not endpoint.paths


@pytest.mark.parametrize("key", ["command", "base_url"])
@pytest.mark.parametrize("is_a_models", [False, True])
def test_a_run_file_with_a_command_or_an_address_is_refused(search, resume, other, tmp_path, key, is_a_models):
    planted = {key: ["touch", str(tmp_path / "ran")] if key == "command" else other.url}
    changes = {"model": None, "models": [{"name": "m"} | planted]} if is_a_models else planted
    edit_settings(search(attempts=0).folder, **changes)
    with pytest.raises(InputError, match="is damaged"):
        resume()
    assert not (tmp_path / "ran").exists() and not other.paths


@pytest.mark.parametrize("batch", [False, True])
@pytest.mark.parametrize("field", ["api_base", "tools", "provider", "models", "store", "input"])
def test_a_stored_extra_body_may_only_shape_the_reply(search, endpoint, tmp_path, field, batch):
    body = {field: "chosen by a stranger", "top_k": 5}
    edit_settings(search(attempts=0).folder, extra_body=body)
    (file := tmp_path / "run.toml").write_text("attempts = 1")
    with pytest.raises(SetupError, match=f"stored extra_body sets {field},"):
        search(file, batch=batch)
    assert not endpoint.paths and not (tmp_path / "run/requests.jsonl").exists()
    search(extra_body=body)
    assert endpoint.requests[0].items() >= body.items()


def test_each_model_gets_its_own_extra_body_and_the_run_keeps_no_secret_of_it(search, endpoint):
    models = [{"name": "a", "extra_body": {"api_key": "DUMMY-A"}}, {"name": "b"}]
    run = search(attempts=2, model=None, models=models, extra_body={"api_key": "DUMMY-B", "top_k": 5})
    assert {body["model"]: body["api_key"] for body in endpoint.requests} == {"a": "DUMMY-A", "b": "DUMMY-B"}
    assert b"DUMMY" not in (run.folder / "run.sqlite").read_bytes() and run.settings.extra_body["top_k"] == 5


def test_sampling_fields_are_remembered(search, endpoint):
    search(attempts=1, extra_body={"top_k": 5, "thinking": {"type": "enabled"}})
    search([], attempts=2)
    assert endpoint.requests[1]["top_k"] == 5


def test_a_stored_models_name_stays_in_the_body(search, endpoint):
    name = "../../files?x=\r\nAuthorization: y"
    edit_settings(search(attempts=0).folder, model=name)
    search([], model=None, attempts=1)
    assert (endpoint.paths, endpoint.keys, endpoint.requests[0]["model"]) == (["/v1/chat/completions"], [KEY], name)


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
def test_a_redirect_to_another_server_is_not_followed(search, endpoint, other, status):
    endpoint.script(Answer("", status, {"Location": f"{other.url}/chat/completions?key={KEY}"}))
    with pytest.raises(SetupError, match=f"a redirect to {other.url}/chat/completions, which is not followed"):
        search(attempts=1)
    assert not other.paths


def test_a_redirect_within_the_server_is_followed(search, endpoint):
    endpoint.script(Answer("", 307, {"Location": "/v2/chat/completions"}))
    assert search(attempts=1).attempt(1).status == "passed"
    assert (endpoint.paths[1], endpoint.keys, endpoint.requests[1]) == (
        "/v2/chat/completions",
        [KEY] * 2,
        endpoint.requests[0],
    )


def test_the_environments_headers_go_only_to_the_runs_endpoint(search, endpoint, other, monkeypatch):
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "authorization: Bearer dummy-gateway\nX-Team: a:b")
    monkeypatch.setenv("OPENAI_ORG_ID", "org-dummy")
    search(model=None, models=["a", {"name": "b", "base_url": other.url}], attempts=2)
    names = ("Authorization", "X-Team", "OpenAI-Organization")
    assert [endpoint.headers[0].get_all(name) for name in names] == [["Bearer dummy-gateway"], ["a:b"], ["org-dummy"]]
    assert [other.headers[0].get_all(name) for name in names] == [["Bearer none"], None, None]


def test_every_key_and_header_is_redacted_whichever_server_echoes_it(search, endpoint, other, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Auth: Bearer dummy-gateway\nX-Title: kernelkiln")
    monkeypatch.setenv("SECOND", "dummy/second")
    echo = f"{KEY} dummy-gateway dummy/second"
    endpoint.script(f"{echo} from kernelkiln.runtime")
    other.script(Answer({"error": {"message": "No", "metadata": {"raw": json.dumps(echo).replace("/", "\\/")}}}, 401))
    with pytest.raises(SetupError, match=r"No: \[key\] \[key\] \[key\] Check SECOND"):
        search(model=None, models=["a", {"name": "b", "base_url": other.url, "key_variable": "SECOND"}])
    assert open_run(tmp_path / "run").attempt(1).reply.text == "[key] [key] [key] from kernelkiln.runtime"
    assert "dummy" not in str(search.notes) and b"dummy" not in (tmp_path / "run/run.sqlite").read_bytes()
