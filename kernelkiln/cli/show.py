"""Defines `kernelkiln show`, which reports on a run."""

import contextlib
import gc
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kernelkiln.cli.output import print_json, print_result, tell
from kernelkiln.errors import InputError
from kernelkiln.runs.attempt_detail import AttemptDetail
from kernelkiln.runs.comparison import Comparison, compare
from kernelkiln.runs.storage.reader import Reader
from kernelkiln.runs.views import json_report, text_report
from kernelkiln.runs.views.csv_report import attempts_csv, matches_csv


def command(
    folder: Annotated[Path, Argument(metavar="RUN", help="The folder of the run to show.")],
    item: Annotated[str | None, Argument(metavar="[TASK|ATTEMPT]", help="A task's name or attempt's number.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV, with one row for each attempt.")] = False,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write the run as one offline HTML page.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Let --html replace a file that is not a page.")] = False,
    serve: Annotated[bool, Option("--serve", help="Serve a live view of the run on 127.0.0.1.")] = False,
    port: Annotated[int | None, Option(metavar="N", min=1, max=65535, help="The port for --serve to use.")] = None,
    diff: Annotated[bool, Option("--diff", help="Print only an attempt's diff against its parent.")] = False,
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
        task, attempt_id = (None, None) if item is None else reader.locate(item)
        if against:
            with Reader(against) as other, _without_gc():
                _print_comparison(compare(reader, other, item), as_json, as_csv)
        elif html:
            _write_page(html, reader, task, attempt_id, overwrite)
        elif serve:
            _serve(reader.path, task, attempt_id, port or 0)
        elif attempt_id:
            _print_attempt(reader.attempt_detail(attempt_id), as_json, as_csv, diff)
        elif diff:
            raise InputError("--diff needs an attempt's number.")
        else:
            with _without_gc():
                _print_leaderboard(reader, task, as_json, as_csv)


@contextlib.contextmanager
def _without_gc() -> Iterator[None]:
    """Pauses the garbage collector, which would repeatedly walk a leaderboard's many small, acyclic objects."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _print_leaderboard(reader: Reader, task: str | None, as_json: bool, as_csv: bool) -> None:
    run = reader.leaderboard(task, shapes=as_json)
    if as_json:
        sys.stdout.writelines(json_report.run_json(run))  # JSON escapes all that is not plain ASCII
        sys.stdout.flush()
    elif as_csv:
        print_result(
            attempts_csv(json_report.attempt_data(summary, run.tasks[summary.task]) for summary in run.entries)
        )
    elif task is None:
        print_result(text_report.run_text(run))
    else:
        ranked, stored = run.tasks[task], reader.task_without_attempts(task)
        print_result(text_report.task_text(run, ranked, stored, reader.leading_verdict(ranked)))


def _print_attempt(detail: AttemptDetail, as_json: bool, as_csv: bool, diff: bool) -> None:
    if as_json:
        print_json(json_report.whole_attempt_data(detail), indent=2)
    elif as_csv:
        print_result(attempts_csv([json_report.attempt_data(detail.entry, detail.part)]))
    elif not diff:
        print_result(text_report.attempt_text(detail))
    elif not detail.diffs:
        missing = "code" if not detail.attempt.kernel else "parent"
        raise InputError(f"Attempt {detail.attempt.id} has no {missing}, so there is nothing to compare.")
    elif changes := "\n".join(filter(None, detail.diffs.values())):
        print_result(changes)
    else:
        tell(f"Attempt {detail.attempt.id} has the same code as its parent.")


def _print_comparison(comparison: Comparison, as_json: bool, as_csv: bool) -> None:
    if as_json:
        print_json(json_report.comparison_data(comparison), indent=2)
    elif as_csv:
        print_result(matches_csv(map(json_report.match_data, comparison.matches)))
    else:
        print_result(text_report.comparison_text(comparison))


def _write_page(file: Path, reader: Reader, task: str | None, attempt_id: int | None, overwrite: bool) -> None:
    from kernelkiln.runs.views.web.html_file import write_page

    if file == Path("-"):
        raise InputError("--html needs a file's name.")
    omissions = write_page(file, reader, task, attempt_id, overwrite)
    tell(" ".join([f"Wrote {file}.", *omissions]))


def _serve(path: Path, task: str | None, attempt_id: int | None, port: int) -> None:
    from kernelkiln.runs.views.web.server import run_server
    from kernelkiln.runs.views.web.views import address_of

    with run_server(path, port) as server:
        print_result(server.url + (address_of(task, attempt_id) if task is not None else ""))
        tell("Open the whole address above, token included. The page follows the run. Ctrl-C stops the server.")
        server.serve_forever()
