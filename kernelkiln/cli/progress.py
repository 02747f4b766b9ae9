"""A run's progress on stderr: a table that redraws itself in a terminal, and plain lines anywhere else."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Protocol

from rich.console import Console
from rich.live import Live
from rich.text import Text

from kernelkiln.cli.output import tell
from kernelkiln.pipeline.budget import Charge
from kernelkiln.pipeline.status import RunStatus, TaskStatus
from kernelkiln.runs.spending import amount
from kernelkiln.runs.views.tables import Row, counted, figure, share
from kernelkiln.runs.views.terminal import filled, one_line, plain, table

# A log gets a line for each task that has changed, this often.
LOG_SECONDS = 30
# The table leaves this share of the screen to the lines above it.
MAX_SCREEN_SHARE = 0.6
# Names shrink between these, so that the other columns keep the room that they need.
MIN_NAME, MAX_NAME, OTHER_COLUMNS = 14, 40, 66
UNCONFIRMED = "*"


class Display(Protocol):
    def tell(self, line: str) -> None: ...
    def watch(self, status: RunStatus) -> None: ...


@contextlib.contextmanager
def progress_display() -> Iterator[Display]:
    console = Console(stderr=True, markup=False, highlight=False, emoji=False)
    if not sys.stderr.isatty() or console.is_dumb_terminal:
        yield Log()
        return
    with Live(
        console=console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
    ) as live:
        live.console.show_cursor()  # or a killed run would leave the terminal without one
        yield Screen(live)


class Log:
    def __init__(self) -> None:
        self._logged_at = 0.0
        self._logged: dict[str, TaskStatus] = {}

    def tell(self, line: str) -> None:
        tell(line)

    def watch(self, status: RunStatus) -> None:
        if not status.is_last and status.seconds - self._logged_at < LOG_SECONDS:
            return
        self._logged_at = status.seconds
        changed = [task for task in status.tasks if self._logged.get(task.name) != task._replace(seconds_left=None)]
        for task in changed:
            self._logged[task.name] = task._replace(seconds_left=None)
            cells = _row(task, status, " unconfirmed")
            tell(f"{one_line(task.name)}: " + "; ".join(f"{head} {text}" for head, text in cells.items() if text))
        if changed:
            tell(_footer(status))


class Screen:
    def __init__(self, live: Live) -> None:
        self._live = live

    def tell(self, line: str) -> None:
        self._live.console.print(Text(plain(line)), soft_wrap=True)

    def watch(self, status: RunStatus) -> None:
        console = self._live.console
        room = max(1, int(MAX_SCREEN_SHARE * console.height) - 5)
        tasks = status.tasks
        if len(tasks) > room:
            tasks = sorted(tasks, key=lambda task: (not task.is_active, task.waits_for == "its turn"))[:room]
        width = min(MAX_NAME, max(MIN_NAME, console.width - OTHER_COLUMNS))
        rows = [{"task": _short(task.name, width), **_row(task, status, UNCONFIRMED)} for task in tasks]
        head, *lines = table(filled(rows), fold=False).split("\n")
        more = [f"  and {counted(len(status.tasks) - len(tasks), 'more task')}"] * (len(status.tasks) > len(tasks))
        key = [f"  {UNCONFIRMED} unconfirmed"] * any(task.speedup and not task.is_confirmed for task in tasks)
        parts = [
            Text(),
            Text(head, "bold"),
            *(Text(line, "" if task.is_active else "dim") for line, task in zip(lines, tasks, strict=False)),
            *map(Text, [*more, *key, f"  {_footer(status)}"]),
        ]
        self._live.update(Text("\n", no_wrap=True, overflow="ellipsis").join(parts), refresh=True)


def _row(task: TaskStatus, status: RunStatus, unconfirmed: str) -> Row:
    return {
        "replies": f"{task.replies}/{task.wanted}",
        "best": figure(task.speedup, "x" if task.is_confirmed else f"x{unconfirmed}"),
        "of limit": share(task.share_of_limit),
        "spent" if status.spent.money else "tokens": _spent(task.spent, status),
        "left": "" if task.seconds_left is None else f"~{duration(task.seconds_left)}",
        "waits for": task.waits_for + f" (~{task.streamed_tokens:,} tokens so far)" * bool(task.streamed_tokens),
    }


def _footer(status: RunStatus) -> str:
    streamed = sum(task.streamed_tokens for task in status.tasks)
    facts = [
        f"{sum(task.is_active for task in status.tasks)} of {counted(len(status.tasks), 'task')} at work",
        "recorded replies" * status.is_recorded,
        streamed and f"receiving ~{streamed:,} tokens",
        status.spent.tokens and f"spent {_spent(status.spent, status)}" + " tokens" * (not status.spent.money),
        f"{duration(status.seconds)} so far",
        status.seconds_left is not None and f"about {duration(status.seconds_left)} left",
    ]
    return "; ".join(str(fact) for fact in facts if fact)


def _spent(charge: Charge, status: RunStatus) -> str:
    """Tokens, where there are no prices."""
    if not charge.tokens:
        return ""
    return "~" * status.is_estimated + (amount(charge.money) if status.spent.money else f"{charge.tokens:,}")


def _short(name: str, width: int) -> str:
    """Names in a family differ at either end."""
    return name if len(name) <= width else f"{name[: width // 2]}…{name[-((width - 1) // 2) :]}"


def duration(seconds: float) -> str:
    minutes = round(seconds / 60)
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{minutes} min" if minutes < 60 else f"{minutes // 60} h {minutes % 60:02} min"
