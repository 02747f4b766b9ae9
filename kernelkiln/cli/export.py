import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kernelkiln.cli.output import say, tell
from kernelkiln.runs.views.tables import counted


def command(
    folder: Annotated[Path, Argument(metavar="RUN", help="A run's folder.")],
    out: Annotated[Path, Option(metavar="DIR", help="Where to write; its name is the package's.")],
    tasks: Annotated[list[str] | None, Argument(metavar="[TASK...]", help="Default: all that have a winner.")] = None,
    also: Annotated[
        list[Path] | None, Option(metavar="RUN", help="Add a run in another dtype, or from another GPU.")
    ] = None,
    formats: Annotated[
        list[str] | None, Option("--format", metavar="NAME", help="Also write kernelbench, gpucodeforces or kernels.")
    ] = None,
    all_samples: Annotated[
        bool, Option("--all", help="With --format kernelbench: every sample, under KernelBench's file names.")
    ] = False,
    allow_slower: Annotated[bool, Option("--allow-slower", help="Export a winner that PyTorch beats.")] = False,
    allow_unsanitized: Annotated[
        bool, Option("--allow-unsanitized", help="Export a kernel that compute-sanitizer could not check.")
    ] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace files that are in the way.")] = False,
    test: Annotated[bool, Option("--test/--no-test", help="Run the self-test first, if there is a GPU.")] = True,
) -> None:
    """Write winners as a package that runs without kernelkiln."""
    from kernelkiln.exporter.package import export

    written = export(
        folder,
        out,
        tasks or (),
        allow_slower=allow_slower,
        allow_unsanitized=allow_unsanitized,
        also=also or (),
        formats=formats or (),
        overwrite=overwrite,
        test=test,
        progress=tell,
        all_samples=all_samples,
    )
    for line in (*(f"Left out {name}: {why}" for name, why in written.skipped.items()), *written.notes):
        tell(line)
    if all_samples:
        say(f"Wrote {counted(written.samples, 'sample')} to {out}. Many may be wrong: these are not winners.")
        say(f"To judge and score them: kernelkiln eval {shlex.quote(str(out))}")
        return
    outcomes = {
        "passed": "The self-test passed.",
        "failed": "The self-test FAILED on this GPU, which is of another architecture than was measured.",
        "not_run": f"The self-test was not run. On a GPU: python -m {written.package} test",
    }
    say(outcomes[written.self_test])
    for name, path in written.formats.items():
        say(f"The {name} format is in {path}")
    say(f"Install it with: pip install {shlex.quote(str(out) if out.is_absolute() else f'./{out}')}")
    for name, module in written.modules.items():
        say(f"  from {module} import Model, {written.functions[name]}")
