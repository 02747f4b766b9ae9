"""Shows up a dependent launch that uses a tensor before it has waited for the kernel ahead of it."""

from collections.abc import Callable, Iterable, Sequence

import torch

from kernelkiln.runtime.launch import Launch
from kernelkiln.runtime.strides import bytes_of
from kernelkiln.runtime.torch_compat import without_dispatch_modes

# Each of these copies all of a call's tensors, so a kernel that is launched over and over is checked this often.
MAX_DELAYS_A_KERNEL = 2


class EarlyStarts:
    """Listens to one call's launches. Ahead of a dependent one it has all that may be unfinished written late.

    That is all that the call has allocated or writes, and its inputs until an ordinary launch has waited for them.
    """

    def __init__(
        self,
        inputs: Sequence[torch.Tensor],
        changing: Callable[[], Iterable[torch.Tensor]],
        write_late: Callable[[Sequence[torch.Tensor]], None],
    ) -> None:
        self._inputs, self._changing, self._write_late = inputs, changing, write_late
        self._delayed: list[str] = []

    def __call__(self, launch: Launch) -> None:
        if not launch.dependent:
            self._inputs = ()
        elif self._delayed.count(launch.kernel) < MAX_DELAYS_A_KERNEL:
            self._delayed.append(launch.kernel)
            with without_dispatch_modes():
                self._write_late([bytes_of(x) for x in (*self._inputs, *self._changing()) if x.numel()])
