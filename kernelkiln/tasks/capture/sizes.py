"""Names the sizes of a task, and says how each dimension of its inputs follows from them."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from kernelkiln.tasks.capture import nested
from kernelkiln.tasks.capture.experiments import Experiments, Slot
from kernelkiln.tasks.capture.folding import MAX_FOLDED_NUMBER
from kernelkiln.tasks.capture.original import Original
from kernelkiln.tasks.capture.size_search import Bundle, Group, Relation, SizeSearch
from kernelkiln.tasks.source import unused_name


class Formula(NamedTuple):
    """A sum or a product of named sizes and a number."""

    names: tuple[str, ...]
    relation: Relation = "sum"
    number: int = 0

    def __str__(self) -> str:
        if self.relation == "product":
            return " * ".join([str(self.number)] * (self.number != 1) + list(self.names))
        return " + ".join([*self.names, *[str(self.number)] * (self.number != 0)]).replace("+ -", "- ")

    def at(self, sizes: Mapping[str, Any]) -> int:
        terms = [self.number, *(sizes[name] for name in self.names)]
        return int(sum(terms) if self.relation == "sum" else math.prod(terms))


class Sizes:
    """The top-level names that a task's shapes set. Numbers and strings that differ between examples are among them."""

    def __init__(self, original: Original, read: Collection[nested.Location], experiments: Experiments) -> None:
        self._main, self._count = original.main, len(original.examples)
        self._leaves = [nested.leaves(example) for example in original.examples]
        self._numbers = {location: number for number, location in enumerate(self._leaves[0])}
        self._taken = {*original.examples[0], "torch", "self"}
        self.values: dict[str, tuple[Any, ...]] = {}
        """Each name's value in each example."""
        self.formulas: dict[Slot, Formula] = {}
        self.tied_to_weights: list[str] = []
        search = SizeSearch(self._bundles(), self._main, read, experiments)
        names = {group: self._add(group.slots, group.values) for group in self._in_order(search.groups)}
        self.open = set(names.values())
        """The sizes that can change while the others stay."""
        rest = defaultdict[tuple[int, ...], list[Bundle]](list)
        for bundle in search.fixed:
            if not self._follow(bundle, {group: names[group] for group in names if bundle in group.followers}):
                rest[bundle.values].append(bundle)
        weight_sizes = {size for tensor in original.module.state_dict().values() for size in tensor.shape}
        for values, bundles in rest.items():
            self._add_fixed(values, bundles, weight_sizes, is_untested=experiments.device is None)
        self.closed = [name for name in self.values if name not in self.open]
        """The sizes that cannot."""
        self._add_literals()
        first = {
            str(self.formulas[slot]): self._position(slot) for slot in sorted(self.formulas, key=self._position)[::-1]
        }
        self.values = {name: self.values[name] for name in sorted(self.values, key=first.__getitem__)}

    def of_example(self, number: int) -> dict[str, Any]:
        return {name: values[number] for name, values in self.values.items()}

    def text(self, slot: Slot, value: object) -> str:
        return str(self.formulas.get(slot, value))

    def changes(self, sizes: Mapping[str, int]) -> dict[Slot, int]:
        """Gives the dimensions that differ from the main example's at these sizes."""
        all_sizes = self.of_example(self._main) | dict(sizes)
        return {slot: found.at(all_sizes) for slot, found in self.formulas.items() if sizes.keys() & set(found.names)}

    def fix(self, name: str) -> None:
        """Writes a size as a number from now on."""
        self.formulas = {slot: found for slot, found in self.formulas.items() if name not in found.names}
        self.tied_to_weights = [other for other in self.tied_to_weights if other != name]
        self.open.discard(name)
        del self.values[name]

    def synonyms(self) -> dict[str, str]:
        """Gives the size of each dimension, under the name that it would have alone."""
        own = {_slot_name(slot): found.names[0] for slot, found in self.formulas.items() if str(found) in self.values}
        return own | {name: name for name in self.values}

    def twins(self, name: str) -> list[str]:
        """Lists the other sizes that keep this one's only value, in the same dimension of a tensor of the same rank."""

        def places(size: str) -> set[tuple[int, int]]:
            slots = (slot for slot, found in self.formulas.items() if str(found) == size)
            return {(self._leaves[0][location].ndim, dim) for location, dim in slots if dim is not None}

        equal = (other for other in sorted(self.open - {name}) if self.values[other] == self.values[name])
        return [other for other in equal if len(set(self.values[name])) == 1 and places(other) & places(name)]

    def _bundles(self) -> list[Bundle]:
        found = defaultdict[tuple[object, tuple[int, ...]], list[Slot]](list)
        for location, leaf in self._leaves[0].items():
            everywhere = tuple(leaves[location] for leaves in self._leaves)
            if isinstance(leaf, torch.Tensor):
                shapes = tuple(tensor.shape for tensor in everywhere)
                for dim in range(leaf.ndim):
                    found[(shapes, dim), tuple(shape[dim] for shape in shapes)].append((location, dim))
            elif type(leaf) is int and min(everywhere) > 1:
                found[location[-1], everywhere].append((location, None))
        return [Bundle(tuple(slots), values) for (_, values), slots in found.items()]

    def _position(self, slot: Slot) -> tuple[bool, int, int]:
        return slot[1] is None, self._numbers[slot[0]], slot[1] or 0

    def _in_order(self, groups: Iterable[Group]) -> list[Group]:
        return sorted(groups, key=lambda group: min(map(self._position, group.slots)))

    def _add(self, slots: Sequence[Slot], values: tuple[Any, ...]) -> str:
        name = unused_name(_slot_name(min(slots, key=self._position)), self._taken)
        self._taken.add(name)
        self.values[name] = values
        self.formulas |= dict.fromkeys(slots, Formula((name,)))
        return name

    def _follow(self, bundle: Bundle, leaders: Mapping[Group, str]) -> bool:
        """Gives a bundle its formula if one fits every example. If none does, its leaders cannot change alone."""
        if not leaders:
            return False
        relation, *others = {group.followers[bundle] for group in leaders}
        bare = Formula(tuple(leaders.values()), relation, int(relation == "product"))
        size, part = bundle.values[self._main], bare.at(self.of_example(self._main))
        formula = bare._replace(number=size - part if relation == "sum" else size // part)
        if others or any(formula.at(self.of_example(number)) != own for number, own in enumerate(bundle.values)):
            self.open -= set(leaders.values())
            return False
        self.formulas |= dict.fromkeys(bundle.slots, formula)
        return True

    def _add_fixed(
        self, values: tuple[int, ...], bundles: list[Bundle], weight_sizes: set[int], is_untested: bool
    ) -> None:
        slots = [slot for bundle in bundles if bundle.is_dimension for slot in bundle.slots]
        if slots and (len(set(values)) > 1 or (is_untested and values[0] > 1 and values[0] not in weight_sizes)):
            name = self._add(slots, values)
            self.open |= {name} if is_untested else set()
        elif slots and values[0] > MAX_FOLDED_NUMBER and values[0] in weight_sizes:
            self.tied_to_weights.append(self._add(slots, values))

    def _add_literals(self) -> None:
        """Names each literal that differs between examples, and ties an object's own counts to its tensors' sizes."""
        for location, leaf in self._leaves[0].items():
            if (location, None) in self.formulas or type(leaf) not in (bool, int, float, str):
                continue
            values = tuple(leaves[location] for leaves in self._leaves)
            equal = {name for name, own in self.values.items() if type(leaf) is int and own == values}
            if len(set(map(repr, values))) > 1:
                name = min(equal) if equal else self._add([(location, None)], values)
                self.formulas[location, None] = Formula((name,))
            elif equal and location[-1].startswith(".") and (formula := self._counted(location, leaf)):
                self.formulas[location, None] = formula

    def _counted(self, location: nested.Location, count: int) -> Formula | None:
        """Finds the dimension that an attribute, such as a cache's `batch_size`, repeats from the tensors beside it."""
        beside = {
            at: leaf for at, leaf in self._leaves[0].items() if at[:-1] == location[:-1] and torch.is_tensor(leaf)
        }
        slots = [(at, dim) for at, tensor in beside.items() for dim, size in enumerate(tensor.shape) if size == count]
        is_batch = "batch" in location[-1]
        found = {self.formulas.get(slot) for slot in slots if (slot[1] == 0) == is_batch}
        return found.pop() if len(found) == 1 and (count > 1 or is_batch) else None


def _slot_name(slot: Slot) -> str:
    """Names a dimension after the last name on its tensor's path, as `keys_dim2`."""
    location, dim = slot
    names = [re.sub(r"^\W+|\W+$", "", step) for step in location]
    last = max(index for index, name in enumerate(names) if not name.isdigit())
    own = "x" if names[last] == "input" else names[last]
    if dim is None:
        return f"{own}_value"
    return "_".join([own, *(name for name in names[last + 1 :] if name != "0"), f"dim{dim}"])
