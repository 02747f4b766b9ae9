"""Declares the options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

WorkloadArgument = Annotated[Path, Argument(metavar="WORKLOAD.py", help="A file with get_model() and run(model).")]
BaseUrlOption = Annotated[str | None, Option(metavar="URL", help="The model's endpoint. Default: $OPENAI_BASE_URL.")]
GpuOption = Annotated[str | None, Option(metavar="NAME", help="The GPU to target if none is present. Default: H100.")]
DTypeOption = Annotated[str | None, Option(metavar="TYPE", help="Cast tasks to float16, bfloat16, float32 or float64.")]
ScaleOption = Annotated[float | None, Option(metavar="F", help="Shrink tasks to this share (0 to 1) of their memory.")]
BackwardOption = Annotated[
    bool | None, Option("--backward/--no-backward", help="Judge gradients too. Default: the task's setting.")
]
FixedSizesOption = Annotated[
    bool | None,
    Option("--fixed-sizes/--open-sizes", help="Judge only the named shapes, or infer ranges for a task without any."),
]
ProtocolOption = Annotated[
    str | None, Option(metavar="NAME", help="With 'kernelbench', also score every kernel by KernelBench's rules.")
]
