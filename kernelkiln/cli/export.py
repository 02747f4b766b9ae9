"""Defines `kernelkiln export`, which writes a run's winners as a package."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kernelkiln.cli.output import print_result, tell
from kernelkiln.runs.views.formatting import counted


def command(
    folder: Annotated[Path, Argument(metavar="RUN", help="The folder of the run to export from.")],
    out: Annotated[Path, Option(metavar="DIR", help="The folder to write. Its name becomes the package's name.")],
    tasks: Annotated[
        list[str] | None, Argument(metavar="[TASK...]", help="Tasks to export. Default: each one that has a winner.")
    ] = None,
    also: Annotated[
        list[Path] | None, Option(metavar="RUN", help="Also export this run, made in another dtype or on another GPU.")
    ] = None,
    formats: Annotated[
        list[str] | None,
        Option("--format", metavar="NAME", help="An extra format: kernelbench, gpucodeforces or kernels."),
    ] = None,
    gpus: Annotated[
        list[str] | None,
        Option("--gpu", metavar="NAME", help="Also carry binaries for this GPU, such as A100 or 8.9."),
    ] = None,
    all_samples: Annotated[
        bool, Option("--all", help="With --format kernelbench, write every sample instead of a package.")
    ] = False,
    allow_slower: Annotated[bool, Option("--allow-slower", help="Also export winners that lose to PyTorch.")] = False,
    allow_unsanitized: Annotated[
        bool, Option("--allow-unsanitized", help="Export a kernel that compute-sanitizer could not check.")
    ] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace existing files in --out.")] = False,
    test: Annotated[bool, Option("--test/--no-test", help="Self-test the package if a GPU is present.")] = True,
) -> None:
    """Write a run's winning kernels as a Python package that runs without kernelkiln."""
    from kernelkiln.exporter.package import export

    result = export(
        folder,
        out,
        tasks or (),
        allow_slower=allow_slower,
        allow_unsanitized=allow_unsanitized,
        also=also or (),
        gpus=gpus or (),
        formats=formats or (),
        overwrite=overwrite,
        test=test,
        progress=tell,
        all_samples=all_samples,
    )
    for line in (*(f"Left out {name}: {why}" for name, why in result.skipped.items()), *result.notes):
        tell(line)
    if all_samples:
        print_result(f"Wrote {counted(result.samples, 'sample')} to {out}. Many may be wrong: these are not winners.")
        print_result(f"To judge and score them: kernelkiln eval {shlex.quote(str(out))}")
        return
    self_test_messages = {
        "passed": "The self-test passed.",
        "failed": "The self-test FAILED on this GPU, whose architecture is not the one that the run measured.",
        "not_run": f"The self-test was not run. On a GPU: python -m {result.package} test",
    }
    print_result(self_test_messages[result.self_test])
    for name, path in result.formats.items():
        print_result(f"The {name} format is in {path}")
    print_result(f"Install it with: pip install {shlex.quote(str(out) if out.is_absolute() else f'./{out}')}")
    if result.swaps:
        print_result(f"  model = {result.package}.apply(model)")
    for name, module in result.modules.items():
        print_result(f"  from {module} import Model, {result.functions[name]}")
