"""Tests of a command as the model: its input and output, its limits, and the cleanup of its processes."""

import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from scripted_pool import replies, write_tasks
from waiting import wait_for

import kernelkiln
from kernelkiln import SetupError
from kernelkiln.pipeline.llm.command import Command, Program
from kernelkiln.pipeline.llm.keys import Secrets
from kernelkiln.pipeline.llm.retries import ReplyInterrupted
from kernelkiln.records import Model, Prompt

PROMPT = Prompt(system="s", user="u")
# It starts a process that leaves its session and outlives its parent, and then writes down that one's id and its own.
STARTS_ANOTHER = """
import os, pathlib, subprocess, sys, time
inner = "import subprocess as s; print(s.Popen(['sleep', '600'], start_new_session=True, stdout=s.DEVNULL).pid)"
pid = subprocess.check_output([sys.executable, "-c", inner], text=True)
pathlib.Path("draft").write_text(f"{pid} {os.getpid()}")
os.rename("draft", "pids")
"""


def python(code):
    return [sys.executable, "-c", code]


@pytest.fixture
def ask(tmp_path):
    def ask(arguments, prompt=PROMPT, **options):
        ask.notes = []
        client = Command(Program(tuple(arguments), tmp_path), ask.notes.append, Secrets())
        return client.complete(prompt, Model(name="m", **options))

    return ask


def are_gone(folder):
    return not any(map(psutil.pid_exists, map(int, (folder / "pids").read_text().split())))


def test_the_prompt_goes_in_whole_and_the_output_is_the_reply(ask):
    long = Prompt(system="é" * 300_000, user="u")
    reply = ask(["cat"], long, temperature=0.5)
    assert (reply.text, reply.source, reply.temperature) == (f"{long.system}\n\nu\n", "command", None)
    assert ask.notes == ["The command cat gets only the prompt. Put temperature in its own arguments."]
    assert ask(["echo", "unread"], long).text == "unread\n"


def test_a_failure_is_tried_again_and_then_reported_without_the_key(ask, tmp_path, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "dummy-key-of-the-command")
    with pytest.raises(SetupError, match=r"ended with status 3: Bad key \[key\]$"):
        ask(["sh", "-c", 'echo >> tries; echo "Bad key $SOME_API_KEY" >&2; exit 3'])
    assert (tmp_path / "tries").read_text() == "\n" * 5
    assert ask(["printenv", "SOME_API_KEY"]).text == "[key]\n"


@pytest.mark.parametrize(("end", "status"), [("exit 1", 1), ("kill -9 $$", 137)])
def test_the_output_of_a_command_that_fails_is_no_reply(ask, end, status):
    with pytest.raises(ReplyInterrupted, match=f"status {status}"):
        ask(["sh", "-c", f"echo half; {end}"])


def test_a_program_that_is_missing_is_named(ask):
    with pytest.raises(SetupError, match=r"No such file or directory: \./missing\. Check the model's command"):
        ask(["./missing"])


def test_output_is_bounded(ask):
    reply = ask(["yes"])
    assert (len(reply.text), reply.finish_reason) == (4_000_000, "at the size limit")
    assert ask(python("import sys; sys.stderr.write('x' * 9_000_000); print('fine')")).text == "fine\n"


def test_time_is_bounded_even_for_a_command_that_ignores_sigterm(ask):
    assert ask(["sh", "-c", "trap '' TERM; sleep 600"], reply_minutes=0.01).finish_reason == "at reply_minutes"


def test_a_command_that_ends_leaves_no_process(ask, tmp_path):
    assert ask(python(STARTS_ANOTHER + "print('done')")).text == "done\n"
    assert are_gone(tmp_path)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_stopping_the_run_leaves_no_process(tmp_path, number):
    write_tasks(tmp_path / "tasks", relu="x.relu()")
    options = {"command": python(STARTS_ANOTHER + "time.sleep(600)")}
    code = f"""
import pathlib, signal, scripted_pool
from kernelkiln.pipeline.start import advance
signal.signal(signal.SIGINT, signal.default_int_handler)
advance("tasks", pathlib.Path("run"), {options!r}, open_pool=scripted_pool.ScriptedPool)
"""
    tests = Path(__file__).parents[1]
    paths = {"PYTHONPATH": f"{tests.parent}{os.pathsep}{tests}"}
    with subprocess.Popen(python(code), cwd=tmp_path, env=os.environ | paths) as run:
        try:
            wait_for((tmp_path / "pids").exists)
        finally:
            run.send_signal(number)
    if number == signal.SIGKILL:
        wait_for(lambda: are_gone(tmp_path))
    assert are_gone(tmp_path) and kernelkiln.open_run(tmp_path / "run").attempt(1).status == "needs_reply"


def test_the_command_line_runs_no_shell_and_a_run_does_not_keep_the_command(command, leaky_file, endpoint, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", endpoint.url)
    arguments = "printf %s '$HOME; `id`' PRIVATE-ARGUMENT"
    assert command("run", leaky_file, "--out", "r", "--command", arguments, "--attempts", 1).status == 0
    (attempt,) = kernelkiln.open_run("r").attempts
    assert (attempt.model, attempt.reply.text) == ("printf", "$HOME; `id`PRIVATE-ARGUMENT")
    assert "PRIVATE-ARGUMENT" not in kernelkiln.open_run("r").settings.model_dump_json()
    assert command("run", "--out", "r").status == 0, "there is nothing to ask, so no command is needed"
    done = command("run", "--out", "r", "--attempts", 2)
    assert done.status == 3 and "Give --model printf and --command again" in done.err and not endpoint.requests
    assert kernelkiln.run([], "r", command=["echo", "again"]).attempt(2).reply.text == "again\n"


def test_one_of_several_models_runs_in_its_run_tomls_folder(search, endpoint, tmp_path):
    (folder := tmp_path / "settings").mkdir()
    write_tasks(folder / "tasks", relu="x.relu()")
    (folder / "the reply").write_text(replies(40)[0])
    text = (
        f'tasks = "tasks"\n[[models]]\nname = "m"\n[[models]]\nname = "c"\ncommand = "cat {shlex.quote("the reply")}"'
    )
    (folder / "run.toml").write_text(text)
    endpoint.improvise = lambda _: replies(50)[0]
    run = search(folder / "run.toml", model=None, attempts=2)
    assert [(a.model, a.reply.source, round(a.time_us)) for a in run.attempts] == [
        ("m", "endpoint", 50),
        ("c", "command", 40),
    ]
    with pytest.raises(SetupError, match="does not keep the address or the command of c"):
        search([], model=None, attempts=4)
    assert {request["model"] for request in endpoint.requests} == {"m"}
