"""The overview, a task and a kernel as fragments of HTML, and the page that holds one."""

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
from kernelkiln.runs.code_refusals import refused_for
from kernelkiln.runs.failure_causes import MAX_CAUSES, failures
from kernelkiln.runs.kernelbench import text as kernelbench_words
from kernelkiln.runs.kernelbench.differences import HEADINGS
from kernelkiln.runs.kernelbench.figures import figures_of
from kernelkiln.runs.leaderboard import Leaderboard, TaskLeaderboard
from kernelkiln.runs.spending import amount
from kernelkiln.runs.storage.reader import Reader
from kernelkiln.runs.storage.store import RUN_FILE
from kernelkiln.runs.totals import Totals
from kernelkiln.runs.views.demangle import demangled
from kernelkiln.runs.views.run_summary import MOVED, next_steps
from kernelkiln.runs.views.tables import counted, figure, share
from kernelkiln.runs.views.terminal import plain
from kernelkiln.runs.views.web import charts, listings
from kernelkiln.runs.views.web.downloads import downloads, reproduction
from kernelkiln.runs.views.web.reasons import reason_pieces

TEMPLATES = Path(__file__).with_name("templates")
OVERVIEW, TASK, ATTEMPT = "overview", "task-", "attempt-"
# A browser is slow to lay out and sort many more rows.
MAX_ROWS, MAX_RELATED = 500, 20
# Of a kernel's ancestors, and of its children.
MAX_KIN = 8
# More would not fit beside a cause of failure, or in a tile.
MAX_FAILURES_LINKED, MAX_SPEEDUPS_LISTED = 12, 4
# Stands for the run's folder in commands, where the reader's own is not known.
ANY_RUN = Path("RUN")
ADDRESSES = f"Views have addresses such as #{OVERVIEW}, #{TASK}NAME and #{ATTEMPT}1."


def key_of(task: str | None, number: int | None = None) -> str:
    return f"{ATTEMPT}{number}" if number else OVERVIEW if task is None else TASK + task


def address_of(task: str | None, number: int | None = None) -> str:
    return f"#{quote(key_of(task, number), safe='')}"


def overview(
    reader: Reader, board: Leaderboard, left_out: Sequence[str] = (), is_copy: bool = False, is_idle: bool = False
) -> Markup:
    """It gives the next steps if no command is working on the run, and in a copy that holds every task."""
    is_resumable = reader.path == reader.folder or reader.path.name == RUN_FILE
    folder = reader.folder if is_resumable and not is_copy else ANY_RUN
    has_steps = is_idle or (is_copy and len(board.tasks) == len(reader.task_names))
    return _render(
        "overview",
        board=board,
        totals=Totals.of(board),
        figures=figures_of(board),
        left_out=left_out,
        main_results={name: _main_result(reader.leading_verdict(part)) for name, part in board.tasks.items()},
        is_idle=is_idle,
        folder=folder,
        steps=next_steps(board, folder, with_views=False) if has_steps else [],
    )


def task_view(reader: Reader, board: Leaderboard, part: TaskLeaderboard) -> Markup:
    return _render(
        "task",
        board=board,
        part=part,
        task=reader.task(part.name),
        verdict=reader.leading_verdict(part),
        fastest=_fastest_by_shape(part),
        history=charts.history(part),
        knots=charts.tree(part),
    )


def kernel_view(dossier: AttemptDetail) -> Markup:
    dossier = dataclasses.replace(dossier, run=ANY_RUN)  # the view and its downloads may be passed on
    part, entry = dossier.part, dossier.entry
    related = part.best_first[: min(MAX_RELATED, len(part.ranks))]
    ancestors = sorted(lineage.ancestry(entry, part.entries) - {entry.id})
    return _render(
        "kernel",
        dossier=dossier,
        part=part,
        entry=entry,
        downloads=downloads(dossier),
        reproduction=reproduction(dossier),
        reason=reason_pieces(dossier.attempt) if entry.failed else [],
        refused_for=part.entries.get(refused_for(entry.reason) or 0),
        related=related + [entry] * (entry.id in part.ranks and all(other.id != entry.id for other in related)),
        ancestors=[part.entries[number] for number in ancestors],
        children=[other for other in part.entries.values() if entry.id in (other.parent, other.other_parent)],
    )


def message_view(title: str, words: str) -> Markup:
    return _render("message", title=title, words=words)


def page(name: str, first: Markup, version: str = "", start: str = "", packed: Mapping[str, str] | None = None) -> str:
    """With a `version` it asks its server for views, and otherwise it finds them in `packed`."""
    style, script = (Markup((TEMPLATES / f"viewer.{kind}").read_text(encoding="utf-8")) for kind in ("css", "js"))
    policy = (
        f"default-src 'none'; style-src '{_digest(style)}'; script-src '{_digest(script)}'; img-src data:; "
        f"base-uri 'none'; form-action 'none'" + "; connect-src 'self'" * bool(version)
    )
    template = _templates().get_template("page.html.j2")
    values = {"policy": policy, "style": style, "script": script, "packed": packed or {}}
    return template.render(name=plain(name), first=first, version=version, start=start, **values)


def _main_result(verdict: Verdict | None) -> ShapeResult | None:
    """At the timed shape of the greatest weight."""
    return max(verdict.results, key=lambda result: result.weight, default=None) if verdict else None


def _fastest_by_shape(part: TaskLeaderboard) -> list[AttemptSummary]:
    shapes = len(part.leader.shapes_us) if part.leader else 0
    timed = [entry for entry in part.ranking if len(entry.shapes_us) == shapes]
    return [min(timed, key=lambda entry: entry.shapes_us[place]) for place in range(shapes)]


def _render(view: str, **values: object) -> Markup:
    """Control characters and overrides of direction are spelt out, since they can hide what code does."""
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
    templates.filters |= {"figure": figure, "share": share, "counted": counted, "amount": amount}
    templates.filters |= {"grouped": "{:,}".format, "demangled": demangled, "main_result": _main_result}
    templates.globals |= {"address_of": address_of, "failures": failures, "interval_scale": charts.interval_scale}
    templates.globals |= {"code_lines": listings.code_lines, "diff_lines": listings.diff_lines}
    templates.globals |= {"MAX_ROWS": MAX_ROWS, "MAX_CAUSES": MAX_CAUSES, "MAX_KIN": MAX_KIN, "MOVED": MOVED}
    templates.globals |= {"kernelbench": kernelbench_words, "DIFFERENCES": HEADINGS}
    templates.globals |= {"MAX_FAILURES_LINKED": MAX_FAILURES_LINKED, "MAX_SPEEDUPS_LISTED": MAX_SPEEDUPS_LISTED}
    templates.globals |= {"ANY_RUN": ANY_RUN}
    return templates
