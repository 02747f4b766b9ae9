"""Calls a worker that runs a kernel's code. Whatever then goes wrong in it is the kernel's fault."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, Generic

from kernelkiln.evaluator.building.extensions import Extension, ExtensionBuild
from kernelkiln.evaluator.faults import Fault
from kernelkiln.evaluator.workers.calls import Api, RemoteCall, proxy
from kernelkiln.evaluator.workers.client import Worker, WorkerFailed, WorkerLost

BUILD_SECONDS = 600

BuildExtension = Callable[[Extension], ExtensionBuild]


class UntrustedWorker(Generic[Api]):
    """Gives all of a worker's calls one time limit, and its builds another. It may ask for `build_extension`."""

    def __init__(self, worker: Worker[Api], seconds: float, build_extension: BuildExtension | None = None) -> None:
        self._worker, self._build_extension = worker, build_extension
        self._limits = {"finish": seconds, "build": BUILD_SECONDS}
        self._left = dict(self._limits)
        self.factory = worker.factory
        self.api = proxy(worker.factory, self.send)

    @property
    def ended(self) -> bool:
        return self._worker.ended

    def end(self) -> None:
        self._worker.end()

    def allow(self, seconds: float) -> None:
        """Restarts the time limit on running, with a new length."""
        self._limits["finish"] = self._left["finish"] = seconds

    @contextlib.contextmanager
    def own_time_limit(self) -> Iterator[None]:
        """Gives the calls inside the whole time limit, and does not count them against the calls after."""
        left, self._left["finish"] = self._left["finish"], self._limits["finish"]
        yield
        self._left["finish"] = left

    def send(self, call: RemoteCall) -> Any:
        message: object = call.message
        phase = "finish"
        try:
            while "asks" in (answer := self._timed(phase, self._worker.exchange, message, self._left[phase])):
                if answer["asks"] == "extension" and self._build_extension:
                    extension = self._worker.read(answer, Extension, "content")
                    message = self._timed("build", self._build_extension, extension)
                else:
                    message = None
                    phase = "build" if answer.get("content") else "finish"
            return self._worker.read(answer, call.returns)
        except WorkerLost as lost:
            if lost.status == "timeout":
                raise self._timeout(phase) from None
            raise Fault(lost.status, f"Its process {lost.how}", lost.code) from None
        except WorkerFailed as failure:
            raise Fault("crashed", str(failure), failure.code) from None
        except Fault as fault:
            if fault.status == "bad_task":
                raise fault.but(status="crashed") from None
            raise

    def _timed(self, phase: str, step: Callable[..., Any], *arguments: object) -> Any:
        if self._left[phase] <= 0:
            raise self._timeout(phase)
        began = time.monotonic()
        try:
            return step(*arguments)
        finally:
            self._left[phase] -= time.monotonic() - began

    def _timeout(self, phase: str) -> Fault:
        return Fault("timeout", f"It did not {phase} within {self._limits[phase]:g} s.")
