"""Reads a SOL-ExecBench or FlashInfer-Bench definition as a task, with its workloads as the shapes."""

import ast
import graphlib
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, StrictInt

from kernelkiln.errors import InputError
from kernelkiln.records import MAX_SHAPES, Domain, Shape, Size, Task
from kernelkiln.tasks.source import defined_names, parse_source, unused_name
from kernelkiln.tasks.text import file_named_like, json_values, read_json, read_text, suggest, validate

DEFINITION_FILE, WORKLOAD_FILE = "definition.json", "workload.jsonl"
MAX_WORKLOAD_BYTES = 2**24
# Each timed shape costs two runs of torch.compile.
MAX_TIMED = 16

FLOATING = ("float64", "float32", "float16", "bfloat16")
FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
INTEGER_BOUNDS = {"int8": 128, "int16": 1024, "int32": 1024, "int64": 1024}

# As in SOL-ExecBench, a random input's name decides its values. The first row whose pattern and minimum rank fit
# gives the expression and the domain. Gains and biases stay random, or a kernel could ignore them.
INPUTS_BY_NAME: tuple[tuple[str, int, str, Domain], ...] = (
    (r"(attention|causal)_mask", 2, "torch.full({shape}, torch.finfo({dtype}).min, dtype={dtype}).triu(1)", "as_given"),
    (r".+_mask", 0, "torch.randint(0, 2, {shape})", "as_given"),
    (r"(rope_)?cos(_cached)?", 0, "torch.randn({shape}).cos()", "real"),
    (r"(rope_)?sin(_cached)?", 0, "torch.randn({shape}).sin()", "real"),
    (r"(.+_)?(r?std|var|variance)\d*", 0, "(torch.randn({shape}).abs() + 0.1)", "positive"),
    (r"A_cumsum", 1, "(-0.1 * torch.rand({shape})).cumsum(-1)", "as_given"),
    (r"A_log|g", 0, "(-1 - 4 * torch.rand({shape}))", "as_given"),
    (r"(attn|attention|routing)_weights|probs", 1, "torch.randn({shape}).softmax(-1)", "as_given"),
    (r"(weight|.+_(weights?|projs?|weight_matrix))\d*", 2, "(torch.randn({shape}) / ({last}) ** 0.5)", "real"),
)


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


class _WorkloadLine(BaseModel):
    axes: dict[str, StrictInt] = {}
    inputs: dict[str, _Input] = {}


def workload_file(file: Path) -> Path | None:
    """Finds the workloads beside the definition, or at the same place in a `workloads` tree beside `definitions`."""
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
    signature = getattr(_run_function(tree), "args", tree)
    parameters = [node.arg for node in ast.walk(signature) if isinstance(node, ast.arg)]
    if definition.inputs.keys() <= set(parameters):
        definition.inputs = dict(sorted(definition.inputs.items(), key=lambda item: parameters.index(item[0])))
    workloads = list(_workloads(definition, file))
    custom = [key for key in definition.inputs if any(key in found for _, found in workloads)]
    settings = _distinct([sizes for sizes, _ in workloads], definition)
    if len(settings) > MAX_SHAPES:
        raise InputError(f"{workload_file(file)} has more than the limit of {MAX_SHAPES} different workloads.")

    writer = _TaskSourceWriter(definition, tree, file)
    timed = {index * (len(settings) - 1) // (MAX_TIMED - 1) for index in range(MAX_TIMED)}
    varying = [key for key in settings[0] if any(found[key] != settings[0][key] for found in settings)]
    shapes = (
        Shape(
            name=", ".join(f"{key}={found[key]}" for key in varying) or "default",
            sizes={writer.variables[key]: found[key] for key in varying},
            weight=index in timed,
        )
        for index, found in enumerate(settings)
    )
    return Task(
        name=name,
        source=writer.source(settings[0], custom),
        description=(definition.description or "").strip(),
        shapes=tuple(shapes),
        domains=writer.domains,
    )


def _run_function(tree: ast.Module) -> ast.AST:
    return next((node for node in tree.body if getattr(node, "name", "") == "run"), ast.Module([], []))


def _workloads(definition: _Definition, file: Path) -> Iterator[tuple[dict[str, Size], set[str]]]:
    """Yields each workload's axes and scalars, with the names of the inputs that custom_inputs_entrypoint makes."""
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
        workload = validate(_WorkloadLine, entry, where := f"{lines}, line {line}")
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
                raise InputError(f"{where}: the workload gives no value for {key}.")
        count += 1
        yield {key: values[key] for key in wanted}, custom
    if not count:
        raise InputError(f"{lines} holds no workload for {definition.name or file}.")


def _distinct(settings: list[dict[str, Size]], definition: _Definition) -> list[dict[str, Size]]:
    """Drops repeated workloads and puts the largest first, since the first is the task's main shape."""

    def size(found: dict[str, Size]) -> int:
        return math.prod(value for key, value in found.items() if key in definition.axes and isinstance(value, int))

    common = [key for key in settings[0] if all(key in found for found in settings)]
    kept = ({key: found[key] for key in common} for found in settings)
    return sorted({repr(found): found for found in kept}.values(), key=size, reverse=True)


class _TaskSourceWriter:
    """Writes a definition's reference as Python source in KernelBench's format."""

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
        nodes = ast.walk(_run_function(self._tree))
        if any(isinstance(node, ast.Return) and isinstance(node.value, ast.Dict) for node in nodes):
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
            axes = " and ".join(cycle.args[1][1:])
            raise InputError(f"{self._file}: the axes {axes} depend on themselves.") from None
        yield from (f"{self.variables[key]} = int({derived[key][0]})" for key in order if key in derived)

    def _constraints(self) -> Iterator[str]:
        """Yields an assertion for each constraint on axes alone. Others, in prose or about values, are skipped."""
        for constraint in self._definition.constraints or ():
            try:
                text, _ = self._expression(constraint, "constraints")
            except InputError:
                continue
            yield f"assert {text}, {'the constraint ' + constraint + ' does not hold'!r}"

    def _expression(self, text: str, where: str) -> tuple[str, set[str]]:
        """Rewrites an expression over axes with the task's variable names, and gives the axes that it uses."""
        try:
            tree = ast.parse(text.strip(), mode="eval")
        except (SyntaxError, ValueError):
            raise InputError(f"{self._file}: {where}: {text!r} is not an expression.") from None
        uses = set()
        for node in ast.walk(tree):
            if isinstance(node, ast.Name):
                if node.id not in self._definition.axes:
                    hint = suggest(node.id, self._definition.axes)
                    raise InputError(f"{self._file}: {where}: {node.id} is no axis.{hint}")
                uses.add(node.id)
                node.id = self.variables[node.id]
        return ast.unparse(tree), uses

    def _input(self, key: str, is_custom: bool) -> str:
        tensor, name = self._definition.inputs[key], self.variables[key]
        if is_custom:
            self.domains[name] = "as_given"  # an input is custom because its values need a structure
            return f"custom[{key!r}]"
        if tensor.shape is None:
            return name
        dims = [
            self.variables[dim] if dim in self._definition.axes else self._expression(dim, f"inputs.{key}.shape")[0]
            for dim in map(str, tensor.shape)
        ]
        expression, domain = _random_input(key, dims, tensor.dtype, f"{self._file}: inputs.{key}")
        if domain != "real":
            self.domains[name] = domain
        return expression


def _random_input(name: str, dims: list[str], dtype: str, where: str) -> tuple[str, Domain]:
    """Gives the expression that draws a workload's "random" input, and the domain in which the judge may vary it."""
    shape, kind = f"[{', '.join(dims)}]", f"torch.{dtype}"
    if dtype == "bool":
        return f"torch.rand({shape}) < 0.5", "real"
    if end := INTEGER_BOUNDS.get(dtype):
        return f"torch.randint({-end}, {end}, {shape}, dtype={kind})", "real"
    if dtype in FLOAT8:
        return f"torch.randn({shape}).clamp(-2, 2).to({kind})", "real"
    if dtype not in FLOATING:
        known = ", ".join((*FLOATING, *FLOAT8, *INTEGER_BOUNDS, "bool"))
        raise InputError(f"{where}: random inputs of dtype {dtype} are not supported, only of {known}.")
    for pattern, min_rank, expression, domain in INPUTS_BY_NAME:
        has_rank = len(dims) >= min_rank
        if has_rank and re.fullmatch(pattern, name) and ("triu" not in expression or dims[-1] == dims[-2]):
            return expression.format(shape=shape, dtype=kind, last="".join(dims[-1:])) + f".to({kind})", domain
    return f"torch.randn({shape}, dtype={kind})", "real"
