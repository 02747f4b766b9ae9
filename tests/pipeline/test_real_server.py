"""The endpoint client against `transformers serve`. Its model is too small to write a kernel that works."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

import kernelkiln
from kernelkiln.pipeline.llm.endpoint import Endpoint
from kernelkiln.records import Model, Prompt

pytestmark = pytest.mark.server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
START_SECONDS = 300


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    try:
        from huggingface_hub import snapshot_download

        snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    except Exception as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"cannot download {MODEL}: {error}")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    log = tmp_path_factory.mktemp("server") / "log"
    command = [Path(sys.executable).with_name("transformers"), "serve", MODEL, "--device", "cpu", "--dtype", "float32"]
    with log.open("w") as output:
        server = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)],
            stdout=output,
            stderr=output,
            env=os.environ | {"HF_HUB_OFFLINE": "1"},
        )
    try:
        deadline = time.monotonic() + START_SECONDS
        while not is_listening(port):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        server.kill()
        server.wait()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.parametrize(("api", "stream"), [("chat", True), ("chat", False), ("responses", True)])
def test_a_reply_has_its_text_and_its_counts(url, api, stream):
    prompt = Prompt(system="Answer in one sentence.", user="What is the capital of France?")
    model, sizes = Model(name=MODEL, temperature=0, max_tokens=60, api=api, stream=stream), []
    reply = Endpoint(url).complete(prompt, model, sizes.append)
    assert (len(sizes) > 1) == stream
    assert "Paris" in reply.text
    assert reply.finish_reason == "stop"
    assert reply.prompt_tokens > 10 and 0 < reply.completion_tokens < 60


def test_a_run_keeps_a_reply_that_was_cut_off(url, machine, leaky_file, tmp_path):
    (templates := tmp_path / "templates").mkdir()
    for name in ("system", "guide"):  # a CPU takes half a minute to read the whole prompt
        (templates / f"{name}.md.j2").write_text("Explain at length.")
    options = {"model": MODEL, "base_url": url, "attempts": 1, "max_tokens": 16, "temperature": 0}
    (attempt,) = kernelkiln.run(leaky_file, tmp_path / "run", templates=templates, **options).attempts
    assert attempt.status == "no_code"
    assert "cut off" in attempt.reason
    assert attempt.reply.text and attempt.reply.completion_tokens == 16
    assert MODEL in attempt.label


def test_the_servers_own_refusal_is_passed_on(url):
    with pytest.raises(kernelkiln.SetupError, match=r"answered 4\d\d"):
        Endpoint(url).complete(Prompt(system="s", user="u"), Model(name="another", max_tokens=4))
