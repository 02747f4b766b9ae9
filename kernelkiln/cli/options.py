"""Options that several commands share."""

from typing import Annotated

from typer import Option

DTypeOption = Annotated[
    str | None, Option(metavar="TYPE", help="Cast modules and inputs to float16, bfloat16, float32 or float64.")
]
ScaleOption = Annotated[
    float | None, Option(metavar="F", help="Shrink tasks to this share of their memory, such as 0.25.")
]
BackwardOption = Annotated[
    bool | None, Option("--backward/--no-backward", help="Judge gradients too. Default: the task's setting.")
]
ProtocolOption = Annotated[
    str | None, Option(metavar="NAME", help="kernelbench: score every sample by KernelBench's rules too.")
]
