"""Turns Ctrl-C and SIGTERM into a message, so that what has arrived is stored before a run stops."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

DEFAULTS: dict[signal.Signals, Any] = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}


class Terminated(SystemExit):
    """Ends the command with the exit status of a process that SIGTERM killed."""


@dataclass(frozen=True)
class StopRequest:
    number: int

    def raise_exception(self) -> NoReturn:
        raise KeyboardInterrupt if self.number == signal.SIGINT else Terminated(128 + self.number)


@contextlib.contextmanager
def signals_posted_to(post: Callable[[StopRequest], None]) -> Iterator[None]:
    """Posts the first signal, and lets a second act at once. A program's own handlers are left alone."""
    is_main = threading.current_thread() is threading.main_thread()
    ours = [number for number, handler in DEFAULTS.items() if is_main and signal.getsignal(number) == handler]

    def restore() -> None:
        for number in ours:
            signal.signal(number, DEFAULTS[number])

    def handle(number: int, _: object) -> None:
        restore()
        post(StopRequest(number))

    for number in ours:
        signal.signal(number, handle)
    try:
        yield
    finally:
        restore()
