"""Defines a task: its source, its shapes and its settings."""

from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, StrictBool, StrictFloat, StrictInt, StrictStr, model_validator

from kernelkiln.records.base import Positive, Record

TASK_MODULE = "kernelkiln_task"
MAX_SHAPES = 256
BACKWARD_SUFFIX = ", backward"
PYTORCH_BASELINE_NAMES = ("eager", "compile", "tuned", "max-autotune")
BASELINE_NAME = r"\w[\w.+-]{0,39}"
# A run stores a task's data files, and each GPU's workers get a copy.
MAX_DATA_BYTES = 512 * 2**20

_Real = Annotated[StrictFloat, Field(allow_inf_nan=False)]
Size = StrictInt | StrictBool | _Real | StrictStr | None | tuple[StrictInt | _Real, ...]
"""A size is mostly a whole number, though some formats also vary an epsilon or a mode with the shape."""
DType = Literal["float16", "bfloat16", "float32", "float64"]
AutocastType = Literal["float16", "bfloat16"]
Scale = Annotated[float, Field(gt=0, le=1)]


class Shape(Record):
    """Values for a task's module-level sizes. A shape of weight 0 is checked and not timed."""

    name: str
    sizes: dict[str, Size] = {}
    weight: float = Field(default=1, ge=0, allow_inf_nan=False)
    backward: bool = False
    """Whether this is the backward pass at these sizes, which is checked and timed as a shape of its own."""
    floats: dict[str, _Real] = {}
    """For a sample of the task's `float_ranges`, the values that those parameters get."""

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
    compile_time: StrictBool = False
    """Whether a kernel may be compiled for each value, as for a width, which does not change from call to call."""

    @model_validator(mode="after")
    def _has_its_ends(self) -> Self:
        if self.min > self.max:
            raise ValueError("min is above max")
        if self.min % self.multiple_of or self.max % self.multiple_of:
            raise ValueError(f"min and max must be multiples of {self.multiple_of}")
        return self

    def nearest(self, size: int) -> int:
        """Gives the largest size of the range that is at most `size`, or else its least."""
        return max(self.min, min(self.max, size // self.multiple_of * self.multiple_of))

    def __str__(self) -> str:
        return f"from {self.min} to {self.max}" + (f" in steps of {self.multiple_of}" if self.multiple_of > 1 else "")


class FloatRange(Record):
    """The values of a float parameter, such as an epsilon, that a kernel must be right for, ends included."""

    min: Positive
    max: Positive

    @model_validator(mode="after")
    def _has_its_ends(self) -> Self:
        if self.min > self.max:
            raise ValueError("min is above max")
        return self

    def __str__(self) -> str:
        return f"from {self.min:g} to {self.max:g}"


class Tolerance(Record):
    """|y - r| <= atol + rtol |r|. Without `atol`, it is `rtol` times the output's root mean square."""

    rtol: Positive
    atol: float | None = Field(default=None, ge=0, allow_inf_nan=False)

    def __str__(self) -> str:
        return f"rtol={self.rtol:g}" + ("" if self.atol is None else f", atol={self.atol:g}")


class Unscaled(Record):
    shapes: tuple[Shape, ...]
    ranges: dict[str, SizeRange]


def is_plain_path(path: str) -> bool:
    """Whether a path stays inside the folder that it starts from, and names no hidden file."""
    return path.isprintable() and "\\" not in path and all(part and part[0] != "." for part in path.split("/"))


def _plain_path(path: str) -> str:
    if not is_plain_path(path):
        raise ValueError("it must be a path inside the task's folder")
    return path


TaskPath = Annotated[str, AfterValidator(_plain_path)]
"""A path from a task's folder. Files are written at these paths, and a run may come from anyone."""


class DataFile(Record):
    """A file that a task reads. `tasks/data_files.py` finds its content."""

    sha256: str = Field(pattern=r"^[0-9a-f]{64}$")
    size: int = Field(ge=0, le=MAX_DATA_BYTES)


class Task(Record):
    """A PyTorch operation to write kernels for: the source of its `Model`, its shapes and its settings."""

    name: str
    source: str
    file_name: TaskPath = "task.py"
    """The name by which its neighbours know the task's own file."""
    files: dict[TaskPath, str] = {}
    """The text of the Python files beside the task's that it imports, by their paths from its folder."""
    data: dict[TaskPath, DataFile] = {}
    """The other files that its code names, by their paths from its folder."""
    baselines: dict[Annotated[str, Field(pattern=f"^{BASELINE_NAME}$")], str] = {}
    """The source of each further implementation to beat, by its name."""
    description: str = ""
    shapes: tuple[Shape, ...] = (Shape(name="default"),)
    domains: dict[str, Domain] = {}
    ranges: dict[str, SizeRange] = {}
    float_ranges: dict[str, FloatRange] = {}
    """By the name of a parameter of the constructor or of `forward`."""
    fixed_sizes: bool = False
    """Whether the task has no ranges, and gets none inferred."""
    inferred: tuple[Literal["ranges", "float_ranges"], ...] = ()
    """The fields that were inferred, since the task left them empty."""
    tf32: bool | None = None
    """None keeps torch's own setting: on for convolutions, and off for matmuls."""
    tolerance: Tolerance | None = None
    training: bool = False
    autocast: AutocastType | None = None
    """The type of the `torch.autocast` that `forward` runs under."""
    dtype: DType | None = None
    """The type that the module and its floating-point inputs are cast to."""
    scale: Scale | None = None
    """The share of its memory that the task is shrunk to."""
    unscaled: Unscaled | None = None
    """The shapes and ranges as they were requested. It is set once they have been shrunk."""

    @property
    def as_requested(self) -> Self:
        task = self.model_copy(update={"inferred": (), **{name: {} for name in self.inferred}})
        return task.model_copy(update={**dict(task.unscaled), "unscaled": None}) if task.unscaled else task

    @property
    def range_texts(self) -> list[str]:
        return [f"{name} {allowed}" for name, allowed in (*self.ranges.items(), *self.float_ranges.items())]

    @property
    def backward(self) -> bool:
        return any(shape.backward for shape in self.shapes)

    @property
    def forward_shapes(self) -> tuple[Shape, ...]:
        return tuple(shape for shape in self.shapes if not shape.backward)

    def unranged_sizes(self, shape: Shape) -> frozenset[tuple[str, Size]]:
        """Gives a shape's sizes that have no range, which all the samples of the ranges at that shape share."""
        return frozenset(item for item in shape.sizes.items() if item[0] not in self.ranges)

    def with_backward(self, wanted: bool = True) -> Self:
        forward = self.forward_shapes
        return self.model_copy(update={"shapes": (*forward, *(shape.for_backward for shape in forward if wanted))})

    def as_set(self, settings: Mapping[str, object]) -> Self:
        """Returns the task with `settings` in place of its fields. `backward` adds or removes the backward shapes."""
        task = self.model_copy(update={name: value for name, value in settings.items() if name != "backward"})
        if task.fixed_sizes:
            task = task.model_copy(update={"ranges": {}, "float_ranges": {}, "inferred": ()})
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
