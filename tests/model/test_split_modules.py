"""The index arithmetic of packed and shared dimensions."""

import random

import torch

from anyshard.layout.grid import Layout
from anyshard.layout.specs import Dim, TensorSpec
from anyshard.model.split_modules.cuts import Cut


def test_the_ranks_boxes_are_what_they_compute_with_and_own_each_element_once():
    draw = random.Random(0)
    for _ in range(60):
        granule, shared, group = (draw.randint(1, 4) for _ in range(3))
        stacked = draw.random() < 0.3
        queries = Dim(shared * group * granule, "tp", granule)
        keys = queries if stacked else Dim(shared * granule, "tp", granule, queries)
        cut, layout = Cut(int(stacked), (queries, keys, keys)), Layout(draw.randint(1, shared * group))
        shape = (3, cut.size, 2) if stacked else (cut.size, 2)
        spec = cut.applied_to(TensorSpec("w", tuple(map(Dim, shape)), "matrix"))
        whole, owned = torch.arange(spec.numel).view(shape), []
        for rank in range(layout.tp):
            slots, own = cut.slots(spec, layout, layout.coordinate(rank)), cut.take(whole, layout.tp, rank)
            boxes = [whole[slot.box.within(spec.box(Layout(), layout.coordinate(0)))].flatten() for slot in slots]
            assert torch.equal(torch.cat(boxes), own.flatten()) and own.shape == cut.shape(shape, layout.tp, rank)
            owned += [int(box[index]) for box, slot in zip(boxes, slots) for index in slot.owned]
            if not stacked:
                rows = (own[cut.in_use(layout.tp, rank), 0] // 2 // granule)[::granule].tolist()
                heads = [row for row in rows if row < queries.granules]
                served = [row - queries.granules for row in rows if 0 <= row - queries.granules < shared]
                repeated = [key for key in served for _ in range(len(heads) // len(served))]
                assert repeated == [head // group for head in heads]
        assert sorted(owned) == list(range(spec.numel))
