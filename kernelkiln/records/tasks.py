"""Defines kernels, tasks, and the facts that inspecting a task finds."""

import hashlib
import re
from collections.abc import Mapping
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, StrictBool, StrictFloat, StrictInt, StrictStr, model_validator

from kernelkiln.records.base import Positive, Record

CUDA_FILE = "kernel.cu"
LAUNCHER_FILE = "model.py"
TASK_MODULE = "kernelkiln_task"
MAX_SHAPES = 256
BACKWARD_SUFFIX = ", backward"
OWN_WEIGHT = "self."
"""This prefix sets a parameter's name apart from an input's."""

BACKWARD_METHOD = re.compile(r"^[ \t]+def backward\(\s*self\b", re.MULTILINE)
AUTOGRAD_FUNCTION = re.compile(r"^[ \t]+def backward\(|^[^#\n]*\bregister_autograd\(", re.MULTILINE)
PYBIND_FUNCTION = re.compile(r'\.def\(\s*"(\w+)"')
CUDA_COMMENTS = re.compile(r"//.*|/\*[\s\S]*?(?:\*/|\Z)")
USES_TRITON = re.compile(r"^[ \t]*@(?:triton\.)?jit\b", re.MULTILINE)

Language = Literal["cuda", "tile", "load_inline", "triton"]
"""The native form in plain CUDA C++ or CUDA Tile C++; or one file, with an extension of torch or with Triton."""
NATIVE_LANGUAGES = ("cuda", "tile")


def language_of(cuda: str) -> Language:
    """Tells CUDA Tile C++ from plain CUDA C++, by the same rule as the runtime's `Source.is_tile`."""
    return "tile" if "__tile_global__" in cuda and "__tile_global__" in CUDA_COMMENTS.sub("", cuda) else "cuda"


class Kernel(Record):
    form: Literal["native", "module", "pybind"] = "native"
    """A module is one ModelNew file, with `load_inline` or Triton. Pybind is one CUDA file with a `forward`."""
    files: dict[str, str]

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr(sorted(self.files.items())).encode()).hexdigest()

    @property
    def cuda_digest(self) -> str:
        return hashlib.sha256(self.files.get(CUDA_FILE, "").encode(errors="replace")).hexdigest()

    @property
    def language(self) -> Language:
        if self.form == "native":
            return language_of(self.files.get(CUDA_FILE, ""))
        uses_triton = self.form == "module" and USES_TRITON.search(self.files.get(LAUNCHER_FILE, ""))
        return "triton" if uses_triton else "load_inline"

    @property
    def backward(self) -> Literal["method", "autograd"] | None:
        """How its gradients are computed: by `ModelNew.backward`, or by running `forward` under torch's autograd."""
        if self.form == "pybind":
            return "autograd" if "backward" in PYBIND_FUNCTION.findall(self.files[CUDA_FILE]) else None
        launcher = self.files.get(LAUNCHER_FILE, "")
        if BACKWARD_METHOD.search(launcher):
            return "method"
        return "autograd" if AUTOGRAD_FUNCTION.search(launcher) else None

    @property
    def has_forward(self) -> bool:
        """Whether the kernel has a forward pass. A pybind file may hold a backward alone."""
        is_pybind = self.form == "pybind"
        return not (is_pybind and self.backward) or "forward" in PYBIND_FUNCTION.findall(self.files[CUDA_FILE])

    def works_at(self, shape: "Shape") -> bool:
        """Whether the kernel implements this shape's pass, forward or backward. If not, PyTorch does that pass."""
        return bool(self.backward) if shape.backward else self.has_forward


class Seed(Record):
    name: str
    kernel: Kernel


_Real = Annotated[StrictFloat, Field(allow_inf_nan=False)]
Size = StrictInt | StrictBool | _Real | StrictStr | None | tuple[StrictInt | _Real, ...]
"""A size is mostly a whole number, though some formats also vary an epsilon or a mode with the shape."""
DType = Literal["float16", "bfloat16", "float32", "float64"]
Scale = Annotated[float, Field(gt=0, le=1)]

# The referee holds the shared buffer, its own inputs and weights, and the reference's copies and outputs.
JUDGES_COPIES = 3


class Shape(Record):
    """Values for a task's module-level sizes. A shape of weight 0 is checked and not timed."""

    name: str
    sizes: dict[str, Size] = {}
    weight: float = Field(default=1, ge=0, allow_inf_nan=False)
    backward: bool = False
    """Whether this is the backward pass at these sizes, which is checked and timed as a shape of its own."""

    @property
    def for_backward(self) -> Self:
        return self.model_copy(update={"name": self.name + BACKWARD_SUFFIX, "backward": True})


Domain = Literal["real", "finite", "positive", "finite_positive", "as_given"]
DOMAIN_ASSUMPTIONS: dict[Domain, str] = {
    "finite": "is never NaN or infinite",
    "positive": "is never negative",
    "finite_positive": "is never negative, NaN or infinite",
    "as_given": "keeps the distribution that get_inputs gives it",
}


class SizeRange(Record):
    """A size that a kernel must be right for at every value, ends included."""

    min: StrictInt = Field(ge=0)
    max: StrictInt = Field(lt=2**63)
    multiple_of: StrictInt = Field(default=1, ge=1)

    @model_validator(mode="after")
    def _has_its_ends(self) -> Self:
        if self.min > self.max:
            raise ValueError("min is above max")
        if self.min % self.multiple_of or self.max % self.multiple_of:
            raise ValueError(f"min and max must be multiples of {self.multiple_of}")
        return self


class Tolerance(Record):
    """|y - r| <= atol + rtol |r|. Without `atol`, it is `rtol` times the output's root mean square."""

    rtol: Positive
    atol: float | None = Field(default=None, ge=0, allow_inf_nan=False)

    def __str__(self) -> str:
        return f"rtol={self.rtol:g}" + ("" if self.atol is None else f", atol={self.atol:g}")


class Unscaled(Record):
    shapes: tuple[Shape, ...]
    ranges: dict[str, SizeRange]


class Task(Record):
    """A PyTorch operation to write kernels for: the source of its `Model`, its shapes and its settings."""

    name: str
    source: str
    description: str = ""
    shapes: tuple[Shape, ...] = (Shape(name="default"),)
    domains: dict[str, Domain] = {}
    ranges: dict[str, SizeRange] = {}
    tf32: bool | None = None
    """None keeps torch's own setting: on for convolutions, and off for matmuls."""
    tolerance: Tolerance | None = None
    training: bool = False
    dtype: DType | None = None
    """The type that the module and its floating-point inputs are cast to."""
    scale: Scale | None = None
    """The share of its memory that the task is shrunk to."""
    unscaled: Unscaled | None = None
    """The shapes and ranges as they were requested. It is set once they have been shrunk."""

    @property
    def as_requested(self) -> Self:
        return self.model_copy(update={**dict(self.unscaled), "unscaled": None}) if self.unscaled else self

    @property
    def backward(self) -> bool:
        return any(shape.backward for shape in self.shapes)

    @property
    def forward_shapes(self) -> tuple[Shape, ...]:
        return tuple(shape for shape in self.shapes if not shape.backward)

    def with_backward(self, wanted: bool = True) -> Self:
        forward = self.forward_shapes
        return self.model_copy(update={"shapes": (*forward, *(shape.for_backward for shape in forward if wanted))})

    def as_set(self, settings: Mapping[str, object]) -> Self:
        """Returns the task with `settings` in place of its fields. `backward` adds or removes the backward shapes."""
        task = self.model_copy(update={name: value for name, value in settings.items() if name != "backward"})
        return task.with_backward(bool(settings["backward"])) if "backward" in settings else task

    @property
    def why_not_for_kernelbench(self) -> str | None:
        if self.scale:
            return "KernelBench's figures are of a task's own sizes, so it cannot be scaled. --scale 1 undoes that."
        return "KernelBench's rules have no tolerance for float64." if self.dtype == "float64" else None

    @property
    def narrowed_domains(self) -> dict[str, str]:
        """For each input that is not checked on every value, says what is assumed of it."""
        return {name: DOMAIN_ASSUMPTIONS[domain] for name, domain in self.domains.items() if domain != "real"}

    @property
    def timed_shapes(self) -> tuple[Shape, ...]:
        return tuple(shape for shape in self.shapes if shape.weight)

    @property
    def main_shape(self) -> Shape:
        return max(self.shapes, key=lambda shape: shape.weight)


class TensorFacts(Record):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    size_bytes: int

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


class Argument(Record):
    """An argument of `forward`: a tensor, or else a Python literal."""

    name: str
    tensor: TensorFacts | None = None
    literal: str | None = None

    def __str__(self) -> str:
        return f"{self.name}: {self.tensor}" if self.tensor else f"{self.name} = {self.literal}"


class Gradients(Record):
    """What a backward shape asks for. Its inputs are the forward's, then the outputs' gradients, then the outputs."""

    of: tuple[str, ...]
    """The names of inputs, then of parameters."""
    inputs: tuple[str, ...]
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
    name: str
    constructor_arguments: str
    inputs: tuple[Argument, ...]
    state: dict[str, TensorFacts]
    outputs: tuple[TensorFacts, ...]
    returns_tensor: bool
    """False where `forward` returns a tuple or list."""
    has_modes: bool
    """Whether training mode might change what the module does."""
    flops: int = 0
    """The floating-point operations of matmuls, convolutions and attention."""
    other_flops: int = 0
    """Counts one operation for each element of anything else."""
    peak_bytes: int = 0
    """The most memory that the reference holds at once, beside its inputs and weights."""
    precision: str = "float32"
    """The narrowest floating-point type of the task's tensors, or tf32 where the reference may use it."""
    container: str = "tuple"
    """Where `forward` returns several tensors, the name of the type that holds them."""
    has_side_effects: bool = False
    """Whether the reference writes anything. Facts stored before format 6 say only this, and not what."""
    writes: dict[str, TensorFacts] = {}
    """The inputs that the reference writes in place, then the module's tensors that it updates, as `self.NAME`."""
    tf32: Tf32 = Tf32()
    """The flags that the task's source and settings leave in a new process."""
    backward: Gradients | None = None

    @property
    def updated_state(self) -> dict[str, TensorFacts]:
        """The module's tensors among `writes`, by their paths."""
        own = (name for name in self.writes if name.startswith(OWN_WEIGHT))
        return {name.removeprefix(OWN_WEIGHT): self.writes[name] for name in own}

    @property
    def drawn_inputs(self) -> tuple[Argument, ...]:
        """The inputs that are drawn at random: all but the forward's outputs, which follow from the rest."""
        return self.inputs[: -self.backward.outputs] if self.backward else self.inputs

    def output_name(self, place: int) -> str:
        """Names an output in a message. Positions past the outputs are those of `writes`."""
        if place >= len(self.outputs):
            return f"The updated {list(self.writes)[place - len(self.outputs)]}"
        if self.backward:
            return f"The gradient of {self.backward.of[place]}"
        return f"Output {place}" if len(self.outputs) > 1 else "The output"

    @property
    def result_precision(self) -> str:
        """The precision that the outputs are held to."""
        types = dict.fromkeys(output.dtype for output in self.outputs if "float" in output.dtype)
        names = ("tf32" if self.precision == "tf32" and name == "float32" else name for name in types)
        return " and ".join(names) or "exact"

    @property
    def all_flops(self) -> int:
        return self.flops + self.other_flops

    @property
    def judging_bytes(self) -> int:
        """About the least GPU memory in which this shape can be judged."""
        return JUDGES_COPIES * self.bytes_held + self.peak_bytes

    @property
    def bytes_moved(self) -> int:
        """The bytes moved if each input and parameter is read once, and each output is written once."""
        return self._bytes(self.drawn_inputs)

    @property
    def bytes_held(self) -> int:
        """The bytes of the inputs, weights and outputs. Updated state counts twice: before a call and after."""
        updated = sum(tensor.size_bytes * (1 + (name not in self.state)) for name, tensor in self.updated_state.items())
        return self._bytes(self.inputs) + updated

    def _bytes(self, inputs: tuple[Argument, ...]) -> int:
        read = [argument.tensor for argument in inputs if argument.tensor]
        return sum(tensor.size_bytes for tensor in (*read, *self.state.values(), *self.outputs))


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
    neighbours: tuple[Case, ...] = ()
    """Shapes near a declared one, which a kernel need not handle."""

    @property
    def lacks_writes(self) -> bool:
        """Whether the task must be inspected again before a prompt can say what a kernel has to write."""
        return any(shape.has_side_effects and not shape.writes for shape in self.shapes.values())

    def declared(self, task: Task) -> list[Case]:
        return [Case(shape=shape, facts=self.shapes[shape.name]) for shape in task.shapes]

    def timed(self, task: Task) -> list[Case]:
        return [case for case in self.declared(task) if case.shape.weight]
