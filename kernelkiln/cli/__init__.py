"""Defines the command line. Commands import heavy modules only when they run, so `--help` and `show` start at once."""

import io
import os
import sys
from typing import Annotated

import typer

from kernelkiln import __version__
from kernelkiln.cli import doctor, evaluate, export, optimize, profile, run, show, tasks
from kernelkiln.cli.output import tell
from kernelkiln.errors import KilnError, SetupError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command("run")(run.command)
app.command("profile")(profile.command)
app.command("optimize")(optimize.command)
app.command("eval")(evaluate.command)
app.command("show")(show.command)
app.command("export")(export.command)
app.command("tasks")(tasks.command)
app.command("doctor")(doctor.command)


def _print_version(requested: bool) -> None:
    if requested:
        print(f"kernelkiln {__version__}")
        raise typer.Exit


@app.callback()
def _kernelkiln(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Have a language model write CUDA kernels for PyTorch operations, judge them, and export the winners."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="kernelkiln")
    except KilnError as error:
        tell(f"error: {error}")
        sys.exit(error.exit_status)
    except OSError as error:
        tell(f"error: {error.strerror or error}" + (f": {os.fsdecode(error.filename)}" if error.filename else ""))
        sys.exit(SetupError.exit_status)
