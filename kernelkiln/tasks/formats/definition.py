"""A SOL-ExecBench or FlashInfer-Bench definition, with its workloads as the shapes."""

import ast
import graphlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, StrictInt

from kernelkiln.errors import InputError
from kernelkiln.records import MAX_SHAPES, Domain, Shape, Size, Task
from kernelkiln.tasks.formats.random_inputs import random_input
from kernelkiln.tasks.source import defined_names, parse_source, unused_name
from kernelkiln.tasks.text import file_named_like, json_values, read_json, read_text, suggest, validate

DEFINITION_FILE, WORKLOAD_FILE = "definition.json", "workload.jsonl"
MAX_WORKLOAD_BYTES = 2**24
# Each timed shape costs two runs of torch.compile.
MAX_TIMED = 16


class _AxisDefinition(BaseModel):
    type: Literal["const", "var", "expr"]
    value: StrictInt | None = Field(default=None, ge=0)
    expression: str | None = None


class _TensorDefinition(BaseModel):
    shape: list[str | StrictInt] | None
    dtype: str


class _Definition(BaseModel):
    name: str = ""
    description: str | None = None
    axes: dict[str, _AxisDefinition]
    inputs: dict[str, _TensorDefinition]
    outputs: dict[str, _TensorDefinition]
    reference: str
    constraints: list[str] | None = None
    custom_inputs_entrypoint: str | None = None


class _Input(BaseModel):
    type: Literal["random", "scalar", "safetensors", "custom"] = "random"
    value: Size = None


class _Workload(BaseModel):
    axes: dict[str, StrictInt] = {}
    inputs: dict[str, _Input] = {}


def workload_file(file: Path) -> Path | None:
    """Beside the definition, or at its place in a `workloads` folder beside `definitions`."""
    places = [file.with_suffix(".jsonl"), file.with_name(WORKLOAD_FILE), file.with_name("workloads.jsonl")]
    for parent in (whole := file.absolute()).parents:
        if parent.name == "definitions":
            places.append(parent.with_name("workloads") / whole.relative_to(parent).with_suffix(".jsonl"))
    return next(filter(Path.is_file, map(file_named_like, places)), None)


def read(file: Path, name: str) -> Task:
    definition = validate(_Definition, read_json(file), file)
    tree = parse_source(definition.reference, f"{file}: reference")
    for needed in filter(None, ("run", definition.custom_inputs_entrypoint)):
        if needed not in defined_names(tree):
            raise InputError(f"{file}: reference does not define {needed}.")
    # A tool that sorts a file's keys loses the inputs' order, which the reference's parameters still have.
    parameters = [node.arg for node in ast.walk(getattr(_run(tree), "args", tree)) if isinstance(node, ast.arg)]
    if definition.inputs.keys() <= set(parameters):
        definition.inputs = dict(sorted(definition.inputs.items(), key=lambda item: parameters.index(item[0])))
    workloads = list(_workloads(definition, file))
    custom = [key for key in definition.inputs if any(key in found for _, found in workloads)]
    settings = _distinct([sizes for sizes, _ in workloads], definition)
    if len(settings) > MAX_SHAPES:
        raise InputError(f"{workload_file(file)} has more than the limit of {MAX_SHAPES} different workloads.")

    writer = _Writer(definition, tree, file)
    timed = {place * (len(settings) - 1) // (MAX_TIMED - 1) for place in range(MAX_TIMED)}
    varying = [key for key in settings[0] if any(found[key] != settings[0][key] for found in settings)]
    shapes = (
        Shape(
            name=", ".join(f"{key}={found[key]}" for key in varying) or "default",
            sizes={writer.variables[key]: found[key] for key in varying},
            weight=place in timed,
        )
        for place, found in enumerate(settings)
    )
    return Task(
        name=name,
        source=writer.source(settings[0], custom),
        description=(definition.description or "").strip(),
        shapes=tuple(shapes),
        domains=writer.domains,
    )


def _run(tree: ast.Module) -> ast.AST:
    return next((node for node in tree.body if getattr(node, "name", "") == "run"), ast.Module([], []))


def _workloads(definition: _Definition, file: Path) -> Iterator[tuple[dict[str, Size], set[str]]]:
    """Each one's axes and scalars, and the inputs that the reference's own function makes."""
    free = [key for key, axis in definition.axes.items() if axis.type == "var"]
    scalars = [key for key, tensor in definition.inputs.items() if tensor.shape is None]
    if (lines := workload_file(file)) is None:
        if free or scalars:
            raise InputError(
                f"{file} has no workloads to give {(free + scalars)[0]} a value. Put a {WORKLOAD_FILE} beside it."
            )
        yield {}, set(definition.inputs) if definition.custom_inputs_entrypoint else set()
        return
    count = 0
    for line, entry in json_values(read_text(lines, MAX_WORKLOAD_BYTES), lines):
        if isinstance(entry, dict) and "workload" in entry:
            if entry.get("definition", definition.name) != definition.name:
                continue
            entry = entry["workload"]
        workload = validate(_Workload, entry, where := f"{lines}, line {line}")
        for key, given in workload.inputs.items():
            if key not in definition.inputs:
                raise InputError(f"{where}: {key} is no input of the definition.{suggest(key, definition.inputs)}")
            if given.type == "safetensors":
                raise InputError(
                    f"{where}: {key} comes from a safetensors file, which is not supported: the judge needs fresh "
                    'inputs for each check. Make it "custom", with a custom_inputs_entrypoint.'
                )
            if given.type == "custom" and not definition.custom_inputs_entrypoint:
                raise InputError(f"{where}: {key} is custom, but the definition has no custom_inputs_entrypoint.")
        custom = {key for key, given in workload.inputs.items() if given.type == "custom"}
        values = {key: given.value for key, given in workload.inputs.items() if given.type == "scalar"} | workload.axes
        for key in (wanted := [*free, *(key for key in scalars if key not in custom)]):
            if values.get(key) is None:
                raise InputError(f"{where}: it gives no value for {key}.")
        count += 1
        yield {key: values[key] for key in wanted}, custom
    if not count:
        raise InputError(f"{lines} holds no workload for {definition.name or file}.")


def _distinct(settings: list[dict[str, Size]], definition: _Definition) -> list[dict[str, Size]]:
    """Largest first, since the first is the task's main shape."""

    def size(found: dict[str, Size]) -> int:
        return math.prod(value for key, value in found.items() if key in definition.axes and isinstance(value, int))

    common = [key for key in settings[0] if all(key in found for found in settings)]
    kept = ({key: found[key] for key in common} for found in settings)
    return sorted({repr(found): found for found in kept}.values(), key=size, reverse=True)


class _Writer:
    """Writes the reference out as a KernelBench file."""

    def __init__(self, definition: _Definition, tree: ast.Module, file: Path) -> None:
        self._definition, self._tree, self._file = definition, tree, file
        self._taken = defined_names(tree) | {"torch", "self", "run", "Model", "get_inputs", "get_init_inputs", "custom"}
        self.variables: dict[str, str] = {}
        for key in dict.fromkeys((*definition.axes, *definition.inputs)):
            self.variables[key] = unused_name(key, self._taken | set(self.variables.values()))
        self.domains: dict[str, Domain] = {}

    def source(self, first: dict[str, Size], custom: list[str]) -> str:
        definition, arguments = self._definition, ", ".join(self.variables[key] for key in self._definition.inputs)
        sizes = [*(f"{self.variables[key]} = {value!r}" for key, value in first.items()), *self._fixed_axes()]
        making, maker = "", definition.custom_inputs_entrypoint
        if custom:
            # This file's own get_inputs would hide the reference's.
            sizes.append(f"{(alias := unused_name('custom_inputs', self._taken))} = {maker}")
            known = ", ".join(f"{key!r}: {self.variables[key]}" for key in dict.fromkeys((*definition.axes, *first)))
            making = f"    custom = {alias}({{{known}}}, torch.empty(0).device)\n"
        inputs = "".join(f"        {self._input(key, key in custom)},\n" for key in definition.inputs)
        result = f"run({arguments})"
        if any(
            isinstance(node, ast.Return) and isinstance(node.value, ast.Dict) for node in ast.walk(_run(self._tree))
        ):
            result = f"tuple(map({result}.get, {list(definition.outputs)!r}))"
        parts = [
            definition.reference.rstrip(),
            "\n".join(["import torch\n", *sizes, *self._constraints()]),
            f"class Model(torch.nn.Module):\n    def forward(self, {arguments}):\n        return {result}",
            f"def get_inputs():\n{making}    return [\n{inputs}    ]",
            "def get_init_inputs():\n    return []\n",
        ]
        return "\n\n\n".join(parts)

    def _fixed_axes(self) -> Iterator[str]:
        derived = {}
        for key, axis in self._definition.axes.items():
            if axis.type == "const":
                if axis.value is None:
                    raise InputError(f"{self._file}: axes.{key} is const, and has no value.")
                yield f"{self.variables[key]} = {axis.value}"
            elif axis.type == "expr":
                derived[key] = self._expression(axis.expression or "", f"axes.{key}")
        try:
            order = list(graphlib.TopologicalSorter({key: uses for key, (_, uses) in derived.items()}).static_order())
        except graphlib.CycleError as cycle:
            raise InputError(
                f"{self._file}: the axes {' and '.join(cycle.args[1][1:])} depend on themselves."
            ) from None
        yield from (f"{self.variables[key]} = int({derived[key][0]})" for key in order if key in derived)

    def _constraints(self) -> Iterator[str]:
        """Those on axes alone, so that no other shape is tried where they fail. Some are prose, or about values."""
        for constraint in self._definition.constraints or ():
            try:
                text, _ = self._expression(constraint, "constraints")
            except InputError:
                continue
            yield f"assert {text}, {'the constraint ' + constraint + ' does not hold'!r}"

    def _expression(self, text: str, where: str) -> tuple[str, set[str]]:
        """In terms of the variables, and the axes that it uses."""
        try:
            tree = ast.parse(text.strip(), mode="eval")
        except (SyntaxError, ValueError):
            raise InputError(f"{self._file}: {where}: {text!r} is not an expression.") from None
        uses = set()
        for node in ast.walk(tree):
            if isinstance(node, ast.Name):
                if node.id not in self._definition.axes:
                    raise InputError(
                        f"{self._file}: {where}: {node.id} is no axis.{suggest(node.id, self._definition.axes)}"
                    )
                uses.add(node.id)
                node.id = self.variables[node.id]
        return ast.unparse(tree), uses

    def _input(self, key: str, is_custom: bool) -> str:
        tensor, name = self._definition.inputs[key], self.variables[key]
        if is_custom:
            self.domains[name] = "as_given"  # the reason for making it so is that its values must be just so
            return f"custom[{key!r}]"
        if tensor.shape is None:
            return name
        sides = [
            self.variables[side] if side in self._definition.axes else self._expression(side, f"inputs.{key}.shape")[0]
            for side in map(str, tensor.shape)
        ]
        expression, domain = random_input(key, sides, tensor.dtype, f"{self._file}: inputs.{key}")
        if domain != "real":
            self.domains[name] = domain
        return expression
