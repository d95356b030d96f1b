"""Where a layout puts a model's weights."""

from collections.abc import Iterator

from anyshard.config.architecture import Architecture
from anyshard.layout.grid import COPY_AXES, Layout
from anyshard.layout.reshard import Placed
from anyshard.model.tensors import model_tensors


def placed_weights(architecture: Architecture, layout: Layout) -> Iterator[Placed]:
    """Yield the boxes of the weights that every rank holds."""
    specs = [(spec, spec.holders(layout)) for spec in model_tensors(architecture).values()]
    for ranks in layout.lines(*COPY_AXES):
        at = layout.coordinate(ranks[0])
        for spec, holders in specs:
            if at.pp in holders:
                box = spec.box(layout, at)
                yield from (Placed(rank, spec.name, box) for rank in ranks)
