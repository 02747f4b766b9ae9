import collections
import dataclasses
import enum
import math
import types

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kernelkiln.runtime.call_structure import CallStructure, StructureError, build, describe_value, gather

CPU = torch.device("cpu")
Pair = collections.namedtuple("Pair", "left right")
Mode = enum.Enum("Mode", "FAST EXACT")


@dataclasses.dataclass(frozen=True, slots=True)
class Box:
    inside: object


def resolve(name):
    module, _, path = name.partition(":")
    found = {"Pair": Pair, "Box": Box, "Mode.FAST": Mode.FAST}.get(path)
    return found or getattr(__import__(module), path)


class Marked(torch.Tensor):
    """Compares by identity, so that whole nested values can be compared."""

    def __eq__(self, other):
        return self is other

    __hash__ = torch.Tensor.__hash__


constants = st.sampled_from([None, True, 3, -0.5, math.inf, "a'b\n", torch.bfloat16, CPU, Mode.FAST, Box, torch.relu])
values = st.recursive(
    constants | st.builds(lambda: torch.zeros(1).as_subclass(Marked)),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.lists(inner, max_size=3).map(collections.deque),
        st.dictionaries(st.text(max_size=2) | st.integers(0, 3), inner, max_size=3),
        st.dictionaries(st.text(max_size=2), inner, max_size=2).map(collections.OrderedDict),
        st.builds(Pair, inner, inner),
        st.builds(Box, inner),
        st.builds(types.SimpleNamespace, field=inner),
    ),
    max_leaves=8,
)


@given(values)
def test_a_value_is_rebuilt_from_its_stored_structure(value):
    leaves, gathered = [], []
    structure = CallStructure(("x",), (describe_value(value, "x", leaves),), 1)
    stored = CallStructure.from_json(structure.to_json())
    assert stored == structure
    rebuilt = build(stored.arguments[0], iter(leaves), CPU, resolve)
    assert (type(rebuilt), rebuilt) == (type(value), value)
    gather(stored.arguments[0], rebuilt, "x", gathered)
    assert gathered == leaves
    assert [eval(name, {"x": value}) for name in stored.input_names] == leaves


def test_torchs_own_result_types_are_rebuilt():
    leaves = []
    node = describe_value(torch.ones(3).sort(), "x", leaves)
    assert build(node, iter(leaves), CPU).indices is leaves[1]


@pytest.mark.parametrize("value", [{(1, 2): torch.ones(1)}, iter(()), torch.Generator(), torch.ones(1).numpy()])
def test_other_values_are_refused(value):
    with pytest.raises(StructureError, match=r"^x "):
        describe_value(value, "x", [])
