import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError
from samples import LEAKY, stand_in_kernel, task_of

from kernelkiln.evaluator.tuning.launcher import with_settings, without_settings
from kernelkiln.evaluator.tuning.tuner import Knob, Space
from kernelkiln.records import Kernel, Shape, Task

LAUNCHER = '''\
"""A launcher."""
from __future__ import annotations
import torch
from kernelkiln.runtime import tune

TILE = tune("tile", 1, 2)

class ModelNew(torch.nn.Module):
    def forward(self, x, power=1):
        return TILE, tune("layout", (1, 2), (3, 4), "wide")
'''
KERNEL = Kernel(files={"kernel.cu": "", "model.py": LAUNCHER})
TWO_SHAPES = LEAKY.model_copy(update={"shapes": (Shape(name="short", sizes={"rows": 3}), Shape(name="tall", weight=4))})


def load(kernel):
    names = {}
    exec(kernel.files["model.py"], names)
    return names["ModelNew"]()


def search(sizes, allowance, time_of):
    knobs = [Knob(name=f"k{n}", values=tuple(map(str, range(size))), by_shape=True) for n, size in enumerate(sizes)]
    space, settings, tried = Space(allowance), [{}], []
    while settings:
        for setting in settings:
            tried.append(frozenset(setting.items()))
            space.note(setting, time_of([int(setting.get(knob.name, 0)) for knob in knobs]), knobs)
        settings = space.next_round()
    return space, tried


def test_a_tuned_launcher_goes_by_shape_and_leaves_others_alone():
    tuned = with_settings(KERNEL, {"tile": "2"}, {((2, 3),): {"layout": "(3, 4)"}, ((4,),): {"layout": "'gone'"}})
    model, untuned = load(tuned), load(KERNEL)
    assert [model(torch.ones(shape), 2) for shape in ((2, 3), (3, 2), (4,))] == [(2, (3, 4)), (2, (1, 2)), (2, (1, 2))]
    assert model(x=torch.ones(2, 3)) == (2, (3, 4)) and untuned(torch.ones(2, 3)) == (1, (1, 2))


@given(st.dictionaries(st.text(), st.one_of(st.integers(), st.text(), st.tuples(st.booleans())).map(repr)))
def test_settings_stay_data_and_replace_earlier_ones(setting):
    tuned = with_settings(with_settings(KERNEL, {"tile": "2"}, {}), {}, {((1,),): setting})
    assert without_settings(tuned) == KERNEL
    assert load(tuned)(torch.ones(2)) == (1, (1, 2))


def test_a_value_that_is_no_literal_is_not_taken_from_a_worker():
    with pytest.raises(ValidationError):
        Knob(name="k", values=("1", "print()"), by_shape=True)


@given(st.lists(st.integers(2, 4), min_size=1, max_size=6), st.integers(2, 40), st.randoms())
def test_the_allowance_holds_nothing_is_tried_twice_and_a_small_space_is_covered(sizes, allowance, chance):
    _, tried = search(sizes, allowance, lambda values: chance.choice([1, 2, 3, math.inf]) if any(values) else 2)
    assert len(tried) == len(set(tried)) <= allowance
    assert len(tried) == math.prod(sizes) or math.prod(sizes) > allowance


@given(st.lists(st.integers(0, 3), min_size=6, max_size=6))
def test_knobs_that_do_not_interact_reach_their_best_of_4096_in_24(best):
    space, _ = search([4] * 6, 24, lambda values: 1 + sum(abs(a - b) for a, b in zip(values, best, strict=True)))
    assert space.ranking[0][1] == 1


def test_each_shape_gets_its_own_values_and_faulty_ones_are_dropped(on_stand_in):
    kernel = stand_in_kernel(
        """\
        from kernelkiln.runtime import tune
        way = tune("way", "slow", "tall", "short", "wrong", "dies")
        if way == "dies" and x.device.type == "cpu":
            os._exit(1)
        fast = way in ("wrong", "tall" if len(x) > 3 else "short")
        time.sleep(0.02 * (not fast) + self.rest + 0 * tune("unlisted", torch.int8, torch.int16).itemsize)
        return x.maximum(0.1 * x) + (way == "wrong")
        """,
        members="def prepare(self):\n    from kernelkiln.runtime import tune\n    self.rest = tune('rest', 0.01, 0)\n",
    )
    facts = on_stand_in.inspect(TWO_SHAPES)
    tuning, tuned = on_stand_in.tune(TWO_SHAPES, facts, kernel, 60, 24)
    assert tuning.chosen == {"tall": "rest=0, way='tall'", "short": "way='short'"}
    assert tuning.tried == 10 + 5 and "way='wrong': The output is wrong" in tuning.failures[0]
    assert "everywhere={'rest': 0}" in tuned.files["model.py"]
    before, after = (on_stand_in.evaluate(TWO_SHAPES, facts, found, 60) for found in (kernel, tuned))
    assert after.interval_us.beats(before.interval_us)


def test_settings_that_make_no_difference_give_no_new_kernel(on_stand_in):
    body = "from kernelkiln.runtime import tune\ntune('idle', 1, 2, 3)\nreturn x.maximum(0.1 * x)"
    tuning, tuned = on_stand_in.tune(LEAKY, on_stand_in.inspect(LEAKY), stand_in_kernel(body), 60, 24)
    assert (tuning.tried, tuning.chosen, tuned) == (3, {}, None)


def test_lists_that_are_written_in_place_are_tuned_once_where_their_calls_look_alike(on_stand_in):
    """`Tuned` knows a list by its first tensor, so values chosen for the longer list could never apply."""
    source = task_of("[x.mul_(0.5) for x in xs] and None", "[torch.rand(4 + n) for n in range(count)]", "xs").source
    shapes = (Shape(name="two", weight=2), Shape(name="three", sizes={"count": 3}))
    task = Task(name="halve", source=f"count = 2\n{source}", shapes=shapes)
    body = "from kernelkiln.runtime import tune\ntime.sleep(tune('rest', 0.02, 0))\nfor x in xs:\n    x.mul_(0.5)"
    tuning, tuned = on_stand_in.tune(task, on_stand_in.inspect(task), stand_in_kernel(body, arguments="xs"), 60, 24)
    assert (tuning.tried, tuning.chosen, tuning.knobs, tuning.failures) == (2, {"two": "rest=0"}, ("rest",), ())
    assert "((4,),): {'rest': 0}" in tuned.files["model.py"]
