"""Writes a task's `get_inputs`, which draws arguments like the examples."""

import functools
import math
from typing import Any

import torch

from kernelkiln.records import Domain
from kernelkiln.runtime.strides import distinct
from kernelkiln.tasks.capture import input_values, layouts, nested, tensors
from kernelkiln.tasks.capture.experiments import Experiments
from kernelkiln.tasks.capture.input_values import Bound, Hints
from kernelkiln.tasks.capture.observation import InputUses
from kernelkiln.tasks.capture.original import FunctionModule, Original, parameters_of
from kernelkiln.tasks.capture.sizes import Formula, Sizes
from kernelkiln.tasks.capture.source_writer import SourceWriter

HELPERS = {"strided(": layouts.STRIDED, "offsets(": input_values.OFFSETS, "rarely(": input_values.RARELY}


class InputWriter:
    def __init__(self, original: Original, sizes: Sizes, uses: InputUses, experiments: Experiments) -> None:
        self._original, self._sizes, self._uses = original, sizes, uses
        self._example = original.examples[original.main]
        self._everywhere = [nested.tensors_in(example) for example in original.examples]
        self._tensors = self._everywhere[original.main]
        self._drawn = functools.cache(self._draw)
        self._bounds_with_double = functools.cache(
            lambda name: experiments.bounds(sizes.changes({name: 2 * sizes.values[name][original.main]}))
        )
        # Parameters require gradients without anyone's choice, so alone they do not leave other inputs out.
        marked = (tensor for tensor in self._tensors.values() if not isinstance(tensor, torch.nn.Parameter))
        self._keeps_marks = original.backward and any(tensor.requires_grad for tensor in marked)

    def domains(self) -> dict[str, Domain]:
        """Keeps the judge from scaling masks and probabilities, which would make them something else."""
        names = self._judged_names()
        return {
            "".join((names[location[0]], *location[1:])): "as_given"
            for location, tensor in self._tensors.items()
            if input_values.is_additive_mask(tensor) or input_values.is_distribution(tensor)
        }

    def _extra(self) -> list[str]:
        """Names the positional arguments that a module's forward takes as `*args`."""
        module = self._original.module
        named = sum(found.kind <= found.POSITIONAL_OR_KEYWORD for found in parameters_of(module))
        return [] if isinstance(module, FunctionModule) else list(self._example)[named : self._original.positional]

    def _judged_names(self) -> dict[str, str]:
        return {name: f"input{index}" if name in self._extra() else name for index, name in enumerate(self._example)}

    def function(self, source: SourceWriter) -> str:
        def written(location: nested.Location, leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                is_named = (location, None) in self._sizes.formulas
                return nested.Verbatim(self._sizes.text((location, None), leaf)) if is_named else leaf
            text = self._drawn(location, tuple(self._dims(location)))
            for helper in (block for call, block in HELPERS.items() if call in text):
                source.add(helper)
            return nested.Verbatim(text)

        texts = {name: source.expression(value) for name, value in nested.rebuilt(self._example, written).items()}
        if self._original.positional == len(texts):
            return (
                "def get_inputs():\n    return [\n" + "".join(f"        {own},\n" for own in texts.values()) + "    ]"
            )
        if extra := self._extra():
            parameters = parameters_of(self._original.module)
            star = next(found.name for found in parameters if found.kind == found.VAR_POSITIONAL)
            texts[star] = f"[{', '.join(texts.pop(name) for name in extra)}]"
        lines = "".join(f'        "{name}": {text},\n' for name, text in texts.items())
        return f"def get_inputs():\n    return {{\n{lines}    }}"

    def _dims(self, location: nested.Location) -> list[str]:
        return [self._sizes.text((location, dim), size) for dim, size in enumerate(self._tensors[location].shape)]

    def _richest(self, location: nested.Location) -> dict[nested.Location, torch.Tensor]:
        """Gives the example in which a tensor shows the most structure: a causal mask of one row shows none."""

        def richness(example: dict[nested.Location, torch.Tensor]) -> tuple[int, int]:
            own = distinct(example[location])
            return sum(size > 1 for size in own.shape), own.numel()

        return max(self._everywhere, key=richness)

    def _draw(self, location: nested.Location, dims: tensors.Dims) -> str:
        tensor, example = self._tensors[location], self._richest(location)

        def values(_: torch.Tensor, own_dims: tensors.Dims) -> str:
            rich = example[location].detach()[tuple(slice(1 if text == "1" else None) for text in own_dims)]
            return input_values.drawn_like(rich, own_dims, self._hints(location, example))

        text = layouts.with_layout(tensor.detach(), dims, values)
        return f"{tensors.operand(text)}.requires_grad_()" if self._keeps_marks and tensor.requires_grad else text

    def _hints(self, location: nested.Location, example: dict[nested.Location, torch.Tensor]) -> Hints:
        if (tensor := self._tensors[location]).is_floating_point() or tensor.is_complex():
            return Hints({}, None, False, 0)
        named = {
            size: text
            for at, table in reversed(example.items())
            for size, text in zip(table.shape, self._dims(at), strict=True)
            if table.is_floating_point() and size > 1 and not text.isdigit()
        }
        own = [tensors.readable(found[location]) for found in self._everywhere if found[location].numel()]
        least_maximum = min((int(values.max()) for values in own), default=0)
        if not (use := self._uses.indices.get(location)):
            return Hints(named, None, False, least_maximum, can_grow=not self._uses.has_indexing)
        if use.dimension:
            size = example[use.dimension[0]].shape[use.dimension[1]]
            return Hints(named, Bound(size, self._sizes.text(use.dimension, size)), use.stores, least_maximum)
        size = use.bound - use.is_length
        is_weight = any(size in weight.shape for weight in self._original.module.state_dict().values())
        text = self._product(location) or (str(size) if is_weight else named.get(size, str(size)))
        start = int(use.is_length and all(values.min() > 0 for values in own))
        return Hints(named, Bound(use.bound, text + " + 1" * use.is_length, start), use.stores, least_maximum)

    def _product(self, location: nested.Location) -> str | None:
        """Writes what an input indexes or counts as a product of sizes, such as pages times their length."""
        use, sizes = self._uses.indices[location], self._sizes.of_example(self._original.main)
        size = use.bound - use.is_length
        names = tuple(
            name
            for name, value in sizes.items()
            if name in self._sizes.open and value and not size % value
            if self._bounds_with_double(name).get(location) == use.bound + size
        )
        factor, rest = divmod(size, math.prod(sizes[name] for name in names))
        return str(Formula(names, "product", factor)) if names and not rest else None
