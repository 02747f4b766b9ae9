"""Defines the runtime's errors. Each says whether the source, the launch, the driver or the machine is at fault."""


class CompileError(RuntimeError):
    """The CUDA source does not compile. The message holds the compiler's lines."""


class LaunchError(RuntimeError):
    """The arguments or the launch's dimensions do not fit the kernel or the GPU."""


class DriverError(RuntimeError):
    """A call to the CUDA driver failed."""


class ToolchainError(RuntimeError):
    """A compiler or its headers are missing or unfit. The kernel is not at fault."""


class TileCompilerError(ToolchainError):
    """This machine has no nvcc that compiles CUDA Tile C++ for its GPU."""

    def __init__(self, problem: str, remedy: str = "") -> None:
        super().__init__(problem)
        self.remedy = remedy

    def __str__(self) -> str:
        return f"CUDA Tile kernels cannot be compiled here: {super().__str__()} {self.remedy}".rstrip()


class TileDriverError(ToolchainError):
    """This machine's driver is too old to load CUDA Tile kernels."""
