import contextlib
import gc
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kernelkiln.cli.output import say, say_json, tell
from kernelkiln.errors import InputError
from kernelkiln.runs.attempt_detail import AttemptDetail
from kernelkiln.runs.comparison import Comparison, compare
from kernelkiln.runs.storage.reader import Reader
from kernelkiln.runs.views import json_report, screens
from kernelkiln.runs.views.csv_report import attempts_csv, matches_csv


def command(
    folder: Annotated[Path, Argument(metavar="RUN", help="A run's folder.")],
    part: Annotated[
        str | None, Argument(metavar="[TASK|ATTEMPT]", help="A task's name or an attempt's number.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    as_csv: Annotated[bool, Option("--csv", help="Print a row an attempt.")] = False,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write one page that works offline.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Let --html replace a file that is not a page.")] = False,
    serve: Annotated[bool, Option("--serve", help="Serve that page on 127.0.0.1, following the run.")] = False,
    port: Annotated[int | None, Option(metavar="N", min=1, max=65535, help="For --serve. Default: a free one.")] = None,
    diff: Annotated[bool, Option("--diff", help="Print only an attempt's changes to its parent.")] = False,
    against: Annotated[Path | None, Option(metavar="RUN", help="Compare with another run, task by task.")] = None,
) -> None:
    """Show a run's winners and rankings, one task, or one attempt."""
    if sum(map(bool, (as_json, as_csv, html, serve, diff))) > 1:
        raise InputError("Give one of --json, --csv, --html, --serve and --diff.")
    if against and (html or serve or diff):
        raise InputError("--against prints text, --json or --csv.")
    if port and not serve:
        raise InputError("--port needs --serve.")
    if overwrite and not html:
        raise InputError("--overwrite needs --html.")
    with Reader(folder) as reader:
        task, number = (None, None) if part is None else reader.locate(part)
        if against:
            with Reader(against) as other, _uncollected():
                _print_comparison(compare(reader, other, part), as_json, as_csv)
        elif html:
            _write_page(html, reader, task, number, overwrite)
        elif serve:
            _serve(reader.path, task, number, port or 0)
        elif number:
            _print_attempt(reader.dossier(number), as_json, as_csv, diff)
        elif diff:
            raise InputError("--diff needs an attempt's number.")
        else:
            with _uncollected():
                _print_board(reader, task, as_json, as_csv)


@contextlib.contextmanager
def _uncollected() -> Iterator[None]:
    """A board is many small objects with no cycles, which the collector would walk again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _print_board(reader: Reader, task: str | None, as_json: bool, as_csv: bool) -> None:
    board = reader.board(task, shapes=as_json)
    if as_json:
        sys.stdout.writelines(json_report.run_json(board))  # JSON escapes all that is not plain ASCII
        sys.stdout.flush()
    elif as_csv:
        say(attempts_csv(json_report.attempt_data(entry, board.tasks[entry.task]) for entry in board.entries)[:-1])
    elif task is None:
        say(screens.run_text(board))
    else:
        part = board.tasks[task]
        say(screens.task_text(board, part, reader.leading_verdict(part)))


def _print_attempt(dossier: AttemptDetail, as_json: bool, as_csv: bool, diff: bool) -> None:
    if as_json:
        say_json(json_report.whole_attempt_data(dossier), indent=2)
    elif as_csv:
        say(attempts_csv([json_report.attempt_data(dossier.entry, dossier.part)])[:-1])
    elif not diff:
        say(screens.attempt_text(dossier))
    elif not dossier.diffs:
        lack = "code" if not dossier.attempt.kernel else "parent"
        raise InputError(f"Attempt {dossier.attempt.id} has no {lack}, so there is nothing to compare.")
    elif changes := "\n".join(filter(None, dossier.diffs.values())):
        say(changes)
    else:
        tell("It has the same code as its parent.")


def _print_comparison(comparison: Comparison, as_json: bool, as_csv: bool) -> None:
    if as_json:
        say_json(json_report.comparison_data(comparison), indent=2)
    elif as_csv:
        say(matches_csv(map(json_report.match_data, comparison.matches))[:-1])
    else:
        say(screens.comparison_text(comparison))


def _write_page(file: Path, reader: Reader, task: str | None, number: int | None, overwrite: bool) -> None:
    from kernelkiln.runs.views.web.page_file import write_page

    if file == Path("-"):
        raise InputError("--html needs a file's name.")
    left_out = write_page(file, reader, task, number, overwrite)
    tell(" ".join([f"Wrote {file}.", *left_out]))


def _serve(path: Path, task: str | None, number: int | None, port: int) -> None:
    from kernelkiln.runs.views.web.server import run_server
    from kernelkiln.runs.views.web.views import address_of

    with run_server(path, port) as server:
        say(server.url + (address_of(task, number) if task is not None else ""))
        tell("The page follows the run, and opens only by this whole address. Ctrl-C stops the server.")
        server.serve_forever()
