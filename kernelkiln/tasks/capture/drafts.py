"""Writes a task's source in each of the ways that may give the original's results, the most readable first."""

import ast
import contextlib
import dataclasses
import functools
import inspect
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from kernelkiln.runtime.call_structure import is_literal
from kernelkiln.tasks.capture import nested
from kernelkiln.tasks.capture.attribute_uses import AttributeUses
from kernelkiln.tasks.capture.constructors import constructed_buffers, constructor_arguments, floating_type
from kernelkiln.tasks.capture.functions import NoSource, origin_of, package_of, scope_of, unwrapped
from kernelkiln.tasks.capture.inputs import InputWriter
from kernelkiln.tasks.capture.line_wrapping import wrapped
from kernelkiln.tasks.capture.modules import RUNNING_STATISTICS, ModuleWriter, constructor, method, mode_method
from kernelkiln.tasks.capture.observation import Coverage
from kernelkiln.tasks.capture.original import FunctionModule, Original
from kernelkiln.tasks.capture.simplifier import Simplifier
from kernelkiln.tasks.capture.sizes import Sizes
from kernelkiln.tasks.capture.source_writer import ModuleClass, SourceWriter
from kernelkiln.tasks.capture.tracing import depends_on_mode, traced_forward
from kernelkiln.tasks.capture.weights import BufferPolicy, FixedTensors


@dataclass
class Draft:
    source: str = ""
    files: dict[str, bytes] = field(default_factory=dict)
    init_inputs: list[str] = field(default_factory=list)
    dtype: torch.dtype | None = None
    lacks_decorators: bool = False
    is_traced: bool = False
    further_weights: dict[str, torch.Tensor] = field(default_factory=dict)
    """The weights that a trace found outside the original's state_dict."""


ModelWriter = Callable[[SourceWriter, Draft], None]


@dataclass
class Drafter:
    original: Original
    sizes: Sizes
    inputs: InputWriter
    coverage: Coverage
    policy: BufferPolicy

    def from_source(self, init_inputs: Sequence[Any] | None) -> Iterator[Callable[[], Draft]]:
        root = self.original.module
        if (arguments := self._own_arguments() if init_inputs is None else init_inputs) is not None:
            yield functools.partial(self._with_own_constructor, arguments)
        write = self._function if isinstance(root, FunctionModule) else self._rebuilt
        yield functools.partial(self._draft, write, self._simplifier(list(root.modules())))
        yield functools.partial(self._draft, write, self._simplifier([], keeps_decorators=True))

    def from_trace(self) -> Draft:
        return self._draft(self._traced, self._simplifier([]))

    def _simplifier(self, fixed: list[torch.nn.Module], keeps_decorators: bool = False) -> Simplifier:
        root = self.original.module
        owners = [*map(type, root.modules()), *(root.kiln_function if isinstance(root, FunctionModule) else ())]
        return Simplifier(self.coverage, fixed, set(map(package_of, owners)) - {"kernelkiln"}, keeps_decorators)

    @property
    def _size_names(self) -> dict[int, str]:
        return {self.sizes.values[name][0]: name for name in self.sizes.tied_to_weights}

    def _draft(self, write_model: ModelWriter, simplifier: Simplifier) -> Draft:
        """Writes the task again until it has every member and attribute that its own code refers to."""
        wanted = AttributeUses()
        while True:
            source, draft = SourceWriter(simplifier, FixedTensors(self.policy), wanted, self.sizes.values), Draft()
            write_model(source, draft)
            get_inputs = wrapped(self.inputs.function(source))
            if wanted == (wanted := wanted | source.found):
                break
        sizes = self.sizes.of_example(self.original.main)
        parts = [
            source.imports,
            "\n".join(f"{name} = {source.expression(value)}" for name, value in sizes.items()),
            *source.blocks,
            *self._methods_of_inputs(simplifier),
            get_inputs,
            f"def get_init_inputs():\n    return [{', '.join(draft.init_inputs)}]\n",
        ]
        draft.source, draft.files = _credit(source) + "\n\n\n".join(filter(None, parts)), source.fixed.files()
        draft.lacks_decorators = bool(simplifier.library_decorators) and not simplifier.keeps_decorators
        return draft

    def _own_arguments(self) -> list[Any] | None:
        """Gives arguments for the root's own constructor, if that is short and makes all that a task needs."""
        root = self.original.module
        make = inspect.unwrap(type(root).__init__)
        if isinstance(root, FunctionModule) or not all(parameter.requires_grad for parameter in root.parameters()):
            return None
        if origin_of(type(root)) != "standard" and "empty" in make.__code__.co_names:
            return None
        uses_library = any(origin_of(value) == "library" for value in scope_of(make).values())
        if uses_library or any(origin_of(type(inner)) == "library" for inner in root.modules() if inner is not root):
            return None
        buffers = {path for path, _ in root.named_buffers() if path.rpartition(".")[2] not in RUNNING_STATISTICS}
        if (found := constructor_arguments(root)) is None or (buffers and buffers - constructed_buffers(root)):
            return None
        return list(found.values())

    def _with_own_constructor(self, arguments: Sequence[Any]) -> Draft:
        root, dtype = self.original.module, floating_type(self.original.module)
        given = nested.tensors_in(self.original.examples[0]).values()
        if dtype != torch.float32 and {tensor.dtype for tensor in given if tensor.is_floating_point()} - {dtype}:
            raise NoSource("its weights and inputs have several dtypes")
        if not is_literal(list(arguments)):
            raise NoSource("its constructor takes more than literals")
        coverage = Coverage(dict(self.coverage.codes), self.coverage.lines)
        with coverage.recording():
            type(root)(*arguments)

        def write(source: SourceWriter, draft: Draft) -> None:
            self._model_class(source).members += mode_method(root)
            draft.init_inputs = list(map(ModuleWriter(source, root, self._size_names).argument, arguments))
            draft.dtype = None if dtype == torch.float32 else dtype

        return self._draft(write, dataclasses.replace(self, coverage=coverage)._simplifier([]))

    def _model_class(self, source: SourceWriter) -> ModuleClass:
        """Gives Model: the root's class under that name, or a subclass if it is torch's or has further instances."""
        kind = type(root := self.original.module)
        if origin_of(kind) == "standard" or sum(isinstance(inner, kind) for inner in root.modules()) > 1:
            return source.subclass(kind, "Model")
        return source.module_class(kind, "Model")

    def _rebuilt(self, source: SourceWriter, draft: Draft) -> None:
        writer = ModuleWriter(source, self.original.module, self._size_names)
        lines = writer.root_lines()
        self._complete(self._model_class(source), writer, lines, draft)

    def _complete(self, model: ModuleClass, writer: ModuleWriter, lines: list[str], draft: Draft) -> None:
        """Adds Model's constructor. It takes the sizes that it uses, since a kernel's module gets nothing else."""
        draft.init_inputs = writer.sizes_in(lines)
        if lines or model.bases != ["torch.nn.Module"]:
            arguments = [f"{name}={self.sizes.values[name][0]}" for name in draft.init_inputs]
            model.members.insert(0, constructor(arguments, lines, model.bases))
        model.members += mode_method(self.original.module)

    def _function(self, source: SourceWriter, draft: Draft) -> None:
        root = self.original.module
        assert isinstance(root, FunctionModule)
        source.found.names |= set(root.kiln_held)
        source.reserve(self.original.examples[0])
        writer = ModuleWriter(source, root, self._size_names)
        lines, names = writer.root_lines(skipped=("kiln_function", "kiln_held")), list(self.original.examples[0])
        given = [name if index < self.original.positional else f"{name}={name}" for index, name in enumerate(names)]
        given += (f"{name}=self.{name}" for name in root.kiln_held)
        call = f"return {source.function_with_keywords(root.kiln_function[0], root.kiln_held)}({', '.join(given)})"
        model = source.subclass(torch.nn.Module, "Model")
        model.members.append(method("forward", names, [call]))
        self._complete(model, writer, lines, draft)

    def _traced(self, source: SourceWriter, draft: Draft) -> None:
        forward, setup, draft.further_weights = traced_forward(self.original, source)
        draft.is_traced = True
        writer = ModuleWriter(source, self.original.module, {}, weights_only=True)
        lines = [*writer.root_lines(), *setup]
        model = source.subclass(torch.nn.Module, "Model")
        if depends_on_mode(self.original.module):
            mode = f"if {'not ' if self.original.module.training else ''}self.training:"
            forward = [mode, '    raise ValueError("This forward was traced for the other mode.")', *forward]
        model.members.append(method("forward", list(self.original.examples[0]), forward))
        self._complete(model, writer, lines, draft)

    def _methods_of_inputs(self, simplifier: Simplifier) -> Iterator[str]:
        """Shows as comments what ran in an imported class of the inputs, such as a cache's `update`."""
        kinds = dict.fromkeys(base for kind in nested.classes_in(self.original.examples[0]) for base in kind.__mro__)
        for kind in (kind for kind in kinds if origin_of(kind) == "library"):
            for name, member in vars(kind).items():
                ran = inspect.isfunction(inner := unwrapped(member)) and inner.__code__ in self.coverage.codes
                if ran and not name.startswith("__") and simplifier.is_copied(member):
                    with contextlib.suppress(NoSource):
                        text = wrapped(ast.unparse(simplifier.function(member, kind).tree))
                        yield textwrap.indent(f"The call runs {kind.__name__}.{name}:\n{text}", "# ", lambda _: True)


def _credit(source: SourceWriter) -> str:
    versions = (f"{name} {getattr(sys.modules.get(name), '__version__', '')}".strip() for name in sorted(source.copied))
    text = " ".join(", ".join(versions).split())
    return f"# make_task copied this code from {text}, whose licence applies to it.\n" if text else ""
