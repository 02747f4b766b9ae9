"""A run as one HTML file that needs nothing else. Each view in it is compressed, and unpacked when it is opened."""

import base64
import gzip
import itertools
from collections.abc import Iterator

from kernelkiln.runs.failure_causes import MAX_CAUSES, failures
from kernelkiln.runs.leaderboard import Leaderboard
from kernelkiln.runs.storage.reader import Reader
from kernelkiln.runs.views.tables import counted
from kernelkiln.runs.views.web import views

# The first bounds the time that writing takes. Under the second, the file can still go by mail.
MAX_KERNELS, MAX_BYTES = 500, 18 * 2**20
ABSENT = "absent"


def run_page(reader: Reader, task: str | None = None, number: int | None = None) -> tuple[str, list[str]]:
    """The page and the words for what it left out. It may be sent to others, so it names no path of this machine."""
    board = reader.board(task)
    packed: dict[str, str] = {}
    size = 0
    for key, view in _views(reader, board, number):
        if size + len(content := _pack(view)) > MAX_BYTES:
            break
        packed[key], size = content, size + len(content)
    left_out = _left_out(board, set(packed))
    if others := len(reader.task_names) - len(board.tasks):
        left_out.append(f"This file and its totals leave out the run's {counted(others, 'other task')}.")
    words = f"There is no such view. {views.ADDRESSES}"
    if left_out:
        words = " ".join([*left_out, f"For all of it: kernelkiln show {views.ANY_RUN} --serve"])
    packed[ABSENT] = _pack(views.message_view("Not in this file", words))
    start = "" if task is None else views.key_of(task, number)
    first = views.overview(reader, board, left_out, is_copy=True)
    return views.page(reader.name, first, start=start, packed=packed), left_out


def _views(reader: Reader, board: Leaderboard, first: int | None) -> Iterator[tuple[str, str]]:
    """The most wanted first."""
    parts = list(board.tasks.values())
    for part in parts:
        yield views.key_of(part.name), views.task_view(reader, board, part)
    wanted = itertools.chain(
        (entry for entry in board.entries if entry.id == first),
        (part.leader for part in parts),
        (cause.attempts[0] for group in failures(board.entries) for cause in group.causes[:MAX_CAUSES]),
        itertools.chain.from_iterable(itertools.zip_longest(*(part.best_first for part in parts))),
    )
    for number, task in itertools.islice({entry.id: entry.task for entry in wanted if entry}.items(), MAX_KERNELS):
        yield views.key_of(task, number), views.kernel_view(reader.dossier(number, board.tasks[task]))


def _left_out(board: Leaderboard, keys: set[str]) -> list[str]:
    tasks = sum(views.key_of(name) not in keys for name in board.tasks)
    attempts = sum(views.key_of(entry.task, entry.id) not in keys for entry in board.entries)
    words = []
    if attempts:
        words.append(
            f"To stay small, this file leaves out the code, prompts and verdicts of {attempts:,} of "
            f"{len(board.entries):,} attempts. It keeps each task's best first, and an example of each common failure."
        )
    if tasks:
        words.append(f"It leaves out the rankings of the last {tasks:,} of {len(board.tasks):,} tasks.")
    return words


def _pack(view: str) -> str:
    return base64.b64encode(gzip.compress(view.encode(errors="backslashreplace"), 6, mtime=0)).decode()
