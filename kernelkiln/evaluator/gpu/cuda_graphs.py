"""Captures a call in a CUDA graph, as a serving loop or torch.compile does."""

import functools
import warnings
from collections.abc import Callable
from typing import Protocol

import torch

from kernelkiln.evaluator.faults import describe
from kernelkiln.runtime.driver import check
from kernelkiln.runtime.launch import Launch


class NotCapturable(Exception):
    """The call waits for the GPU, or uses the default stream. The process is not fit for use afterwards."""


class Graph(Protocol):
    def capture(self, call: Callable[[], object], reset: Callable[[], None]) -> object:
        """Returns the call's outputs, which each replay writes again. Raises NotCapturable.

        `reset` undoes what a warm-up call did to the state.
        """

    def note_launch(self, launch: Launch) -> None: ...

    def replay(self) -> None: ...


class CudaGraph:
    def __init__(self) -> None:
        self._graph = torch.cuda.CUDAGraph()

    def capture(self, call: Callable[[], object], reset: Callable[[], None]) -> object:
        # torch.cuda.graph would also collect garbage and empty the allocator's cache, which takes longer than the rest.
        with torch.cuda.stream(_blocking_stream()), warnings.catch_warnings(action="ignore"):
            call()  # a warm-up, so that its set-up for a new stream is not captured
            reset()
            torch.cuda.synchronize()
            try:
                self._graph.capture_begin()
                try:
                    return call()
                finally:
                    self._graph.capture_end()
            except Exception as error:
                raise NotCapturable(describe(error.__context__ or error)) from None

    def note_launch(self, launch: Launch) -> None:
        """Does nothing, since the driver records launches itself."""

    def replay(self) -> None:
        self._graph.replay()


@functools.cache
def _blocking_stream() -> torch.cuda.Stream:
    """Returns a stream whose capture fails on any launch on the default stream. torch's streams would miss that."""
    from cuda.bindings import driver

    return torch.cuda.ExternalStream(int(check(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_DEFAULT.value))))
