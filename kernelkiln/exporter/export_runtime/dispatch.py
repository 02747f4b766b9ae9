"""Decides whether a call was verified, and for which kernel."""

import functools
from collections.abc import Callable, Hashable, Sequence
from types import ModuleType
from typing import Any

import torch

from kernelkiln.exporter.export_runtime import hardware
from kernelkiln.exporter.export_runtime.construction import from_text, with_defaults
from kernelkiln.exporter.export_runtime.fallback import Declined
from kernelkiln.exporter.export_runtime.kernel_call import Route
from kernelkiln.exporter.export_runtime.launchers import Launchers
from kernelkiln.exporter.export_runtime.layouts import is_laid_out
from kernelkiln.exporter.export_runtime.spec import Case, Spec, Tensor

# A server meets a shape for each batch size.
MAX_ROUTES = 2**14


class Routes(dict[Hashable, Route | str]):
    """For each kind of call that has been seen: its route, or the reason why it has none."""

    def learn(self, key: Hashable, find: Callable[..., Route], *arguments: object) -> Route | str:
        found: Route | str
        try:
            found = find(*arguments)
        except Declined as declined:
            found = str(declined)
        if len(self) >= MAX_ROUTES:
            self.clear()
        self[key] = found
        return found


class Table:
    """An operation's verified cases."""

    def __init__(self, spec: Spec, reference: ModuleType, name: str) -> None:
        self.spec, self.name, self._class = spec, name, reference.Model
        self.launchers = [Launchers(spec, kernel, reference) for kernel in spec.kernels]

    def find(self, values: Sequence[Any], init: str, any_layout: bool = False) -> Case:
        """One that was measured on this architecture comes first. Raises Declined."""
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        if any(tensor.layout != torch.strided or tensor.is_nested for tensor in tensors):
            raise Declined("a tensor is sparse or nested")
        given = [from_text(init), [_described(value) for value in values]]
        cases = [case for case, pattern in self._patterns if case.holds(pattern, given)]
        if not cases:
            raise Declined("the kernel was not verified for these shapes, types or constructor arguments")
        if not any_layout and not (cases := [case for case in cases if _has_layouts(case, values)]):
            raise Declined("the kernel was not verified for these strides")
        devices = {tensor.device for tensor in tensors}
        if len(devices) != 1 or not (capability := hardware.capability(*devices)):
            raise Declined("the tensors are not all on one GPU")
        return next((case for case in cases if case.capability == capability), cases[0])

    def forward_route(self, values: Sequence[Any], init: str) -> Route:
        case = self.find(values, init)
        if case.forward is None:
            raise Declined("only its backward pass has a kernel")
        alignment = self.spec.kernels[case.forward].alignment
        if any(value.data_ptr() % alignment for value in values if isinstance(value, torch.Tensor)):
            raise Declined(f"a tensor is not aligned to {alignment} bytes")
        return Route(self.spec, self.name, self.launchers[case.forward], case, values, init, "forward")

    def backward_route(self, values: Sequence[Any], init: str, wanted: Sequence[int]) -> Route:
        """By shapes and types alone, since its tensors are copied into the right layout where need be."""
        case = self.find(values, init, any_layout=True)
        if case.backward is None or not {*case.gradients, *case.unused}.issuperset(wanted):
            raise Declined("its backward kernel was not verified for these gradients")
        return Route(self.spec, self.name, self.launchers[case.backward], case, values, init, "backward")

    @functools.cached_property
    def _patterns(self) -> list[tuple[Case, object]]:
        def pattern(case: Case) -> object:
            return [with_defaults(self._class, case.init, {}), list(map(_described, case.values))]

        return [(case, pattern(case)) for case in self.spec.cases]


def _described(value: Any) -> object:
    if isinstance(value, torch.Tensor):
        return {"dtype": str(value.dtype).removeprefix("torch."), "shape": tuple(value.shape)}
    return {"dtype": value.dtype, "shape": value.shape} if isinstance(value, Tensor) else value


def _has_layouts(case: Case, values: Sequence[Any]) -> bool:
    pairs = zip(values, case.values, strict=True)
    return all(is_laid_out(value, verified.order) for value, verified in pairs if isinstance(verified, Tensor))
