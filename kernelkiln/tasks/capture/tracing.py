"""The body of a forward, from one traced call. It serves where there is no source, and holds at those shapes only."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from kernelkiln.tasks.capture.definitions import Definitions


class _Verbatim(str):
    def __repr__(self) -> str:
        return str(self)


def traced_body(
    reference: Callable[..., Any], inputs: Sequence[Any], names: Sequence[str], definitions: Definitions
) -> tuple[list[str], dict[str, torch.Tensor]]:
    """Its lines, and the tensors that they need as attributes beside a module's own."""
    is_module = isinstance(reference, torch.nn.Module)
    state = dict((*reference.named_parameters(), *reference.named_buffers())) if is_module else {}  # type: ignore[attr-defined]
    given = {name: value for name, value in zip(names, inputs, strict=True) if isinstance(value, torch.Tensor)}

    def call(*flat: torch.Tensor) -> Any:
        traced = dict(zip(given, flat, strict=False))
        arguments = tuple(traced.get(name, value) for name, value in zip(names, inputs, strict=True))
        if isinstance(reference, torch.nn.Module):
            return torch.func.functional_call(reference, dict(zip(state, flat[len(given) :], strict=True)), arguments)
        return reference(*arguments)

    graph = make_fx(call, pre_dispatch=True)(
        *(tensor.detach().clone() for tensor in (*given.values(), *state.values()))
    )
    getters = {True: "get_parameter", False: "get_buffer"}
    sources = iter([*given, *(f"self.{getters[isinstance(t, torch.nn.Parameter)]}({n!r})" for n, t in state.items())])
    texts: dict[torch.fx.Node, str] = {}
    constants: dict[str, torch.Tensor] = {}

    def written(value: Any) -> str:
        def leaf(item: Any) -> _Verbatim:
            if isinstance(item, torch.device):
                return _Verbatim(f"{next(iter(given))}.device")
            return _Verbatim(texts[item] if isinstance(item, torch.fx.Node) else definitions.expression(item))

        return repr(torch.fx.node.map_aggregate(value, leaf))

    seen = ", ".join(f"{name}.shape" if name in given else name for name in names)
    expected = ", ".join(definitions.expression(getattr(value, "shape", value)) for value in inputs)
    lines = [f"if [{seen}] != [{expected}]:", '    raise ValueError("This forward was traced for other inputs.")']
    for node in graph.graph.nodes:
        if node.op == "placeholder":
            texts[node] = next(sources)
        elif node.op == "get_attr":
            constants[node.name] = getattr(graph, node.target)
            texts[node] = f"self.{node.name}"
        elif node.op == "output":
            lines.append(f"return {written(node.args[0])}")
        elif node.target is not torch._C._set_grad_enabled:
            is_operator = isinstance(node.target, torch._ops.OpOverload)
            function = f"torch.ops.{node.target}" if is_operator else definitions.expression(node.target)
            arguments = [*map(written, node.args), *(f"{key}={written(item)}" for key, item in node.kwargs.items())]
            texts[node] = f"{node.name}_out"
            lines.append(f"{texts[node]} = {function}({', '.join(arguments)})")
    return lines, constants
