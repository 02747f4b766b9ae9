"""A worker while it runs code that is not ours, so that nothing it says or does is the machine's fault."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from kernelkiln.evaluator.faults import Refusal
from kernelkiln.evaluator.workers.client import Worker, WorkerFailed, WorkerLost

BUILD_SECONDS = 600

Service = tuple[Any, Callable[[Any], object]]
"""The type of what a worker may ask, and the function that answers."""


class Suspect:
    """Its calls share one time limit, which leaves out builds. Its death is a verdict."""

    def __init__(self, worker: Worker, seconds: float, services: Mapping[str, Service] | None = None) -> None:
        self._worker, self._services = worker, services or {}
        self._limits = {"finish": seconds, "build": BUILD_SECONDS}
        self._left = dict(self._limits)

    @property
    def ended(self) -> bool:
        return self._worker.ended

    def end(self) -> None:
        self._worker.end()

    def allow(self, seconds: float) -> None:
        """Starts the clock again, with another limit."""
        self._limits["finish"] = self._left["finish"] = seconds

    def call(self, method: str, returns: Any = None, /, **arguments: object) -> Any:
        message: object = {"method": method, "arguments": arguments}
        clock = "finish"
        try:
            while "asks" in (answer := self._timed(clock, self._worker.exchange, message, self._left[clock])):
                if service := self._services.get(str(answer["asks"])):
                    message = self._timed("build", service[1], self._worker.read(answer, service[0], "content"))
                else:
                    message, clock = None, "build" if answer.get("content") else "finish"
            return self._worker.read(answer, returns)
        except WorkerLost as lost:
            if lost.status == "timeout":
                raise self._timeout(clock) from None
            raise Refusal(lost.status, f"Its process {lost.how}") from None
        except WorkerFailed as failure:
            raise Refusal("crashed", str(failure)) from None
        except Refusal as refusal:
            if refusal.status == "bad_task":
                raise Refusal("crashed", refusal.reason) from None
            raise

    def _timed(self, clock: str, step: Callable[..., Any], *arguments: object) -> Any:
        if self._left[clock] <= 0:
            raise self._timeout(clock)
        began = time.monotonic()
        try:
            return step(*arguments)
        finally:
            self._left[clock] -= time.monotonic() - began

    def _timeout(self, clock: str) -> Refusal:
        return Refusal("timeout", f"It did not {clock} within {self._limits[clock]:g} s.")
