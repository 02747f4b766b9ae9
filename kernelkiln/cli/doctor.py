import contextlib
import os
from typing import Annotated

from typer import Exit, Option

from kernelkiln.cli.output import say
from kernelkiln.errors import SetupError
from kernelkiln.records import RECORDED_MODEL, Check
from kernelkiln.tasks.text import suggest

MAX_MODELS_NAMED = 10


def command(
    model: Annotated[str | None, Option(metavar="NAME", help="Check that the endpoint lists it.")] = None,
    base_url: Annotated[str | None, Option(metavar="URL", help="The endpoint. Default: OPENAI_BASE_URL.")] = None,
) -> None:
    """Check the GPU, driver, compilers, profiler, confinement and endpoint, and say how to mend each."""
    from kernelkiln.evaluator.machine_checks import check_machine

    checks = [*check_machine(), _endpoint(model, base_url)]
    for check in checks:
        say(f"{check.state:7} {check.name}: {check.found}" + (f"\n{'':8}{check.remedy}" if check.remedy else ""))
    if any(check.state == "broken" for check in checks):
        raise Exit(SetupError.exit_status)


def _endpoint(model: str | None, base_url: str | None) -> Check:
    from kernelkiln.pipeline.replies.endpoint import URL_VARIABLE, Endpoint
    from kernelkiln.pipeline.replies.keys import KEY_VARIABLE
    from kernelkiln.pipeline.run_file import MODEL_VARIABLE

    if not (base_url or os.environ.get(URL_VARIABLE) or os.environ.get(KEY_VARIABLE)):
        remedy = f"Set {KEY_VARIABLE}, {URL_VARIABLE} or both. --batch and --model {RECORDED_MODEL} need neither."
        return Check(name="endpoint", state="absent", found="none is set", remedy=remedy)
    try:
        with contextlib.closing(Endpoint(base_url)) as endpoint:
            models = endpoint.list_models()
    except SetupError as error:
        return Check(name="endpoint", state="broken", found=str(error))
    model = model or os.environ.get(MODEL_VARIABLE)
    if models and model and model not in (*models, RECORDED_MODEL):
        remedy = suggest(model, models).strip()
        return Check(name="endpoint", state="broken", found=f"{endpoint.name} does not list {model}", remedy=remedy)
    listed = ", ".join(models) if 0 < len(models) <= MAX_MODELS_NAMED else f"{len(models)} models"
    return Check(name="endpoint", state="ok", found=f"{endpoint.name} answers, and lists {listed}")
