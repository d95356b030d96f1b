import torch
from hypothesis import given
from hypothesis import strategies as st

from anyshard.layout.boxes import Box
from anyshard.layout.deal import deal, even_runs, full_runs
from anyshard.layout.grid import AXES, Layout
from anyshard.layout.specs import INPUT, OUTPUT, Dim, TensorSpec, place

SMALL = st.integers(1, 4)


@given(SMALL, SMALL, SMALL, SMALL, SMALL, st.sets(st.sampled_from([INPUT, 0, 2, 3, OUTPUT]), min_size=1))
def test_each_element_is_owned_once_and_lies_where_its_queries_do(kv_heads, group, head_dim, tp, pp, uses):
    queries = Dim(kv_heads * group * head_dim, "tp", head_dim)
    keys = Dim(kv_heads * head_dim, "tp", head_dim, follows=queries)
    layout = Layout(min(tp, queries.granules), pp, 1, (1,) * (pp - 1) + (5 - pp,))
    for dims in ((keys, Dim(3)), (Dim(3), queries), (Dim(2), Dim(3))):
        spec = TensorSpec("w", dims, "matrix", used_in=tuple(sorted(uses)))
        owners, holders, summed = (torch.zeros(spec.shape) for _ in range(3))
        for at in map(layout.coordinate, range(layout.world_size)):
            if at.pp in spec.holders(layout):
                slot, whole = place(spec, layout, at), Box.whole(spec.shape)
                holders[slot.box.within(whole)] += at.pp == spec.holders(layout)[0]
                for box in slot.box.cut_flat(slot.owned.start, slot.owned.stop):
                    owners[box.within(whole)] += 1
                for box in slot.summed:
                    summed[box.within(whole)] = 1
                assert slot.box.numel <= spec.largest_box(layout)
        assert owners.eq(1).all() and summed.bool().equal((holders > 1) & (keys in dims))
    for rank in range(layout.tp):
        served = {channel // head_dim // group for channel in queries.span(layout.tp, rank)}
        assert {channel // head_dim for channel in keys.span(layout.tp, rank)} == served


@given(SMALL, SMALL, SMALL, st.sets(st.sampled_from(AXES)))
def test_lines_partition_the_ranks_along_any_axes(tp, pp, dp, axes):
    layout = Layout(tp, pp, dp)
    lines = layout.lines(*axes)
    assert sorted(rank for line in lines for rank in line) == list(range(layout.world_size))
    for line in lines:
        fixed = {tuple(getattr(layout.coordinate(rank), a) for a in AXES if a not in axes) for rank in line}
        assert len(line) == layout.size(*axes) and len(fixed) == 1


@given(st.integers(0, 30), SMALL, SMALL, SMALL, st.sampled_from([even_runs, full_runs]))
def test_every_sample_is_dealt_once_in_order_and_fillers_even_the_ranks_out(count, ranks, size, granule, runs):
    def dealt(filler):
        return [deal(count, ranks, rank, lambda own: runs(own, size), granule, filler) for rank in range(ranks)]

    plain = dealt(None)
    assert [sample for own in plain for run in own for sample in run] == list(range(count))
    assert all(1 <= len(run) <= size for own in plain for run in own)
    assert all(own[0].start % granule == 0 for own in plain if own)
    assert dealt("filler") == [own + ["filler"] * (max(map(len, plain)) - len(own)) for own in plain]


@given(SMALL, SMALL, SMALL, st.integers(0, 5), st.data())
def test_every_expert_is_held_once_by_the_ranks_that_exchange_tokens(tp, cp, dp, spare, data):
    ep = data.draw(st.sampled_from([size for size in range(1, tp * cp * dp + 1) if tp * cp * dp % size == 0]))
    layout, spec = Layout(tp, 1, dp, cp=cp, ep=ep), TensorSpec("w", (Dim(ep + spare, "ep"), Dim(5, "etp")), "matrix")
    boxes = [spec.box(layout, layout.coordinate(rank)) for rank in range(layout.world_size)]
    team, held = tp * layout.ep_copies, torch.zeros(spec.shape)
    for box in boxes[:team]:
        held[box.within(Box.whole(spec.shape))] += 1
    assert held.eq(1).all() and boxes == boxes[:team] * (layout.world_size // team)
    assert max(box.numel for box in boxes) == spec.largest_box(layout)


@given(st.integers(1, 30), SMALL, SMALL)
def test_even_runs_keep_granules_whole(count, granule, granules):
    runs = even_runs(range(count), granule * granules, granule)
    assert [sample for run in runs for sample in run] == list(range(count))
    assert all(run.start % granule == 0 and 1 <= len(run) <= granule * granules for run in runs)
