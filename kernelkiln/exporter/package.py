"""Runs an export: selects the kernels, checks and builds them, runs the self-test, and writes the files."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Literal

from kernelkiln.errors import InputError, SetupError
from kernelkiln.evaluator import Evaluator, Fault
from kernelkiln.evaluator.confinement.protections import Unconfined
from kernelkiln.evaluator.gpu.known_gpus import known_gpu
from kernelkiln.exporter import binaries, contents, formats, names, task_code, writing
from kernelkiln.exporter.checks import MissingChecks, self_test
from kernelkiln.exporter.contents import Files, TaskExport
from kernelkiln.exporter.dispatch_table import make_spec
from kernelkiln.exporter.selection import CannotExport, Selection, choose
from kernelkiln.exporter.swap_plan import swap_plan
from kernelkiln.records import Gpu, Record, TaskFacts
from kernelkiln.records.verdicts import OLDER_JUDGE
from kernelkiln.runs.run import Run
from kernelkiln.runs.storage.store import open_run
from kernelkiln.runs.views.formatting import older_judge
from kernelkiln.tasks.exportability import limits_of_export

SAMPLED_ONLY = "The task's shapes follow its range in no simple way, so only the sampled sizes run the kernel."

Runs = str | Path | Run


class NothingToExport(InputError):
    def __init__(self, skipped: Mapping[str, str]) -> None:
        super().__init__(" ".join(["Nothing was exported.", *(f"{name}: {why}" for name, why in skipped.items())]))
        self.skipped = dict(skipped)


class Export(Record):
    """What `export` wrote. With `all_samples` there is no package, and `samples` counts the files of samples."""

    folder: Path
    package: str = ""
    modules: dict[str, str] = {}
    """For each task, the module to import `Model` from."""
    skipped: dict[str, str] = {}
    """For each task that was left out, the reason."""
    functions: dict[str, str] = {}
    """For each task, the name of the function in its module."""
    formats: dict[str, Path] = {}
    self_test: Literal["passed", "failed", "not_run"] = "not_run"
    """A package that failed is written only if this GPU is of another architecture than was measured."""
    notes: tuple[str, ...] = ()
    samples: int = 0
    swaps: tuple[str, ...] = ()
    """The operations that the package's `apply` puts into a model."""


def export(
    run: Runs,
    out: str | Path,
    tasks: Sequence[str] = (),
    *,
    allow_slower: bool = False,
    also: Runs | Sequence[Runs] = (),
    formats: Sequence[str] = (),
    overwrite: bool = False,
    test: bool = True,
    progress: Callable[[str], None] = lambda _: None,
    all_samples: bool = False,
    allow_unsanitized: bool = False,
    gpus: Sequence[str] = (),
    offers_all_swaps: bool = False,
) -> Export:
    """Writes the winners of `tasks`, or of all that have one, as a package named after the folder `out`.

    `also` are more runs, in other types or on other GPUs. With `test`, a GPU here runs the self-test first.
    A GPU here also gives a kernel the checks that it lacks. `allow_unsanitized` exports one that stays unsanitized.
    The package also carries binaries for `gpus`, each a name such as A100 or a compute capability.
    With `all_samples` and the kernelbench format, it writes every model-written sample in place of a package.
    `offers_all_swaps` is for the whole model's judge: the package then lists a swap for every winner.
    """
    given = [run, *([also] if isinstance(also, Runs) else also)]
    runs = [each if isinstance(each, Run) else open_run(each) for each in given]
    named, folder = [tasks] if isinstance(tasks, str) else tasks, Path(out)
    wanted = [formats] if isinstance(formats, str) else formats
    targets = list(map(known_gpu, [gpus] if isinstance(gpus, str) else gpus))
    names.check_folder_name(folder)
    if all_samples:
        return _export_samples(runs, named, folder, wanted, overwrite)
    exporter = _Exporter(runs, folder, wanted, targets, progress)
    selections, exporter.skipped = choose(runs, named, allow_slower)
    exporter.must_have(selections, bool(named))
    writing.check_room(folder, ["README.md", "pyproject.toml", f"{exporter.package}/__init__.py"], overwrite)

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(SetupError):  # on Windows, where a package can still be written
            exporter.evaluator = stack.enter_context(Evaluator())
        checks = MissingChecks(exporter.evaluator, allow_unsanitized, max(r.settings.timeout for r in runs), progress)
        for name, each in selections.items():
            exporter.add(name, each, checks)
        exporter.must_have(exporter.operations, bool(named))
        files = exporter.files(runs[0], offers_all_swaps)
        writing.check_room(folder, files, overwrite)
        if test:
            exporter.test()
    writing.write(folder, files, overwrite)
    return exporter.result()


def _export_samples(runs: list[Run], tasks: Sequence[str], out: Path, wanted: Sequence[str], overwrite: bool) -> Export:
    if formats.known(wanted) != ["kernelbench"] or runs[1:]:
        raise InputError("--all writes one run's samples for KernelBench. Give --format kernelbench, and no --also.")
    files, count, notes = formats.sample_files(runs[0], tasks)
    if not count:
        raise InputError(" ".join(["Nothing was exported: there is no model-written sample.", *notes[:1]]))
    writing.write(out, files, overwrite)
    return Export(folder=out, formats={"kernelbench": out}, notes=tuple(notes), samples=count)


class _Exporter:
    """Collects an export's operations, notes and skipped tasks, as each task is checked and built."""

    def __init__(
        self,
        runs: list[Run],
        folder: Path,
        wanted: Sequence[str],
        targets: Sequence[Gpu],
        progress: Callable[[str], None],
    ) -> None:
        self._modules = names.module_names(name for run in runs for name in run.tasks)
        self._folder, self._formats, self._progress = folder, formats.known(wanted), progress
        self.package = names.package_name(folder)
        self.evaluator: Evaluator | None = None
        self._targets = targets
        self.operations: dict[str, TaskExport] = {}
        self.skipped: dict[str, str] = {}
        self._notes: list[str] = []
        self._swaps: tuple[str, ...] = ()
        self._tested: Literal["passed", "failed", "not_run"] = "not_run"

    def must_have(self, found: Mapping[str, object], needs_all: bool) -> None:
        if not found or (needs_all and self.skipped):
            raise NothingToExport(self.skipped)

    def add(self, name: str, stored: list[Selection], checks: MissingChecks) -> None:
        selections = []
        for selection, reasons in map(checks.of, stored):
            if selection:
                selections.append(selection)
                self._note(name, *reasons)
            else:
                self.skipped[name] = " ".join(filter(None, (self.skipped.get(name), *reasons)))
        if not selections:
            return
        self._progress(f"{name}: building")
        module = self._modules[name]
        try:
            operation = TaskExport(module, selections, make_spec(module, selections, self._inspect(selections[0])))
        except CannotExport as error:
            self.skipped[name] = str(error)
            return
        for selection in selections:
            binaries.add_measured(self.evaluator, operation, selection)
            binaries.add_others(self.evaluator, operation, selection, self._targets)
            if selection.task.ranges and not any(case.ranges for case in operation.spec.cases):
                operation.notes.append(SAMPLED_ONLY)
            if any(OLDER_JUDGE in selected.verdict.marks for selected in selection.kernels):
                self._note(name, f"{older_judge(selection.environment)} Export on its GPU to have those checks.")
        operation.notes = list(dict.fromkeys(operation.notes))
        self.operations[name] = operation
        for other in self._formats:
            if what := formats.why_not_held(other, operation):
                self._note(name, f"it is left out of the {other} format, which cannot hold {what}.")
        self._note(name, *limits_of_export(operation.task))
        if unlisted := ", ".join(task_code.libraries(operation.task, operation.launchers)[1]):
            self._note(name, f"it imports {unlisted}, which pip will not install with the package. Install that too.")
        self._note(name, *operation.notes)

    def files(self, run: Run, offers_all_swaps: bool) -> Files:
        operations = list(self.operations.values())
        plan = swap_plan(run, self.operations, offers_all_swaps) if run.workload else None
        if plan and plan["why_none"]:
            self._notes.append(f"{plan['why_none']}, so `apply` leaves a model as it is.")
        self._swaps = tuple(swap["operation"] for swap in plan["swaps"]) if plan else ()
        files = contents.project_files(self.package, operations, plan)
        for name in self._formats:
            written = formats.WRITERS[name](self.package, formats.held(name, operations))
            files |= contents.within(f"{formats.FOLDER}/{name}", written)
        return files

    def test(self) -> None:
        if not (self.evaluator and (here := self.evaluator.environment)):
            return
        self._progress(f"Running the self-test on {here.gpu.name}")
        operations = list(self.operations.values())
        try:
            passed, output = self_test(self.evaluator, self.package, operations)
        except Unconfined as error:
            self._notes.append(f"The self-test was left out. {error}")
            return
        self._tested = "passed" if passed else "failed"
        measured = ([selection.environment.gpu.capability for selection in each.selections] for each in operations)
        if not passed and all(here.gpu.capability in each for each in measured):
            raise SetupError(f"The self-test failed, so nothing was exported. --no-test skips it.\n{output}")
        if output:
            self._notes.append(f"The self-test said:\n{output}")

    def result(self) -> Export:
        written = (name for name in self._formats if formats.held(name, list(self.operations.values())))
        return Export(
            folder=self._folder,
            package=self.package,
            modules={name: f"{self.package}.{operation.module}" for name, operation in self.operations.items()},
            functions={name: operation.function for name, operation in self.operations.items()},
            skipped=self.skipped,
            formats={name: self._folder / formats.FOLDER / name for name in written},
            self_test=self._tested,
            notes=tuple(self._notes),
            swaps=self._swaps,
        )

    def _note(self, task: str, *notes: str) -> None:
        self._notes += [f"{task}: {note}" for note in notes]

    def _inspect(self, selection: Selection) -> TaskFacts:
        """Inspects the task again, since an older run's facts do not say whether the reference has side effects."""
        try:
            if self.evaluator:
                task = selection.task.with_backward(False).model_copy(update={"ranges": {}})
                return self.evaluator.inspect(task, with_neighbours=False)
        except Fault as fault:
            self._note(selection.task.name, f"it is exported as the run found it, but is refused here. {fault}")
        except SetupError:
            pass
        return selection.facts
