"""What the runtime raises. Each class has a different culprit."""


class CompileError(RuntimeError):
    """The CUDA source does not compile. The message holds the compiler's lines."""


class LaunchError(RuntimeError):
    """The arguments or the launch's dimensions do not fit the kernel or the GPU."""


class DriverError(RuntimeError):
    """A call to the CUDA driver failed."""


class ToolchainError(RuntimeError):
    """A compiler or its headers are missing or unfit. The kernel is not at fault."""
