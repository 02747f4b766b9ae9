"""Runs one pass of a launcher at fixed layouts, and decides when to record it and replay it instead."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernelkiln.exporter.export_runtime.launcher_state import LauncherState
from kernelkiln.exporter.export_runtime.launchers import LauncherCache
from kernelkiln.runtime import hardware
from kernelkiln.runtime.replay import MISALIGNED, Replay, record

# Recording costs as much as dozens of calls, so a rare shape or a short-lived launcher is not worth it.
CALLS_BEFORE_RECORDING = 8


class LauncherStep:
    """A function of a launcher and flat arguments. Every call must give it tensors of the same layouts."""

    def __init__(self, function: Callable[..., Any], launchers: LauncherCache, may_record: bool = True) -> None:
        self.function, self._launchers = function, launchers
        self.may_record = may_record and launchers.is_recordable
        self.replays = weakref.WeakKeyDictionary[Any, Replay]()
        """By launcher, since a replay holds the addresses of its weights and scratch space."""
        self._calls = weakref.WeakKeyDictionary[Any, int]()

    def __call__(self, launcher: Any, arguments: Sequence[Any]) -> Any:
        if (replay := self.replays.get(launcher)) is not None:
            if (returned := replay(*arguments)) is not MISALIGNED:
                return returned
            if self._launchers.keeps_state:  # the launcher's own call may replace a tensor that the replay uses
                del self.replays[launcher]
                self.may_record = False
        return self.function(launcher, *arguments)

    def count(self, launcher: Any, arguments: Sequence[Any], device: torch.device) -> bool:
        """Counts a call that is about to be made, and records it if that is due. Gives False if the launcher is spoilt.

        A dry run spoils a launcher whose calls change its state, since it then counts launches that were never made.
        """
        calls = self._calls[launcher] = self._calls.get(launcher, 0) + 1
        if calls <= CALLS_BEFORE_RECORDING or hardware.is_capturing():
            return True
        try:
            before = LauncherState(launcher)
        except Exception:
            self.may_record = False
            return True
        replay, is_unchanged = None, False
        try:
            replay = record(lambda *given: self.function(launcher, *given), arguments, device)
            is_unchanged = before.is_as(launcher)
        finally:
            self.may_record = is_unchanged and replay is not None
            if not is_unchanged:
                self._launchers.discard(launcher)
            elif replay:
                self.replays[launcher] = replay
        return is_unchanged
