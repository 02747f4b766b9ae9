"""Uses a command as the model: it reads the prompt on standard input, and prints the reply."""

import codecs
import contextlib
import functools
import os
import selectors
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from kernelkiln.errors import SetupError
from kernelkiln.pipeline.llm.keys import Secrets
from kernelkiln.pipeline.llm.replies import STOP, TIME_LIMIT, OnProgress, OverLimit, PartialReply, annotate
from kernelkiln.pipeline.llm.retries import MAX_ERROR_CHARACTERS, ReplyInterrupted, Retrier, TransientFailure
from kernelkiln.pipeline.llm.supervisor import CANNOT_START
from kernelkiln.records import Model, Prompt, Reply

SUPERVISOR = Path(__file__).with_name("supervisor.py")
READ_BYTES = 2**16
# The end of standard error that is kept. It is far longer than what is shown, so that no shown key is cut in two.
KEPT_ERROR_BYTES = 2**16
# A stop of the run is noticed within this time.
POLL_SECONDS = 0.1
NOT_PASSED_ON = ("temperature", "reasoning_effort", "extra_body")


@dataclass(frozen=True)
class Program:
    arguments: tuple[str, ...]
    folder: Path
    """The command's working directory."""


class Command:
    """The thread-safe client of one model that is a command. Each request has a process of its own."""

    def __init__(self, program: Program, notify: Callable[[str], None], secrets: Secrets) -> None:
        self._program, self._notify_once, self._secrets = program, functools.cache(notify), secrets
        self._retrier = Retrier(self._notify_once)
        self._running: set[subprocess.Popen[bytes]] = set()
        self._starting = threading.Lock()
        self.name = secrets.redact(f"The command {program.arguments[0]}")

    def complete(self, prompt: Prompt, model: Model, on_progress: OnProgress = lambda _: None) -> Reply:
        if unused := [option for option in NOT_PASSED_ON if getattr(model, option) not in (None, {})]:
            self._notify_once(f"{self.name} gets only the prompt. Put {' and '.join(unused)} in its own arguments.")
        reply = self._retrier.run(lambda: self._run_once(prompt, model, on_progress), model.retry_minutes)
        reply = self._secrets.redact_reply(reply, prompt).model_copy(update={"model": model.name})
        return annotate(reply, prompt, model, None)

    def close(self) -> None:
        """Stops every request, and returns once their processes are gone."""
        with self._starting:
            self._retrier.closed.set()
        for process in list(self._running):
            process.wait()

    def _run_once(self, prompt: Prompt, model: Model, on_progress: OnProgress) -> Reply:
        partial, errors = PartialReply("command", on_progress), bytearray()
        decoder = codecs.getincrementaldecoder("utf-8-sig")("replace")
        with self._started() as process:
            text = f"{prompt.system}\n\n{prompt.user}\n".encode(errors="replace")
            threading.Thread(target=_feed, args=(process.stdin, text), daemon=True).start()
            try:
                for pipe, chunk in self._output(process, time.monotonic() + 60 * model.reply_minutes):
                    if pipe is process.stdout:
                        partial.add("text", decoder.decode(chunk, final=not chunk))
                    else:
                        errors = (errors + chunk)[-KEPT_ERROR_BYTES:]
            except OverLimit as limit:
                return partial.as_reply(limit.finish_reason)
            status = process.wait()
        reply = partial.as_reply(STOP)
        if status == 0:
            return reply
        output = " ".join(self._secrets.redact(errors.decode(errors="replace").strip() or reply.text).split())
        message = f"{self.name} ended with status {status}: {output[-MAX_ERROR_CHARACTERS:] or 'it printed nothing.'}"
        if status == CANNOT_START:
            raise SetupError(message)
        raise ReplyInterrupted(message, reply) if reply.text.strip() else TransientFailure(message)

    @contextlib.contextmanager
    def _started(self) -> Iterator["subprocess.Popen[bytes]"]:
        """Starts the command under supervisor.py, which ends it when a pipe closes, as it does if this process dies."""
        watched, held = os.pipe()
        try:
            with self._starting:
                self._check_open()
                process = subprocess.Popen(
                    [sys.executable, "-P", SUPERVISOR, str(watched), self._program.folder, *self._program.arguments],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    bufsize=0,
                    pass_fds=[watched],
                    start_new_session=True,  # Ctrl-C goes to the run, which stores what it has and then closes this
                )
                self._running.add(process)
        except (OSError, SetupError) as error:
            os.close(held)
            raise SetupError(f"{self.name} was not started: {error}") from None
        finally:
            os.close(watched)
        try:
            yield process
        finally:
            os.close(held)
            process.wait()
            self._running.discard(process)
            for pipe in filter(None, (process.stdout, process.stderr)):
                pipe.close()

    def _output(self, process: "subprocess.Popen[bytes]", deadline: float) -> Iterator[tuple[object, bytes]]:
        """Yields the chunks of standard output and standard error with their pipes. Each pipe's last is empty."""
        with selectors.DefaultSelector() as selector:
            for pipe in filter(None, (process.stdout, process.stderr)):
                selector.register(pipe, selectors.EVENT_READ)
            while selector.get_map():
                self._check_open()
                if time.monotonic() >= deadline:
                    raise OverLimit(TIME_LIMIT)
                for key, _ in selector.select(POLL_SECONDS):
                    if not (chunk := os.read(key.fd, READ_BYTES)):
                        selector.unregister(key.fileobj)
                    yield key.fileobj, chunk

    def _check_open(self) -> None:
        if self._retrier.closed.is_set():
            raise SetupError("The run has stopped.")


def _feed(pipe: IO[bytes], text: bytes) -> None:
    """Writes the prompt to a command, which may exit without reading all of it."""
    with contextlib.suppress(OSError), pipe:
        while text:
            text = text[pipe.write(text) :]
