"""An export from start to end."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Literal

from kernelkiln.errors import InputError, SetupError
from kernelkiln.evaluator import Evaluator, Fault
from kernelkiln.evaluator.building.build_queue import CUBINS
from kernelkiln.evaluator.confinement.protections import Unconfined
from kernelkiln.exporter import contents, formats, names, writing
from kernelkiln.exporter.contents import Files, Operation
from kernelkiln.exporter.dispatch_table import CannotExport, make_spec
from kernelkiln.exporter.missing_checks import MissingChecks
from kernelkiln.exporter.run_selftest import self_test
from kernelkiln.exporter.samples import sample_files
from kernelkiln.exporter.selection import Entry, choose
from kernelkiln.records import DEFAULT_TIMEOUT, Record, TaskFacts
from kernelkiln.records.verdicts import OLDER_JUDGE
from kernelkiln.runs.run import Run
from kernelkiln.runs.storage.store import open_run
from kernelkiln.runs.views.tables import older_judge

TILE_NOTE = (
    "is CUDA Tile C++, and carries its cubins. Where a call needs another, as on another architecture, "
    "that takes nvcc 13.3 or newer; without it the reference runs."
)

Runs = str | Path | Run


class Export(Record):
    folder: Path
    package: str
    modules: dict[str, str]
    """For each task, the module to import `Model` from."""
    skipped: dict[str, str]
    """For each task left out, why."""
    functions: dict[str, str] = {}
    """For each task, the name of the function in its module."""
    formats: dict[str, Path] = {}
    self_test: Literal["passed", "failed", "not_run"] = "not_run"
    """Only on a GPU of another architecture is a package written though it failed."""
    notes: tuple[str, ...] = ()
    samples: int = 0
    """How many `all_samples` wrote. It writes no package."""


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
) -> Export:
    """Writes the winners of `tasks`, or of all that have one, as a package named after the folder `out`.

    `also` are more runs, in other types or on other GPUs. With `test`, a GPU here runs the self-test first.
    A GPU here also gives a kernel the checks that it lacks. `allow_unsanitized` exports one that stays unsanitized.
    With `all_samples` and the kernelbench format, it writes every model-written sample in place of a package.
    """
    given = [run, *([also] if isinstance(also, Runs) else also)]
    runs = [own if isinstance(own, Run) else open_run(own) for own in given]
    named, folder = [tasks] if isinstance(tasks, str) else tasks, Path(out)
    wanted = [formats] if isinstance(formats, str) else formats
    names.check_folder_name(folder)
    if all_samples:
        return _export_samples(runs, named, folder, wanted, overwrite)
    job = _Job(folder, wanted, bool(named), progress, names.module_names(name for own in runs for name in own.tasks))
    entries, job.skipped = choose(runs, named, allow_slower)
    job.must_have(entries)
    writing.check_room(folder, ["README.md", "pyproject.toml", f"{job.package}/__init__.py"], overwrite)

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(SetupError):  # on Windows, where a package can still be written
            job.evaluator = stack.enter_context(Evaluator())
        vetting = MissingChecks(job.evaluator, allow_unsanitized, max(own.settings.timeout for own in runs), progress)
        for name, own in entries.items():
            job.add(name, own, vetting)
        job.must_have(job.operations)
        files = job.files()
        writing.check_room(folder, files, overwrite)
        if test:
            job.test()
    writing.write(folder, files, overwrite)
    return job.result()


def _export_samples(
    runs: Sequence[Run], tasks: Sequence[str], folder: Path, wanted: Sequence[str], overwrite: bool
) -> Export:
    if formats.known(wanted) != ["kernelbench"] or runs[1:]:
        raise InputError("--all writes one run's samples for KernelBench. Give --format kernelbench, and no --also.")
    if not (found := sample_files(runs[0], tasks)).count:
        raise InputError(" ".join(["Nothing was exported: there is no model-written sample.", *found.notes[:1]]))
    writing.write(folder, found.files, overwrite)
    written = {"formats": {"kernelbench": folder}, "notes": found.notes, "samples": found.count}
    return Export.model_validate({"folder": folder, "package": "", "modules": {}, "skipped": {}} | written)


class _Job:
    def __init__(
        self,
        folder: Path,
        wanted: Sequence[str],
        is_named: bool,
        progress: Callable[[str], None],
        modules: Mapping[str, str],
    ) -> None:
        self._folder, self._formats, self._is_named, self._progress = folder, formats.known(wanted), is_named, progress
        self.package, self._modules = names.package_name(folder), modules
        self.evaluator: Evaluator | None = None
        self.operations: dict[str, Operation] = {}
        self.skipped: dict[str, str] = {}
        self._notes: list[str] = []
        self._tested: Literal["passed", "failed", "not_run"] = "not_run"

    def must_have(self, found: Mapping[str, object]) -> None:
        if not found or (self._is_named and self.skipped):
            reasons = (f"{name}: {why}" for name, why in self.skipped.items())
            raise InputError(" ".join(["Nothing was exported.", *reasons]))

    def add(self, name: str, stored: list[Entry], vetting: MissingChecks) -> None:
        entries = []
        for entry, reasons in map(vetting.of, stored):
            if entry:
                entries.append(entry)
                self._notes += [f"{name}: {reason}" for reason in reasons]
            else:
                self.skipped[name] = " ".join(filter(None, (self.skipped.get(name), *reasons)))
        if not entries:
            return
        self._progress(f"{name}: building")
        module = self._modules[name]
        try:
            operation = Operation(module, entries, make_spec(module, entries, self._inspect(entries[0])))
        except CannotExport as error:
            self.skipped[name] = str(error)
            return
        for entry in entries:
            self._build(operation, entry)
            if any(OLDER_JUDGE in shipped.verdict.marks for shipped in entry.kernels):
                self._notes.append(f"{name}: {older_judge(entry.environment)} Export on its GPU to have those checks.")
        operation.notes = list(dict.fromkeys(operation.notes))
        self.operations[name] = operation
        if entries[0].kernels[0].kernel.language == "tile":
            lacking = (own for own in self._formats if own in formats.FROM_SOURCE)
            self._notes += [
                f"{name}: it is left out of the {own} format, which cannot hold Tile kernels." for own in lacking
            ]
        self._notes += [f"{name}: {note}" for note in operation.notes]

    def files(self) -> Files:
        operations = list(self.operations.values())
        files = contents.project_files(self.package, operations)
        for name in self._formats:
            files |= contents.within(f"{formats.FOLDER}/{name}", formats.write(name, self.package, operations))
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
        measured = ([entry.environment.gpu.capability for entry in own.entries] for own in operations)
        if not passed and all(here.gpu.capability in own for own in measured):
            raise SetupError(f"The self-test failed, so nothing was exported. --no-test skips it.\n{output}")
        self._notes += [f"The self-test said:\n{output}"] if output else []

    def result(self) -> Export:
        return Export(
            folder=self._folder,
            package=self.package,
            modules={name: f"{self.package}.{operation.module}" for name, operation in self.operations.items()},
            functions={name: operation.function for name, operation in self.operations.items()},
            skipped=self.skipped,
            formats={
                name: self._folder / formats.FOLDER / name
                for name in self._formats
                if formats.held(name, list(self.operations.values()))
            },
            self_test=self._tested,
            notes=tuple(self._notes),
        )

    def _inspect(self, entry: Entry) -> TaskFacts:
        """An older run's facts do not say whether the reference has side effects."""
        try:
            if self.evaluator:
                task = entry.task.with_backward(False).model_copy(update={"ranges": {}})
                return self.evaluator.inspect(task, with_neighbours=False)
        except Fault as fault:
            self._notes.append(f"{entry.task.name}: it is exported as the run found it, but is refused here. {fault}")
        except SetupError:
            pass
        return entry.facts

    def _build(self, operation: Operation, entry: Entry) -> None:
        for shipped in entry.kernels:
            it = f"Attempt {shipped.attempt.id}" if entry.kernels[1:] else "It"
            try:
                if not self.evaluator or self.evaluator.missing_compiler:
                    raise SetupError("this machine has no NVRTC.")
                gpu = entry.environment.gpu
                self.evaluator.builds.shelf.put(entry.cubins)
                files, nvrtc = self.evaluator.binaries(entry.task, entry.facts, shipped.kernel, DEFAULT_TIMEOUT, gpu)
            except (Fault, SetupError) as error:
                stored = (own.files for own in entry.cubins if own.source == shipped.kernel.cuda_digest)
                if files := next(stored, {}):  # all that the run has, since none could be picked out
                    operation.binaries |= {f"{CUBINS}/{path}": content for path, content in files.items()}
                else:
                    operation.notes.append(f"{it} carries no binaries, and compiles at its first call: {error}")
                continue
            operation.binaries |= files
            if shipped.kernel.form != "native" and not files:
                tools = "nvcc for an extension, or a C compiler for Triton"
                operation.notes.append(f"{it} is built at its first call, which takes {tools}.")
            elif shipped.kernel.language == "tile":
                operation.notes.append(f"{it} {TILE_NOTE}")
            elif shipped.kernel.form == "native" and nvrtc != entry.environment.nvrtc:
                operation.notes.append(
                    f"{it} has cubins from NVRTC {nvrtc}, and was measured with {entry.environment.nvrtc}."
                )
        if entry.task.ranges and not any(case.ranges for case in operation.spec.cases):
            operation.notes.append(
                "Its shapes follow its range in no simple way, so only the sampled sizes run the kernel."
            )
