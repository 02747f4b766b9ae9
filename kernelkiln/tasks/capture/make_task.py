"""Makes a task folder from a function or a module, and checks that the task computes what the original does."""

import contextlib
import inspect
import re
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from kernelkiln.errors import InputError
from kernelkiln.records import TASK_MODULE
from kernelkiln.tasks.capture import tensors
from kernelkiln.tasks.capture.modules import ModuleWriter, constructor_arguments, floating_type, traced_body
from kernelkiln.tasks.capture.source_writer import SourceWriter
from kernelkiln.tasks.formats.folder import SETTINGS_FILE, TASK_FILE
from kernelkiln.tasks.source import unused_name
from kernelkiln.tasks.task_writer import refuse_to_overwrite, write_task
from kernelkiln.tasks.text import MAX_TEXT_BYTES, toml_string


@dataclass
class _Draft:
    """The parts of a task that is being written. `sizes` names each dimension that shapes may set."""

    definitions: SourceWriter = field(default_factory=SourceWriter)
    sizes: dict[int, str] = field(default_factory=dict)
    model: str = ""
    init_inputs: list[str] = field(default_factory=list)
    dtype: torch.dtype | None = None
    constants: dict[str, torch.Tensor] = field(default_factory=dict)

    def source(self, inputs: Sequence[Any]) -> str:
        tables = [value for value in inputs if isinstance(value, torch.Tensor) and value.is_floating_point()]
        bounds = {size: name for size, name in self.sizes.items() if any(size in table.shape for table in tables)}
        drawn = [
            tensors.random_like(value, self.sizes, bounds)
            if isinstance(value, torch.Tensor)
            else self.definitions.expression(value)
            for value in inputs
        ]
        parts = [
            str(self.definitions),
            "\n".join(f"{name} = {size}" for size, name in self.sizes.items()),
            self.model,
            "def get_inputs():\n    return [\n" + "".join(f"        {text},\n" for text in drawn) + "    ]",
            f"def get_init_inputs():\n    return [{', '.join(self.init_inputs)}]\n",
        ]
        return "\n\n\n".join(filter(None, parts))

    def settings(self, description: str) -> str:
        lines = [f"description = {toml_string(' '.join(description.split()))}"]
        lines += [f'dtype = "{str(self.dtype).removeprefix("torch.")}"'] if self.dtype else []
        sizes = ", ".join(f"{name} = {size}" for size, name in self.sizes.items())
        return "\n".join([*lines, "", "[shapes.example]", f"sizes = {{ {sizes} }}", ""])


def make_task(
    reference: Callable[..., Any],
    example_inputs: Sequence[Any] | torch.Tensor,
    out: str | Path,
    *,
    init_inputs: Sequence[Any] | None = None,
    description: str = "",
) -> Path:
    """Writes a function or an nn.Module as a task folder, and gives its path.

    The task draws random inputs like the examples. `init_inputs` are the arguments of a module's constructor,
    for when they cannot be read from its attributes.
    """
    refuse_to_overwrite(folder := Path(out))
    inputs = [example_inputs] if isinstance(example_inputs, torch.Tensor) else example_inputs
    _check_arguments(reference, inputs, init_inputs)
    names = _argument_names(reference, len(inputs))
    with torch.no_grad(), torch.random.fork_rng(_gpus_of(inputs)), _in_eval_mode(reference):
        try:
            expected = _seeded_call(reference, inputs)
        except Exception as error:
            raise InputError(f"The reference fails on the example inputs: {type(error).__name__}: {error}") from error
        outputs = expected if isinstance(expected, list | tuple) else [expected]
        if not outputs or not all(isinstance(output, torch.Tensor) for output in outputs):
            raise InputError("The reference must return a tensor or a flat tuple of them. Wrap it so that it does.")
        failures = []
        for write in (_from_source, _from_trace):
            try:
                draft = write(reference, inputs, names, init_inputs)
                source = draft.source(inputs)
                torch.testing.assert_close(_replay(draft, source, reference, inputs), expected, equal_nan=True)
            except InputError:
                raise
            except Exception as error:
                failures.append(str(error).strip().partition("\n")[0].removesuffix("."))
                continue
            if len(source.encode()) > MAX_TEXT_BYTES:
                raise InputError(f"The task's source would be larger than the limit of {MAX_TEXT_BYTES // 2**20} MB.")
            write_task(folder, {TASK_FILE: source, SETTINGS_FILE: draft.settings(description)})
            return folder
    raise InputError(
        f"The reference could not be made a task from its source ({failures[0]}), or by tracing ({failures[1]}). "
        "`kernelkiln tasks --new DIR` writes a template to fill in."
    )


def _check_arguments(reference: object, inputs: object, init_inputs: object) -> None:
    if inspect.isclass(reference) or not callable(reference):
        raise InputError("Give a function, or an instance of an nn.Module.")
    if not isinstance(inputs, list | tuple) or not any(isinstance(value, torch.Tensor) for value in inputs):
        raise InputError("example_inputs must be a tensor, or a list of arguments with a tensor among them.")
    if init_inputs is not None and not isinstance(reference, torch.nn.Module):
        raise InputError("init_inputs are for a module's constructor, and this is a function.")
    if not isinstance(init_inputs, list | tuple | None):
        kind = type(init_inputs).__name__
        raise InputError(f"init_inputs must be a list of the constructor's arguments in their order, not a {kind}.")
    for index, value in enumerate(inputs, start=1):
        is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_meta
        if not (is_dense or _is_literal(value)):
            raise InputError(f"Example input {index} must be a dense tensor with values, or a Python literal.")


def _is_literal(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_literal, value))
    return value is None or type(value) in (bool, int, float, str)


def _from_source(reference: Any, inputs: Sequence[Any], names: list[str], init_inputs: Sequence[Any] | None) -> _Draft:
    draft = _Draft()
    for name, value in zip(names, inputs, strict=True):
        for index, dim in enumerate(getattr(value, "shape", ())):
            if dim > 1:
                draft.sizes.setdefault(dim, f"{name}_dim{index}")
    if not isinstance(reference, torch.nn.Module):
        call = f"return {draft.definitions.expression(reference)}({', '.join(names)})"
        draft.model = f"class Model(torch.nn.Module):\n{_method('forward', names, [call])}"
        return draft

    writer, kind = ModuleWriter(draft.definitions, draft.sizes), draft.definitions.expression(type(reference))
    dtype = floating_type(reference)
    floating = {value.dtype for value in inputs if isinstance(value, torch.Tensor) and value.is_floating_point()}
    if init_inputs is None and (dtype == torch.float32 or floating <= {dtype}):
        init_inputs = None if (guessed := constructor_arguments(reference)) is None else list(guessed.values())
    if init_inputs is None:
        _subclass(draft, kind, list(writer.attributes(reference)))
    else:
        draft.model = "" if kind == "Model" else f"Model = {kind}"
        draft.init_inputs = list(map(writer.argument, init_inputs))
        draft.dtype = None if dtype == torch.float32 else dtype
    return draft


def _from_trace(reference: Any, inputs: Sequence[Any], names: list[str], _: object) -> _Draft:
    draft = _Draft()
    lines, draft.constants = traced_body(reference, inputs, names, draft.definitions)
    writer = ModuleWriter(draft.definitions, {}, weights_only=True)
    attributes = list(writer.attributes(reference)) if isinstance(reference, torch.nn.Module) else []
    for name, tensor in draft.constants.items():
        if isinstance(tensor, torch.nn.Parameter):
            attributes.append((name, f"torch.nn.Parameter({writer.weight(tensor)})"))
        else:
            attributes.append((name, f"torch.nn.Buffer({tensors.exact(tensor, {}, 'A tensor that it uses')})"))
    _subclass(draft, "torch.nn.Module", attributes)
    draft.model += f"\n\n{_method('forward', names, lines)}"
    return draft


def _subclass(draft: _Draft, kind: str, attributes: list[tuple[str, str]]) -> None:
    """Writes Model as a subclass. Its constructor takes the sizes that it uses: a kernel's module gets nothing else."""
    lines = [
        f"self.{name} = {text}" if name.isidentifier() else f"setattr(self, {name!r}, {text})"
        for name, text in attributes
    ]
    draft.init_inputs = [name for name in draft.sizes.values() if re.search(rf"\b{name}\b", "\n".join(lines))]
    constructor = _method("__init__", draft.init_inputs, ["torch.nn.Module.__init__(self)", *lines])
    draft.model = f"class Model({kind}):\n{constructor}"


def _method(name: str, arguments: Sequence[str], lines: Sequence[str]) -> str:
    body = textwrap.indent("\n".join(lines), " " * 8)
    return f"    def {name}({', '.join(['self', *arguments])}):\n{body}"


def _replay(draft: _Draft, source: str, reference: object, inputs: Sequence[Any]) -> object:
    """Runs the task's source with the original's weights and inputs, and gives its result."""
    device = next(value.device for value in inputs if isinstance(value, torch.Tensor))
    module = sys.modules[TASK_MODULE] = ModuleType(TASK_MODULE)  # a dataclass looks its module up there
    with device:
        exec(compile(source, TASK_FILE, "exec"), vars(module))
        model = module.Model(*module.get_init_inputs()).to(device, draft.dtype).eval()
    state = reference.state_dict() if isinstance(reference, torch.nn.Module) else {}
    model.load_state_dict({**state, **draft.constants})
    return _seeded_call(model, inputs)


def _seeded_call(function: Callable[..., Any], inputs: Sequence[Any]) -> object:
    torch.default_generator.manual_seed(0)
    for gpu in _gpus_of(inputs):
        torch.cuda.default_generators[gpu].manual_seed(0)
    return function(*(value.detach().clone() if isinstance(value, torch.Tensor) else value for value in inputs))


def _gpus_of(inputs: Sequence[Any]) -> list[int]:
    return sorted({value.get_device() for value in inputs if isinstance(value, torch.Tensor) and value.is_cuda})


def _argument_names(reference: Any, count: int) -> list[str]:
    names: list[str] = []
    parameters: list[inspect.Parameter] = []
    with contextlib.suppress(ValueError, TypeError):  # a function of torch's C++ has no signature
        parameters += inspect.signature(getattr(reference, "forward", reference)).parameters.values()
    positional = (found.name for found in parameters if found.kind <= found.POSITIONAL_OR_KEYWORD)
    own = ["x" if name == "input" else name for name in positional]
    for index in range(count):
        wanted = own[index] if len(own) >= count else f"x{index if count > 1 else ''}"
        names.append(unused_name(wanted, {*names, "self", "torch", getattr(reference, "__name__", "")}))
    return names


@contextlib.contextmanager
def _in_eval_mode(reference: object) -> Iterator[None]:
    modes = [(inner, inner.training) for inner in reference.modules()] if isinstance(reference, torch.nn.Module) else []
    try:
        for inner, _ in modes:
            inner.training = False
        yield
    finally:
        for inner, was_training in modes:
            inner.training = was_training
