"""Renders the overview, a task and a kernel as HTML fragments, and the page that displays them."""

import base64
import dataclasses
import functools
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import quote

import jinja2
from markupsafe import Markup

from kernelkiln.records import ShapeResult, Verdict
from kernelkiln.runs import lineage
from kernelkiln.runs.attempt_detail import AttemptDetail
from kernelkiln.runs.attempt_summary import AttemptSummary
from kernelkiln.runs.failure_causes import MAX_CAUSES, failures
from kernelkiln.runs.kernelbench import text as kernelbench_text
from kernelkiln.runs.kernelbench.metrics import metrics_of
from kernelkiln.runs.leaderboard import Leaderboard, TaskLeaderboard
from kernelkiln.runs.spending import amount
from kernelkiln.runs.storage.reader import Reader
from kernelkiln.runs.storage.store import RUN_FILE
from kernelkiln.runs.totals import Totals
from kernelkiln.runs.views import workload_report
from kernelkiln.runs.views.failure_reasons import demangled, reason_pieces
from kernelkiln.runs.views.formatting import (
    SIZES_HEADING,
    baseline_labels,
    counted,
    duration,
    figure,
    memory,
    memory_ranking_note,
    share,
)
from kernelkiln.runs.views.run_summary import ENVIRONMENT_CHANGED, next_steps
from kernelkiln.runs.views.task_description import describe_task
from kernelkiln.runs.views.terminal import plain
from kernelkiln.runs.views.web import charts, kernel_files

TEMPLATES = Path(__file__).with_name("templates")
OVERVIEW, TASK, ATTEMPT = "overview", "task-", "attempt-"
# Tables are cut at these lengths, since a browser is slow to lay out and sort many more rows.
MAX_ROWS, MAX_RELATED = 500, 20
# This stands for the run's folder in commands, on a page that may be opened on another machine.
ANY_RUN = Path("RUN")
ADDRESSES = f"Views have addresses such as #{OVERVIEW}, #{TASK}NAME and #{ATTEMPT}1."


def key_of(task: str | None, attempt_id: int | None = None) -> str:
    return f"{ATTEMPT}{attempt_id}" if attempt_id else OVERVIEW if task is None else TASK + task


def address_of(task: str | None, attempt_id: int | None = None) -> str:
    return f"#{quote(key_of(task, attempt_id), safe='')}"


def overview(
    reader: Reader, run: Leaderboard, omissions: Sequence[str] = (), is_offline: bool = False, is_idle: bool = False
) -> Markup:
    """Renders the overview, with next steps if the run is idle or this is an offline page of all its tasks."""
    is_resumable = reader.path == reader.folder or reader.path.name == RUN_FILE
    folder = reader.folder if is_resumable and not is_offline else ANY_RUN
    has_steps = is_idle or (is_offline and len(run.tasks) == len(reader.task_names))
    return _render(
        "overview",
        run=run,
        totals=Totals.of(run),
        figures=metrics_of(run),
        omissions=omissions,
        main_results={name: _main_result(reader.leading_verdict(task)) for name, task in run.tasks.items()},
        is_idle=is_idle,
        folder=folder,
        steps=next_steps(run, folder, with_views=False) if has_steps else [],
    )


def task_view(reader: Reader, run: Leaderboard, task: TaskLeaderboard) -> Markup:
    stored = reader.task_without_attempts(task.name)
    return _render(
        "task",
        run=run,
        task=task,
        spec=stored.task,
        description=describe_task(stored),
        sources=kernel_files.task_sources(stored.task),
        verdict=reader.leading_verdict(task),
        fastest=_fastest_by_shape(task),
        history=charts.history(task),
        nodes=charts.tree(task),
    )


def kernel_view(detail: AttemptDetail) -> Markup:
    detail = dataclasses.replace(detail, run=ANY_RUN)  # the view and its downloads may be passed on
    task, summary = detail.part, detail.entry
    related = task.best_first[: min(MAX_RELATED, len(task.ranks))]
    if summary.id in task.ranks and all(other.id != summary.id for other in related):
        related.append(summary)
    faulty_id = summary.inherited_from
    ancestors = sorted(lineage.ancestry(summary, task.entries) - {summary.id})
    return _render(
        "kernel",
        detail=detail,
        task=task,
        summary=summary,
        downloads=kernel_files.downloads(detail),
        reproduction=kernel_files.reproduction(detail),
        reason=reason_pieces(detail.attempt, faulty_id or summary.same_as or summary.id) if summary.failed else [],
        refused_for=task.entries.get(faulty_id or 0),
        related=related,
        ancestors=[task.entries[attempt_id] for attempt_id in ancestors],
        children=[other for other in task.entries.values() if summary.id in (other.parent, other.other_parent)],
    )


def message_view(title: str, message: str) -> Markup:
    return _render("message", title=title, message=message)


def page(name: str, first: Markup, version: str = "", start: str = "", packed: Mapping[str, str] | None = None) -> str:
    """Renders the whole page. With a `version` it fetches views from the server; otherwise they are in `packed`."""
    style, script = (Markup((TEMPLATES / f"viewer.{kind}").read_text(encoding="utf-8")) for kind in ("css", "js"))
    csp = (
        f"default-src 'none'; style-src '{_digest(style)}'; script-src '{_digest(script)}'; img-src data:; "
        f"base-uri 'none'; form-action 'none'" + ("; connect-src 'self'" if version else "")
    )
    template = _templates().get_template("page.html.j2")
    values = {"csp": csp, "style": style, "script": script, "packed": packed or {}}
    return template.render(name=plain(name), first=first, version=version, start=start, **values)


def _main_result(verdict: Verdict | None) -> ShapeResult | None:
    """Returns the result at the timed shape with the greatest weight."""
    return max(verdict.results, key=lambda result: result.weight, default=None) if verdict else None


def _fastest_by_shape(task: TaskLeaderboard) -> list[AttemptSummary]:
    shapes = len(task.leader.shapes_us) if task.leader else 0
    timed = [summary for summary in task.ranking if len(summary.shapes_us) == shapes]
    return [min(timed, key=lambda summary: summary.shapes_us[index]) for index in range(shapes)]


def _render(view: str, **values: object) -> Markup:
    """Renders a template, escaping control characters and bidirectional overrides, which can hide what code does."""
    return Markup(plain(_templates().get_template(f"{view}.html.j2").render(values).replace("\r\n", "\n")))


def _digest(text: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    templates.filters |= {"figure": figure, "share": share, "counted": counted, "amount": amount, "memory": memory}
    templates.filters |= {"grouped": "{:,}".format, "demangled": demangled, "main_result": _main_result}
    templates.globals |= {"address_of": address_of, "failures": failures, "interval_axis": charts.interval_axis}
    templates.globals |= {"code_lines": kernel_files.code_lines, "diff_lines": kernel_files.diff_lines}
    templates.globals |= {"MAX_ROWS": MAX_ROWS, "MAX_CAUSES": MAX_CAUSES, "ENVIRONMENT_CHANGED": ENVIRONMENT_CHANGED}
    templates.globals |= {"kernelbench": kernelbench_text, "ANY_RUN": ANY_RUN, "baseline_labels": baseline_labels}
    templates.globals |= {"MEMORY_RANKING": memory_ranking_note(), "SIZES_HEADING": SIZES_HEADING}
    templates.filters |= {"duration": duration}
    templates.globals |= {"workload_report": workload_report, "region_bars": charts.region_bars}
    return templates
