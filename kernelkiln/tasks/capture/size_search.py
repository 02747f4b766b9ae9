"""Finds by experiment which dimensions of the inputs must change together, and which cannot change at all."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from kernelkiln.tasks.capture.experiments import Experiments, Slot
from kernelkiln.tasks.capture.nested import Location

# Among more equal dimensions than this, only the smallest and the largest sets are tried.
MAX_EXHAUSTIVE = 7
# What a dimension of 0 or 1 is changed to: a size that nothing else has, so that no broadcast works by accident.
PRIMES = (5, 7, 11, 13, 17, 19, 23, 29, 31, 37)

Relation = Literal["sum", "product"]


class Bundle(NamedTuple):
    """The same dimension of tensors with the same shape, such as keys and values, which is tried as one."""

    slots: tuple[Slot, ...]
    values: tuple[int, ...]
    """Its size in each example."""

    @property
    def is_dimension(self) -> bool:
        return self.slots[0][1] is not None


@dataclass(eq=False)
class Group:
    """Bundles of one size. Each of `followers` is a sum or a product with that size in it, as a mask's width is."""

    bundles: list[Bundle]
    followers: dict[Bundle, Relation] = field(default_factory=dict)

    @property
    def values(self) -> tuple[int, ...]:
        return self.bundles[0].values

    @property
    def slots(self) -> list[Slot]:
        return [slot for bundle in self.bundles for slot in bundle.slots]


class SizeSearch:
    """Sorts bundles into `groups`, which can change, and `fixed`, which cannot or only as followers.

    `read` are the inputs whose values the call uses.
    """

    def __init__(
        self, bundles: Sequence[Bundle], main: int, read: Collection[Location], experiments: Experiments
    ) -> None:
        self._main, self._experiments = main, experiments
        self._seen = {bundle.values[main] for bundle in bundles if bundle.is_dimension}
        self.groups: list[Group] = []
        unread = [found for found in bundles if found.is_dimension and not any(at in read for at, _ in found.slots)]
        unread = [found for found in unread if self._is_free(Group([found]))]
        self.fixed = [found for found in bundles if found not in unread]
        for with_followers in (False, True):
            for values in sorted(self._classes(), key=lambda values: (len(self._classes()[values]), values)):
                self._search(values, with_followers)
        self.groups = [part for group in self.groups for part in self._split(group)]
        for bundle in unread:
            self._attach(bundle)

    def _classes(self) -> dict[tuple[int, ...], list[Bundle]]:
        classes = defaultdict[tuple[int, ...], list[Bundle]](list)
        for bundle in self.fixed:
            classes[bundle.values].append(bundle)
        return classes

    def _search(self, values: tuple[int, ...], with_followers: bool) -> None:
        while not self._experiments.is_exhausted:
            pool = self._classes()[values]
            group = next(filter(self._is_free, self._candidates(pool, with_followers)), None)
            if group is None:
                return
            self.fixed = [found for found in self.fixed if found not in group.bundles]
            if values[self._main] == 1:
                self._add_broadcast(group)
            self.groups.append(group)

    def _candidates(self, pool: list[Bundle], with_followers: bool) -> Iterator[Group]:
        """Yields the smallest sets first. Dimensions that vary together in the examples are first tried as one."""
        if not pool:
            return
        count, varies = len(pool), len(set(pool[0].values)) > 1
        counts = range(1, count + 1) if count <= MAX_EXHAUSTIVE and not with_followers else (1, 2, count - 1, count)
        for size in dict.fromkeys([count, *counts] if varies else counts):
            for bundles in itertools.combinations(pool, size) if size else ():
                if any(bundle.is_dimension for bundle in bundles):
                    for followers in self._followers(bundles[0]) if with_followers else [{}]:
                        yield Group(list(bundles), followers)

    def _followers(self, leader: Bundle) -> Iterator[dict[Bundle, Relation]]:
        """Yields the fixed bundles that are this size plus, or times, another of the inputs' sizes."""
        own = leader.values[self._main]
        for values, bundles in self._classes().items():
            size, relations = values[self._main], list[Relation]()
            if values != leader.values and size - own in {1, *self._seen}:
                relations.append("sum")
            if own > 1 and size > own and not size % own and size // own in {2, *self._seen}:
                relations.append("product")
            for relation in relations:
                for chosen in dict.fromkeys([*((bundle,) for bundle in bundles), tuple(bundles)]):
                    yield dict.fromkeys(chosen, relation)

    def _others(self, size: int) -> list[int]:
        """Gives sizes to try in place of this one. A multiple keeps what divides it."""
        if size <= 1:
            return [prime for prime in PRIMES if prime not in self._seen][:2] or list(PRIMES[:2])
        larger = next((size * factor for factor in (2, 3, 5) if size * factor not in self._seen), size * 2)
        return [larger, *([size // 2] if size > 2 and not size % 2 else [])]

    def _is_free(self, group: Group) -> bool:
        size = group.values[self._main]
        others = self._others(size)[: 1 if size <= 1 or group.followers else 2]
        return any(self._works({group: other}) for other in others)

    def _works(self, sizes: Mapping[Group, int]) -> bool:
        changes: dict[Slot, int] = {}
        for group, new in sizes.items():
            old = group.values[self._main]
            changes |= dict.fromkeys(group.slots, new)
            for bundle, relation in group.followers.items():
                size = changes.get(bundle.slots[0], bundle.values[self._main])
                changes |= dict.fromkeys(bundle.slots, size + new - old if relation == "sum" else size * new // old)
        return self._experiments.works(changes)

    def _add_broadcast(self, group: Group) -> None:
        """Adds each dimension of 1 that works at the group's size and at no other, since it was only broadcast."""
        same, other = self._others(1)[0], self._others(1)[-1]
        while found := next(
            (
                bundle
                for bundle in self._classes()[group.values]
                if bundle.is_dimension
                and self._works({group: same, Group([bundle]): same})
                and not self._works({group: same, Group([bundle]): other})
            ),
            None,
        ):
            group.bundles.append(found)
            self.fixed.remove(found)

    def _split(self, group: Group) -> list[Group]:
        """Unties what is tied only by bundling, as the sides of a matmul of two square matrices are."""
        slots = group.slots
        has_square = len({location for location, _ in slots}) < len(slots)
        if not has_square or group.followers or len(slots) > MAX_EXHAUSTIVE or len(set(group.values)) > 1:
            return [group]
        pool, parts = [Bundle((slot,), group.values) for slot in slots], list[Group]()
        while part := next(filter(self._is_free, self._candidates(pool, False)), None):
            parts.append(part)
            pool = [bundle for bundle in pool if bundle not in part.bundles]
        return [group] if pool or group.values[self._main] <= 1 else parts

    def _attach(self, bundle: Bundle) -> None:
        """Gives a dimension of an unread input the size that it equals, at the same position if there is a choice."""
        location, dim = bundle.slots[0]
        equal = [group for group in self.groups if group.values == bundle.values]
        equal = [group for group in equal if all(at != location for at, _ in group.slots)]
        if equal:
            max(equal, key=lambda group: any(own == dim for _, own in group.slots)).bundles.append(bundle)
        elif max(bundle.values) > 1:
            self.groups.append(Group([bundle]))
