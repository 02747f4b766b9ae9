"""Writes a region as a task. Its weights and inputs are drawn like the real ones, whose values it does not hold."""

from collections.abc import Mapping, Sequence

import torch
from torch.fx import Node

from kernelkiln.evaluator.gpu.tf32_flags import tf32_settings
from kernelkiln.exporter.export_runtime.graph_nodes import short_name, value_of
from kernelkiln.exporter.export_runtime.graph_regions import is_parameter
from kernelkiln.records import RegionPattern, Shape, Task
from kernelkiln.runtime.strides import distinct
from kernelkiln.tasks.capture import input_values, layouts, tensors, weights
from kernelkiln.tasks.capture.input_values import Bound, Hints
from kernelkiln.tasks.capture.inputs import HELPERS
from kernelkiln.tasks.capture.line_wrapping import wrapped
from kernelkiln.tasks.capture.observation import InputUses
from kernelkiln.workloads.regions.formulas import NoTask
from kernelkiln.workloads.regions.forward_source import ForwardWriter
from kernelkiln.workloads.regions.recorder import RegionCall


class RegionTaskWriter:
    def __init__(self, call: RegionCall, pattern: RegionPattern) -> None:
        """Raises NoTask for a region that the judge would refuse."""
        self._call, self._region, self._pattern = call, call.region, pattern
        self._names = dict(zip(call.region.inputs, pattern.inputs, strict=True))
        self._arguments = [node for node in call.region.inputs if node not in call.weights]
        formulas = iter(pattern.formulas)
        self._dims = {node: [next(formulas) for _ in value_of(node).shape] for node in call.region.inputs}
        if not self._arguments:
            raise NoTask("it takes only weights")
        if call.region.needs_gradients and any(is_parameter(own) or own in self._arguments for own in call.written):
            raise NoTask("it writes an input in place, and needs gradients")
        inputs = call.new_inputs()
        with (
            call.under_autocast(),
            InputUses({(name,): own for name, own in zip(pattern.inputs, inputs, strict=True)}) as uses,
        ):
            call.function(*inputs)
        if uses.draws:
            raise NoTask(f"it draws random numbers with {min(uses.draws)}")
        self._uses, self._forward = uses, list(ForwardWriter(call.region, pattern, call.weights).lines())

    def task(self, name: str, description: str, shapes: Sequence[Shape]) -> Task:
        has_dropout = any("dropout" in own or "bernoulli" in own for own in self._uses.operations)
        samples = {self._names[node]: self._call.calls.samples[node] for node in self._arguments}
        narrowed = (input_values.is_additive_mask, input_values.is_distribution)
        settings = {
            "domains": {name: "as_given" for name, own in samples.items() if any(test(own) for test in narrowed)},
            "autocast": self._call.autocast,
            "training": self._region.needs_gradients or has_dropout,
            "tf32": True if all(tf32_settings()) else None if any(tf32_settings()) else False,
            "source": self._source(max(shapes, key=lambda shape: shape.weight).sizes),
        }
        task = Task.model_validate({"name": name, "description": description, "shapes": shapes} | settings)
        return task.with_backward(self._region.needs_gradients)

    def _source(self, sizes: Mapping[str, object]) -> str:
        parameters = [self._weight(node) for node in self._call.weights]
        constructor = _function("__init__(self)", ["super().__init__()", *parameters]) if parameters else []
        forward = _function(f"forward(self, {', '.join(map(self._names.__getitem__, self._arguments))})", self._forward)
        methods = (f"    {line}".rstrip() for line in (*constructor, *[""] * bool(constructor), *forward))
        drawn = [f"    {self._input(node)},  # {self._names[node]}" for node in self._arguments]
        code = ["\n".join(["class Model(torch.nn.Module):", *methods])]
        code += "\n".join(_function("get_inputs()", ["return [", *drawn, "]"])), "def get_init_inputs():\n    return []"
        helpers = [block for call, block in HELPERS.items() if any(call in text for text in code)]
        imports = "import torch" + "\nimport torch.nn.functional as F" * any("F." in line for line in self._forward)
        top = "\n\n".join(filter(None, (imports, "\n".join(f"{name} = {size}" for name, size in sizes.items()))))
        return "\n\n\n".join([top, *helpers, *map(wrapped, code)]) + "\n"

    def _weight(self, node: Node) -> str:
        weight = self._call.calls.samples[node]
        text = layouts.with_layout(weight.detach(), self._dims[node], lambda own, _: weights.weight(own, {}))
        frozen = "" if weight.requires_grad else ", requires_grad=False"
        held = f"Parameter({text}{frozen})" if is_parameter(node) else f"Buffer({text})"
        return f"self.{self._names[node]} = torch.nn.{held}"

    def _input(self, node: Node) -> str:
        def values(own: torch.Tensor, dims: tensors.Dims) -> str:
            return input_values.drawn_like(own, dims, self._hints(node))

        text = layouts.with_layout(self._call.calls.samples[node], self._dims[node], values)
        is_marked = self._region.needs_gradients and value_of(node).requires_grad
        return f"{tensors.operand(text)}.requires_grad_()" if is_marked else text

    def _hints(self, node: Node) -> Hints:
        sample = self._call.calls.samples[node]
        if sample.is_floating_point() or sample.is_complex() or not sample.numel():
            return Hints({}, None, False, 0)
        greatest = int(tensors.readable(distinct(sample)).max())
        if bound := self._first_position(node):
            return Hints({}, bound, True, greatest)
        if not (use := self._uses.indices.get((self._names[node],))):
            return Hints({}, None, False, greatest, can_grow=not self._uses.has_indexing)
        by_name = {name: own for own, name in self._names.items()}
        text = self._dims[by_name[use.dimension[0][0]]][use.dimension[1]] if use.dimension else str(use.bound)
        return Hints({}, Bound(use.bound, text, int(use.is_length and bool(sample.min() > 0))), use.stores, greatest)

    def _first_position(self, node: Node) -> Bound | None:
        """Bounds a cache's length, if new rows are stored from there on, so that they fit at any value of it."""
        shapes, derived = self._call.calls.shapes, {node}
        for step in self._region.body if shapes[node].numel() == 1 else ():
            if short_name(step) == "index_copy_" and len(step.args) == 4 and step.args[2] in derived - {node}:
                table, dim, index, _ = step.args
                if table in self._dims and isinstance(table, Node) and isinstance(dim, int) and isinstance(index, Node):
                    rows, room = self._formula_of(index), shapes[table].shape[dim] - shapes[index].numel() + 1
                    return Bound(
                        room, f"{self._dims[table][dim]} - {tensors.operand(rows)} + 1".removesuffix(" - 1 + 1")
                    )
            if not derived.isdisjoint(step.all_input_nodes):
                derived.add(step)
        return None

    def _formula_of(self, vector: Node) -> str:
        """Writes a vector's length as one of the region's integers that is the same size, or else as a number."""
        formulas = zip(map(str, self._region.integers()), self._pattern.formulas, strict=True)
        return dict(formulas).get(str(value_of(vector).numel()), str(self._call.calls.shapes[vector].numel()))


def _function(signature: str, lines: Sequence[str]) -> list[str]:
    return [f"def {signature}:", *(f"    {line}" for line in lines)]
