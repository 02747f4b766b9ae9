"""Sends JSON messages over a socket. It never uses pickle, since the other end may be running a model's code."""

import contextlib
import json
import socket
import time
from collections.abc import Iterator
from typing import Any

from pydantic_core import to_json

HEADER_BYTES = 4
# The largest legitimate message is a task or kernel of a few megabytes.
MAX_MESSAGE_BYTES = 2**25


def send(connection: socket.socket, message: object) -> None:
    content = to_json(message)
    connection.settimeout(None)
    connection.sendall(len(content).to_bytes(HEADER_BYTES, "big") + content)


def receive(connection: socket.socket, deadline: float | None = None) -> Any:
    """Raises TimeoutError past the monotonic `deadline`, EOFError on a hang-up, and ValueError on garbage."""
    size = int.from_bytes(_read(connection, HEADER_BYTES, deadline), "big")
    if size > MAX_MESSAGE_BYTES:
        raise ValueError(f"a message of {size} bytes")
    return json.loads(_read(connection, size, deadline))


_caller: socket.socket | None = None


def answer_to(connection: socket.socket) -> None:
    global _caller
    _caller = connection


def ask(topic: str, content: object = None) -> Any:
    """Asks the caller for something, from a worker in the middle of a call, and waits for the answer."""
    assert _caller
    send(_caller, {"asks": topic, "content": content})
    return receive(_caller)


@contextlib.contextmanager
def building() -> Iterator[None]:
    """Counts the time inside against the worker's limit on building, and not its limit on running."""
    if _caller is None:
        yield
        return
    ask("building", True)
    try:
        yield
    finally:
        ask("building", False)


def _read(connection: socket.socket, size: int, deadline: float | None) -> bytes:
    content = bytearray()
    while len(content) < size:
        # A timeout of zero would mean "do not block", which raises another error.
        connection.settimeout(None if deadline is None else max(deadline - time.monotonic(), 1e-3))
        if not (chunk := connection.recv(size - len(content))):
            raise EOFError
        content += chunk
    return bytes(content)
