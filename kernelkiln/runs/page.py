"""A run as one HTML page that needs nothing else."""

from pathlib import Path

import jinja2

from kernelkiln.runs.report import best_first
from kernelkiln.runs.run import Run
from kernelkiln.runs.summary import findings
from kernelkiln.runs.tables import ranking_rows, remarks, shape_rows


def run_page(run: Run) -> str:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=jinja2.StrictUndefined
    )
    return templates.get_template("page.html.j2").render(
        run=run,
        findings=findings(run),
        best_first=best_first,
        ranking_rows=ranking_rows,
        shape_rows=shape_rows,
        remarks=remarks,
    )
