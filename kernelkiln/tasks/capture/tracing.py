"""Writes a forward from a trace of one call, for code that cannot be copied. It holds at that call's shapes only."""

import inspect
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from kernelkiln.runtime import torch_compat
from kernelkiln.tasks.capture import nested, weights
from kernelkiln.tasks.capture.functions import unwrapped
from kernelkiln.tasks.capture.modules import assignment, reached
from kernelkiln.tasks.capture.original import FunctionModule, Original, cloned, copy_module
from kernelkiln.tasks.capture.source_writer import SourceWriter


def traced_forward(original: Original, source: SourceWriter) -> tuple[list[str], list[str], dict[str, torch.Tensor]]:
    """Gives the lines of a forward, those that a constructor needs for it, and the further weights that it uses."""
    example, module = original.examples[0], copy_module(original.module)
    given, state = nested.tensors_in(example), dict((*module.named_parameters(), *module.named_buffers()))
    results: list[Any] = []

    def call(*flat: torch.Tensor) -> list[torch.Tensor]:
        values = list(nested.replaced(example, dict(zip(given, flat, strict=False))).items())
        positional, by_name = tuple(value for _, value in values[: original.positional]), values[original.positional :]
        swapped = dict(zip(state, flat[len(given) :], strict=True))
        results.append(torch.func.functional_call(module, swapped, positional, dict(by_name)))
        return list(nested.tensors_in({"output": results[0]}).values())

    graph = make_fx(call, pre_dispatch=True)(*map(cloned, (*given.values(), *state.values())))
    inputs = iter([*map("".join, given), *map(reached, state)])
    texts: dict[torch.fx.Node, str] = {}

    def written(value: Any) -> str:
        def leaf(item: Any) -> nested.Verbatim:
            if isinstance(item, torch.device):
                return nested.Verbatim(f"{''.join(next(iter(given)))}.device")
            return nested.Verbatim(texts[item] if isinstance(item, torch.fx.Node) else source.expression(item))

        return repr(torch.fx.node.map_aggregate(value, leaf))

    checked = {at: leaf for at, leaf in nested.leaves(example).items() if not isinstance(leaf, torch.device)}
    seen = ", ".join("".join(at) + (".shape" if at in given else "") for at in checked)
    expected = ", ".join(source.expression(leaf.shape if at in given else leaf) for at, leaf in checked.items())
    lines = [f"if [{seen}] != [{expected}]:", '    raise ValueError("This forward was traced for other inputs.")']
    setup, parameters = list[str](), dict[str, torch.Tensor]()
    for node in graph.graph.nodes:
        if node.op == "placeholder":
            texts[node] = next(inputs)
        elif node.op == "get_attr":
            constant, texts[node] = getattr(graph, node.target), f"self.{node.name}"
            if isinstance(constant, torch.nn.Parameter):
                parameters[node.name], text = constant, f"torch.nn.Parameter({weights.weight(constant, {})})"
            else:
                text = f"torch.nn.Buffer({source.fixed.expression(constant, node.name, {})}, persistent=False)"
            setup.append(assignment(node.name, text))
        elif node.op == "output":
            outputs = zip(nested.tensors_in({"": results[0]}), map(written, node.args[0]), strict=True)
            result = nested.replaced({"": results[0]}, {at: nested.Verbatim(text) for at, text in outputs})
            lines.append(f"return {source.expression(result[''])}")
        elif node.target is not torch_compat.TRACED_GRAD_SWITCH:
            is_operator = isinstance(node.target, torch_compat.OpOverload)
            function = f"torch.ops.{node.target}" if is_operator else source.expression(node.target)
            arguments = [*map(written, node.args), *(f"{key}={written(item)}" for key, item in node.kwargs.items())]
            texts[node] = f"{node.name}_out"
            lines.append(f"{texts[node]} = {function}({', '.join(arguments)})")
    return lines, setup, parameters


def depends_on_mode(root: torch.nn.Module) -> bool:
    """Whether a method of any module within reads `training`, so that a trace holds in one mode only."""
    kinds = {kind for module in root.modules() for kind in type(module).__mro__} - {torch.nn.Module, FunctionModule}
    methods = (unwrapped(member) for kind in kinds for member in vars(kind).values())
    return any("training" in method.__code__.co_names for method in methods if inspect.isfunction(method))
