import collections

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from anyshard.config.architecture import Architecture
from anyshard.cost.splits import split_layers
from anyshard.layout.boxes import Box, share
from anyshard.layout.grid import Layout
from anyshard.layout.reshard import Placed, UncoveredError, plan_reshard
from anyshard.model.tensors import model_tensors
from benchmarks.placing import placed_weights

SHAPE = (5, 4, 3)
AWKWARD = Architecture(5, 12, 7, 6, 2, 2, 13, 4)


@st.composite
def boxes(draw):
    offset = [draw(st.integers(0, length - 1)) for length in SHAPE]
    return Box(tuple(offset), tuple(draw(st.integers(1, length - start)) for length, start in zip(SHAPE, offset)))


@st.composite
def layouts(draw):
    pp = draw(st.integers(1, 3))
    stages = pp * draw(st.integers(1, 5 // pp))
    return Layout(draw(st.integers(1, 6)), pp, draw(st.integers(1, 3)), split_layers(5, stages, 0, 0))


def painted(*parts, shape=SHAPE):
    canvas = np.zeros(shape, dtype=int)
    for box in parts:
        canvas[tuple(slice(start, start + size) for start, size in zip(box.offset, box.size))] += 1
    return canvas


@given(boxes(), boxes())
def test_intersection_and_difference_divide_a_box(a, b):
    common = a.intersect(b)
    assert (painted(*[common] * bool(common)) == painted(a) * painted(b)).all()
    assert (painted(*a.subtract(b)) == painted(a) * (1 - painted(b))).all()


@given(boxes(), st.data())
def test_a_flat_range_is_cut_into_its_elements_in_order(box, data):
    start = data.draw(st.integers(0, box.numel))
    stop = data.draw(st.integers(start, box.numel))
    numbers, whole = np.arange(60).reshape(SHAPE), Box.whole(SHAPE)
    got = [number for part in box.cut_flat(start, stop) for number in numbers[part.within(whole)].ravel()]
    assert got == list(numbers[box.within(whole)].ravel()[start:stop])


@given(st.integers(0, 50), st.integers(1, 9))
def test_shares_are_even_and_complete(total, parts):
    shares = [share(total, parts, index) for index in range(parts)]
    assert [item for part in shares for item in part] == list(range(total))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


@given(layouts(), layouts())
def test_a_plan_fills_each_wanted_element_once_from_a_rank_that_has_it(source, target):
    held, wanted = set(placed_weights(AWKWARD, source)), list(placed_weights(AWKWARD, target))
    filled = collections.defaultdict(list)
    for move in plan_reshard(sorted(held, key=lambda place: place.rank), wanted):
        assert move.source in held and move.source.name == move.target.name
        assert move.source.box.intersect(move.box) == move.box
        filled[move.target].append(move.box)
    specs = model_tensors(AWKWARD)
    for place in wanted:
        shape = specs[place.name].shape
        assert (painted(*filled[place], shape=shape) == painted(place.box, shape=shape)).all()


@given(layouts())
def test_nothing_moves_between_ranks_under_the_same_layout(layout):
    places = list(placed_weights(AWKWARD, layout))
    assert all(move.source.rank == move.target.rank for move in plan_reshard(places, places))


@pytest.mark.parametrize("stride", [1, 2, 4, 8])
def test_sending_is_spread_over_the_replicas(stride):
    box = Box.whole((4,))
    wanted = [Placed(100 + stride * index, "w", box) for index in range(32)]
    load = collections.Counter(m.source.rank for m in plan_reshard([Placed(r, "w", box) for r in range(4)], wanted))
    assert len(load) == 4 and max(load.values()) <= 11


def test_a_gap_is_named():
    with pytest.raises(UncoveredError, match=r"w has no data at offset \[3\]"):
        plan_reshard([Placed(0, "w", Box((0,), (3,)))], [Placed(0, "w", Box((0,), (4,)))])
