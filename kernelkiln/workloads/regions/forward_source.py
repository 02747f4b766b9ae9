"""Writes a region as the body of a `forward`, with the names that the model's own code gives its values."""

import builtins
import itertools
import keyword
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from kernelkiln.exporter.export_runtime.graph_nodes import NodeRole, public_name, short_name, value_of
from kernelkiln.exporter.export_runtime.graph_regions import GraphRegion, is_integer, module_path
from kernelkiln.records import RegionPattern
from kernelkiln.tasks.capture.nested import Verbatim
from kernelkiln.tasks.capture.tensors import number, operand
from kernelkiln.workloads.regions.formulas import NoTask

BINARY = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**", "matmul": "@",
    "and_": "&", "or_": "|", "xor": "^", "lshift": "<<", "rshift": ">>",
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=",
}  # fmt: skip
IN_PLACE = {f"i{name.rstrip('_')}": f"{sign}=" for name, sign in BINARY.items()}
UNARY = {"neg": "-", "invert": "~", "pos": "+"}
LITERALS = (float, bool, str, type(None), torch.dtype, torch.memory_format, torch.layout)
RESERVED = {"self", "torch", "F", "init", "output", "result", *keyword.kwlist, *vars(builtins), *dir(torch.nn.Module())}
# Dynamo names a graph's input after the whole path by which it was reached.
PATH_WORDS = re.compile(r"^.*(_\d+_|modules_|kwargs_|args_|buffers_|parameters_|self_|stack\d+_)_*(?=[a-z])|^[lg]_|_+$")
MAX_INLINED = 70


def input_names(region: GraphRegion, weights: Mapping[Node, str]) -> list[str]:
    """Names each input: a weight by its path within the region, and any other as the model's code does."""
    paths = [weights[node].split(".")[:-1] for node in region.inputs if node in weights]
    shared, names = len(_common_start(paths)), list[str]()
    for node in region.inputs:
        wanted = PATH_WORDS.sub("", node.name) if node.op == "placeholder" else node.name
        names.append(unique_name("_".join(weights[node].split(".")[shared:]) if node in weights else wanted, names))
    return names


def unique_name(wanted: str, taken: Collection[str], reserved: Collection[str] = RESERVED) -> str:
    stem = re.sub(r"^_+|[_\d]*_\d+$|_+$", "", re.sub(r"\W", "_", wanted, flags=re.ASCII)) or "x"
    stem = f"layer_{stem}" if stem[0].isdigit() else {"input": "x", "args": "x"}.get(stem, stem)
    numbered = (stem if count == 1 else f"{stem}_{count}" for count in range(1, len(taken) + 3))
    return next(name for name in numbered if name not in taken and name not in reserved)


def common_path(nodes: Sequence[Node]) -> str:
    return ".".join(_common_start([module_path(node).split(".") for node in nodes]))


def _common_start(paths: Sequence[Sequence[str]]) -> list[str]:
    return [steps[0] for steps in itertools.takewhile(lambda steps: len(set(steps)) == 1, zip(*paths, strict=False))]


class ForwardWriter:
    def __init__(self, region: GraphRegion, pattern: RegionPattern, weights: Collection[Node]) -> None:
        self._region, named = region, list(zip(region.inputs, pattern.inputs, strict=True))
        self._texts = {node: f"self.{name}" if node in weights else name for node, name in named}
        self._taken = {*pattern.inputs, *pattern.sizes}
        dims = [f"{self._texts[node]}.shape[{dim}]" for node in region.inputs for dim in range(value_of(node).ndim)]
        shapes = {name: dims[place] for name, place in pattern.sizes.items()}
        arguments = pattern.formulas[2 * len(dims) :]
        self._integers = (re.sub(r"[A-Za-z_]\w*", lambda size: shapes[size[0]], formula) for formula in arguments)

    def lines(self) -> Iterator[str]:
        """Yields the statements, with a comment wherever the code enters another of the region's modules."""
        region, root, commented = self._region, common_path(self._region.body), ""
        for node, following in zip(region.body, [*region.body[1:], None], strict=True):
            text, is_statement = self._source(node)
            users = [user for user in node.users if user in region.body]
            is_unnamed = re.sub(r"_*(_\d+)?$", "", node.name) == short_name(node).strip("_")
            is_read_once = users == [following] and _count_in(following, node) == 1 and node not in region.outputs
            if is_read_once and is_unnamed and region.roles[node] is not NodeRole.SAME and len(text) <= MAX_INLINED:
                self._texts[node] = text
                continue
            if (path := module_path(node).removeprefix(root).lstrip(".")) and path != commented:
                yield f"# {path}"
            commented = path
            if is_statement or (not users and node not in region.outputs):
                yield text
            else:
                self._taken.add(name := unique_name(node.name, self._taken))
                self._texts[node] = name
                yield f"{name} = {text}"
        if region.outputs:
            yield f"return {', '.join(self._texts[node] for node in region.outputs)}"

    def _source(self, node: Node) -> tuple[str, bool]:
        """Gives a node's source, and whether that is a statement."""
        args, kwargs = self._region.arguments(node, value_of, self._leaf)
        function = str(public_name(node))
        if not function.startswith("operator."):
            texts = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
            if function == "getattr":
                return f"{operand(texts[0])}.{node.args[1]}", False
            called = operand(texts.pop(0)) + function if node.op == "call_method" else function
            return f"{called.replace('torch.nn.functional.', 'F.')}({', '.join(texts)})", False
        name, first = function.removeprefix("operator."), operand(repr(args[0]))
        if name in IN_PLACE and self._region.roles[node] is NodeRole.SAME:
            if not first.isidentifier():
                return f"{first}.__{name}__({args[1]!r})", False
            self._texts[node] = first
            return f"{first} {IN_PLACE[name]} {args[1]!r}", True
        if sign := BINARY.get(name) or IN_PLACE.get(name, "")[:-1]:
            return f"{_factor(args[0])} {sign} {_factor(args[1])}", False
        if name in ("getitem", "setitem"):
            item = f"{_factor(args[0])}[{_index(args[1])}]"
            return (item, False) if name == "getitem" else (f"{item} = {args[2]!r}", True)
        if name in UNARY:
            return f"({UNARY[name]}{_factor(args[0])})", False
        raise NoTask(f"it calls {function}")

    def _leaf(self, value: Any) -> Verbatim:
        if isinstance(value, Node):
            return Verbatim(self._texts[value])
        if is_integer(value):
            return Verbatim(next(self._integers))
        if isinstance(value, torch.device):
            return Verbatim(f"{self._texts[self._region.inputs[0]]}.device")
        if value is Ellipsis or isinstance(value, LITERALS):
            return Verbatim("..." if value is Ellipsis else number(value) if type(value) is float else repr(value))
        raise NoTask(f"it passes a {type(value).__name__} as an argument")


def _count_in(user: Node | None, node: Node) -> int:
    found: list[Node] = []
    torch.fx.map_arg((user.args, user.kwargs) if user else (), found.append)
    return found.count(node)


def _factor(value: Any) -> str:
    return f"({value!r})" if repr(value).startswith("-") else operand(repr(value))


def _index(index: Any) -> str:
    if isinstance(index, tuple) and len(index) > 1:
        return ", ".join(repr(own) if isinstance(own, tuple) else _index(own) for own in index)
    if isinstance(index, tuple) and index:
        return f"{_index(index[0])},"
    if isinstance(index, slice):
        parts = ("" if repr(part) == "None" else repr(part) for part in (index.start, index.stop, index.step))
        return ":".join(parts).removesuffix(":")
    return repr(index)
