"""Defines what inspecting a task finds at each shape. `ShapeFacts` is the one record of all that a call does."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from kernelkiln.records.base import Record
from kernelkiln.records.tasks import Shape, Task

OWN_WEIGHT = "self."
"""This prefix sets a parameter's name apart from an input's."""

# The referee holds the shared buffer, its own inputs and weights, and the reference's copies and outputs.
JUDGES_COPIES = 3
MAX_LISTED, MAX_COUNTED_SHAPES = 4, 24


class TensorFacts(Record):
    """An input has the strides that the task gives it, which may leave gaps or be 0. Other tensors are dense."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    size_bytes: int
    """The bytes of its distinct elements."""

    @property
    def distinct_shape(self) -> tuple[int, ...]:
        """The shape without the repeats of an expanded dimension."""
        return tuple(size if stride else min(size, 1) for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def span_bytes(self) -> int:
        """The bytes from its first element to the end of its last, gaps included."""
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.size_bytes and (last + 1) * (self.size_bytes // math.prod(self.distinct_shape))

    @property
    def is_dense(self) -> bool:
        return not self.size_bytes or (self.span_bytes, self.distinct_shape) == (self.size_bytes, self.shape)

    @property
    def is_contiguous(self) -> bool:
        strides = [stride for size, stride in zip(self.shape, self.strides, strict=True) if size > 1]
        return self.is_dense and strides == sorted(strides, reverse=True)

    @property
    def with_strides(self) -> str:
        return str(self) if self.is_contiguous else f"{self} with strides {self.strides}"

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


class Argument(Record):
    """A leaf of `forward`'s arguments: a tensor, named by its path as in `cache.keys[0]`, or a whole literal."""

    name: str
    tensor: TensorFacts | None = None
    literal: str | None = None

    @property
    def group(self) -> str:
        """The name with dots for keys and without indices, which like tensors share: `state.exp_avg`."""
        return re.sub(r"\.\d+\b", "", _dotted(self.name))

    def is_within(self, path: str) -> bool:
        """Whether `path` names this leaf or a value that holds it. It may leave out indices, and use dots for keys."""
        return any(f"{own}.".startswith(f"{_dotted(path)}.") for own in (_dotted(self.name), self.group))

    def __str__(self) -> str:
        return f"{self.name}: {self.tensor.with_strides}" if self.tensor else f"{self.name} = {self.literal}"


def _dotted(path: str) -> str:
    return re.sub(r"""\[['"]?(.*?)['"]?\]""", r".\1", path)


def list_tensors(arguments: Iterable[Argument]) -> str:
    """Lists leaves. Many of one group, such as an optimiser's parameters, are counted by shape."""
    groups = defaultdict(list)
    for argument in arguments:
        groups[argument.group].append(argument)
    parts: list[str] = []
    for group, members in groups.items():
        if len(members) <= MAX_LISTED:
            parts += map(str, members)
            continue
        counts = Counter(member.tensor.with_strides for member in members if member.tensor)
        shown = [f"{count} of {kind}" for kind, count in counts.items()][:MAX_COUNTED_SHAPES]
        parts.append(
            f"{group}: {len(members)} tensors ({', '.join(shown)}{', ...' if len(shown) < len(counts) else ''})"
        )
    return ", ".join(parts)


class Alias(Record):
    """Says that an output is a view of an input or of the module's tensor, with the output's own shape and dtype."""

    of: str
    """The input's name, or `self.NAME`."""
    strides: tuple[int, ...]
    offset: int
    """The distance from the first element of that tensor to the output's, in the output's elements."""


class DropoutDraw(Record):
    """One mask that the reference draws. Its place among a call's draws is `draw` in runtime/dropout.py."""

    shape: tuple[int, ...]
    p: float


class Gradients(Record):
    """What a backward shape asks for. Its inputs are the forward's, then the outputs' gradients, then the outputs."""

    of: tuple[str, ...]
    """The names of inputs, then of parameters."""
    inputs: tuple[str, ...]
    """The names of the forward's inputs, which are leaves."""
    outputs: int
    through: tuple[int, ...]
    """The positions of the outputs that have a gradient."""
    returns_tensor: bool
    unused: tuple[str, ...] = ()
    """Inputs and parameters that the outputs do not depend on."""

    @property
    def weights(self) -> tuple[str, ...]:
        return tuple(name for name in self.of if name.startswith(OWN_WEIGHT))


class Tf32(NamedTuple):
    """Where torch may use TF32 for float32."""

    matmul: bool = False
    cudnn: bool = True


class ShapeFacts(Record):
    """One call of the reference at one shape. The judge, the prompt, the floor and the export all read this."""

    name: str
    constructor_arguments: str
    inputs: tuple[Argument, ...]
    state: dict[str, TensorFacts]
    outputs: tuple[TensorFacts, ...]
    returns_tensor: bool
    """Whether `forward` returns one tensor, and stores nothing in its arguments."""
    has_modes: bool
    """Whether training mode might change what the module does."""
    flops: int = 0
    """The floating-point operations of matmuls, convolutions and attention."""
    other_flops: int = 0
    """Counts one operation for each element of anything else."""
    peak_bytes: int = 0
    """The most memory that the reference holds at once, beside its inputs and weights."""
    precision: str = "float32"
    """The narrowest floating-point type of the task's tensors; tf32 or float8_e4m3fn where its matmuls may use that."""
    container: str = "tuple"
    """Where `forward` returns several tensors, the name of the type that holds them."""
    has_side_effects: bool = False
    """Whether the reference writes anything. Facts stored before format 6 say only this, and not what."""
    writes: dict[str, TensorFacts] = {}
    """The inputs that the reference writes in place, then the module's tensors that it updates, as `self.NAME`."""
    tf32: Tf32 = Tf32()
    """The flags that the task's source and settings leave in a new process."""
    backward: Gradients | None = None
    structure: str | None = None
    """How the forward call's `inputs` and `outputs` are nested, as the JSON of runtime/call_structure.py.

    None where the inputs are the positional arguments, and the result is a tensor or a flat tuple or list of them.
    """
    output_names: tuple[str, ...] = ()
    """With a `structure`, the paths of the forward's outputs: `output['logits']`, or `cache.keys` if it is assigned."""
    outline: tuple[str, ...] = ()
    """With a `structure`, lines that show it to a reader."""
    aliases: dict[int, Alias] = {}
    """The outputs that are views, by their positions."""
    dropouts: tuple[DropoutDraw, ...] = ()
    autocast: str | None = None
    constructor_structure: str | None = None
    """Where `constructor_arguments` are not literals, the JSON of a CallStructure that holds them as constants.

    None also if one cannot be described, as a tensor or a module cannot.
    """

    @property
    def updated_state(self) -> dict[str, TensorFacts]:
        """The module's tensors among `writes`, by their paths."""
        own = (name for name in self.writes if name.startswith(OWN_WEIGHT))
        return {name.removeprefix(OWN_WEIGHT): self.writes[name] for name in own}

    @property
    def drawn_inputs(self) -> tuple[Argument, ...]:
        """The inputs that are drawn at random: all but the forward's outputs, which follow from the rest."""
        return self.inputs[: -self.backward.outputs] if self.backward else self.inputs

    @property
    def argument_names(self) -> list[str]:
        """The names of `forward`'s arguments that hold an input."""
        names = self.backward.inputs if self.backward else (argument.name for argument in self.inputs)
        return list(dict.fromkeys(_dotted(name).partition(".")[0] for name in names))

    @property
    def inputs_text(self) -> str:
        return list_tensors(self.inputs)

    @property
    def outputs_text(self) -> str:
        if not self.output_names or self.backward or self.returns_tensor:
            return ", ".join(map(str, self.outputs)) or "nothing"
        pairs = zip(self.output_names, self.outputs, strict=True)
        return list_tensors(Argument(name=name, tensor=tensor) for name, tensor in pairs)

    def abridged(self, names: Iterable[str]) -> list[str]:
        """Replaces the names of a large group's leaves by the group's, if all of them are there."""
        found, groups = dict.fromkeys(names), defaultdict(list)
        for argument in self.inputs:
            groups[argument.group].append(argument.name)
        whole = (item for item in groups.items() if len(item[1]) > MAX_LISTED and found.keys() >= set(item[1]))
        shorter = {name: group for group, members in whole for name in members}
        return list(dict.fromkeys(shorter.get(name, name) for name in found))

    def output_name(self, place: int) -> str:
        """Names an output in a message. Positions past the outputs are those of `writes`."""
        if place >= len(self.outputs):
            return f"The updated {list(self.writes)[place - len(self.outputs)]}"
        if self.backward:
            return f"The gradient of {self.backward.of[place]}"
        if self.output_names and not self.returns_tensor:
            return f"The value of {self.output_names[place]}"
        return f"Output {place}" if len(self.outputs) > 1 else "The output"

    @property
    def matmul_autocast(self) -> str | None:
        """The type in which autocast runs the reference's matmuls. Wider outputs are only as precise as that."""
        return self.autocast if self.flops else None

    @property
    def result_precision(self) -> str:
        """The precision that the outputs are held to."""
        results = (*self.outputs, *self.writes.values())
        types = dict.fromkeys(result.dtype for result in results if "float" in result.dtype)
        names = ("tf32" if self.precision == "tf32" and name == "float32" else name for name in types)
        return self.matmul_autocast or " and ".join(names) or "exact"

    @property
    def all_flops(self) -> int:
        return self.flops + self.other_flops

    @property
    def judging_bytes(self) -> int:
        """About the least GPU memory in which this shape can be judged."""
        return JUDGES_COPIES * self.bytes_held + self.peak_bytes

    @property
    def bytes_moved(self) -> int:
        """The bytes moved if each input and parameter is read whole, and each result is written whole, once."""
        read = [argument.tensor for argument in self.drawn_inputs if argument.tensor]
        made = [output for place, output in enumerate(self.outputs) if place not in self.aliases]
        return sum(tensor.size_bytes for tensor in (*read, *self.state.values(), *made, *self.writes.values()))

    @property
    def bytes_held(self) -> int:
        """The bytes of the inputs, weights and outputs. Updated state counts twice: before a call and after."""
        updated = sum(tensor.size_bytes * (1 + (name not in self.state)) for name, tensor in self.updated_state.items())
        given = [argument.tensor for argument in self.inputs if argument.tensor]
        return updated + sum(tensor.span_bytes for tensor in (*given, *self.state.values(), *self.outputs))


class Case(Record):
    shape: Shape
    facts: ShapeFacts

    @property
    def name(self) -> str:
        return self.shape.name


class TaskFacts(Record):
    shapes: dict[str, ShapeFacts]
    in_range: tuple[Case, ...] = ()
    """Samples of the declared ranges."""
    with_floats: tuple[Case, ...] = ()
    """Samples of the ranges of float parameters."""
    timed_sizes: tuple[Case, ...] = ()
    """The sizes within the ranges at which a kernel is timed before it ships."""
    neighbours: tuple[Case, ...] = ()
    """Shapes near a declared one, which a kernel need not handle."""

    @property
    def lacks_writes(self) -> bool:
        """Whether the task must be inspected again: stored facts may not say what it writes, or returns views of."""
        shapes = self.shapes.values()
        return any(s.has_side_effects and not (s.writes and "aliases" in s.model_fields_set) for s in shapes)

    def declared(self, task: Task) -> list[Case]:
        return [Case(shape=shape, facts=self.shapes[shape.name]) for shape in task.shapes]

    @property
    def samples(self) -> tuple[Case, ...]:
        """The cases beyond the declared shapes at which a kernel must be right."""
        return (*self.in_range, *self.with_floats)

    def timed(self, task: Task) -> list[Case]:
        return [case for case in self.declared(task) if case.shape.weight]
