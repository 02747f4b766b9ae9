"""Defines `kernelkiln profile`, which shows where a whole model's time goes."""

from pathlib import Path
from typing import Annotated

from typer import Option

from kernelkiln.cli.options import WorkloadArgument
from kernelkiln.cli.output import print_json, print_result, tell
from kernelkiln.runs.views.workload_report import profile_data, profile_text


def command(
    workload: WorkloadArgument,
    out: Annotated[Path | None, Option(metavar="DIR", help="Write the regions there as task folders.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print every region as JSON.")] = False,
) -> None:
    """Find where a model's time goes, and which of its regions kernels could make faster."""
    from kernelkiln.workloads.api import profile

    found = profile(workload, out=out)
    if as_json:
        print_json(profile_data(found), indent=2)
    else:
        print_result(profile_text(found))
    if out:
        tell(f"The regions that could save time are task folders in {out}." if out.exists() else "No task was written.")
