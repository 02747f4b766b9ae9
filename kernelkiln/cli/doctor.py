"""Defines `kernelkiln doctor`, which checks this machine and the model's endpoint."""

from typing import Annotated

from typer import Exit, Option

from kernelkiln.cli.options import BaseUrlOption
from kernelkiln.cli.output import print_result
from kernelkiln.errors import SetupError


def command(
    model: Annotated[str | None, Option(metavar="NAME", help="Check that the endpoint has this model.")] = None,
    base_url: BaseUrlOption = None,
) -> None:
    """Check the GPU, driver, compilers, profiler, confinement and endpoint, and say how to fix each."""
    from kernelkiln.evaluator.doctor.checks import check_machine
    from kernelkiln.pipeline.llm.endpoint_check import check_endpoint

    checks = [*check_machine(), check_endpoint(model, base_url)]
    for check in checks:
        print_result(
            f"{check.state:7} {check.name}: {check.found}" + (f"\n{'':8}{check.remedy}" if check.remedy else "")
        )
    if any(check.state == "broken" for check in checks):
        raise Exit(SetupError.exit_status)
