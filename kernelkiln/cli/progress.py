"""Shows a run's progress on stderr: as a live table in a terminal, and as plain lines anywhere else."""

import contextlib
import sys
from collections.abc import Iterator

from rich.console import Console
from rich.live import Live
from rich.text import Text

from kernelkiln.cli.output import tell
from kernelkiln.pipeline.budget import Charge
from kernelkiln.pipeline.status import RunStatus, TaskStatus
from kernelkiln.runs.spending import amount
from kernelkiln.runs.views.formatting import Row, counted, figure, memory, share
from kernelkiln.runs.views.terminal import filled, one_line, plain, table

# When stderr is piped, each task that has changed gets a line this often.
LOG_SECONDS = 60
# The live table takes at most this share of the screen's height, so that messages stay visible above it.
MAX_SCREEN_SHARE = 0.6
# Task names are shortened to a width within these bounds, leaving OTHER_COLUMNS characters for the rest.
MIN_NAME, MAX_NAME, OTHER_COLUMNS = 14, 40, 66
UNCONFIRMED_MARK = "*"


@contextlib.contextmanager
def progress_display() -> Iterator["PipedProgress | TerminalProgress"]:
    console = Console(stderr=True, markup=False, highlight=False, emoji=False)
    if not sys.stderr.isatty() or console.is_dumb_terminal:
        yield PipedProgress()
        return
    with Live(
        console=console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
    ) as live:
        live.console.show_cursor()  # or a killed run would leave the terminal without one
        yield TerminalProgress(live)


class PipedProgress:
    def __init__(self) -> None:
        self._logged_at = 0.0
        self._logged: dict[str, TaskStatus] = {}

    def tell(self, line: str) -> None:
        tell(line)

    def watch(self, status: RunStatus) -> None:
        if status.is_last or status.seconds - self._logged_at < LOG_SECONDS:  # the summary follows the last status
            return
        self._logged_at = status.seconds
        changed = [task for task in status.tasks if self._logged.get(task.name) != task._replace(seconds_left=None)]
        for task in changed:
            self._logged[task.name] = task._replace(seconds_left=None)
            cells = _row(task, status, " unconfirmed")
            tell(f"{one_line(task.name)}: " + "; ".join(f"{header} {text}" for header, text in cells.items() if text))
        if changed:
            tell(_footer(status))


class TerminalProgress:
    def __init__(self, live: Live) -> None:
        self._live = live

    def tell(self, line: str) -> None:
        self._live.console.print(Text(plain(line)), soft_wrap=True)

    def watch(self, status: RunStatus) -> None:
        console = self._live.console
        max_rows = max(1, int(MAX_SCREEN_SHARE * console.height) - 5)
        tasks = status.tasks
        if len(tasks) > max_rows:
            tasks = sorted(tasks, key=lambda task: (not task.is_active, task.is_queued))[:max_rows]
        width = min(MAX_NAME, max(MIN_NAME, console.width - OTHER_COLUMNS))
        rows = [{"task": _shorten(task.name, width), **_row(task, status, UNCONFIRMED_MARK)} for task in tasks]
        header, *lines = table(filled(rows), fold=False).split("\n")
        texts = [Text(), Text(header, "bold")]
        texts += (Text(line, "" if task.is_active else "dim") for line, task in zip(lines, tasks, strict=False))
        if hidden := len(status.tasks) - len(tasks):
            texts.append(Text(f"  and {counted(hidden, 'more task')}"))
        if any(task.speedup and not task.is_confirmed for task in tasks):
            texts.append(Text(f"  {UNCONFIRMED_MARK} unconfirmed"))
        texts.append(Text(f"  {_footer(status)}"))
        self._live.update(Text("\n", no_wrap=True, overflow="ellipsis").join(texts), refresh=True)


def _row(task: TaskStatus, status: RunStatus, unconfirmed_suffix: str) -> Row:
    return {
        "replies": f"{task.replies}/{task.wanted}",
        "best": figure(task.speedup, "x" if task.is_confirmed else f"x{unconfirmed_suffix}"),
        "peak": memory(task.peak_bytes),
        "of limit": share(task.share_of_limit),
        "spent" if status.spent.money else "tokens": _spent(task.spent, status),
        "left": "" if task.seconds_left is None else f"~{duration(task.seconds_left)}",
        "waits for": task.waits_for + (f" (~{task.streamed_tokens:,} tokens so far)" if task.streamed_tokens else ""),
    }


def _footer(status: RunStatus) -> str:
    streamed = sum(task.streamed_tokens for task in status.tasks)
    parts = [
        f"{sum(task.is_active for task in status.tasks)} of {counted(len(status.tasks), 'task')} at work",
        "recorded replies" if status.is_recorded else "",
        f"receiving ~{streamed:,} tokens" if streamed else "",
        f"spent {_spent(status.spent, status)}{'' if status.spent.money else ' tokens'}" if status.spent.tokens else "",
        f"{duration(status.seconds)} so far",
        "" if status.seconds_left is None else f"about {duration(status.seconds_left)} left",
    ]
    return "; ".join(filter(None, parts))


def _spent(charge: Charge, status: RunStatus) -> str:
    """Formats the money spent, or the tokens if the run has no prices. "~" marks an estimate."""
    if not charge.tokens:
        return ""
    return ("~" if status.is_estimated else "") + (amount(charge.money) if status.spent.money else f"{charge.tokens:,}")


def _shorten(name: str, width: int) -> str:
    """Cuts out the middle of a long task name, since related tasks' names differ at either end."""
    return name if len(name) <= width else f"{name[: width // 2]}…{name[-((width - 1) // 2) :]}"


def duration(seconds: float) -> str:
    minutes = round(seconds / 60)
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{minutes} min" if minutes < 60 else f"{minutes // 60} h {minutes % 60:02} min"
