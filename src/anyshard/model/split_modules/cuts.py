"""One dimension of a tensor as the tensor-parallel ranks share it out, even if it packs several projections."""

import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from anyshard.comm.mesh import Mesh
from anyshard.layout.boxes import Box, Shape, share
from anyshard.layout.grid import Coordinate, Layout
from anyshard.layout.specs import Dim, Slot, TensorSpec, place
from anyshard.state.param import Param


@dataclass(frozen=True)
class Cut:
    axis: int
    parts: tuple[Dim, ...]
    """They lie one after another, like packed queries, keys and values. A rank holds its share of each."""

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    @property
    def most_ranks(self) -> int:
        return min((part.follows or part).granules for part in self.parts)

    def spans(self, ranks: int, rank: int) -> list[range]:
        """Return a rank's indices, as a run for each part."""
        own = [(start, part.span(ranks, rank)) for start, part in self._starts()]
        return [range(start + span.start, start + span.stop) for start, span in own]

    def shape(self, whole: Shape, ranks: int, rank: int) -> Shape:
        return (*whole[: self.axis], sum(map(len, self.spans(ranks, rank))), *whole[self.axis + 1 :])

    def take(self, whole: Tensor, ranks: int, rank: int) -> Tensor:
        pieces = [whole.narrow(self.axis, span.start, len(span)) for span in self.spans(ranks, rank)]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, self.axis)

    def in_use(self, ranks: int, rank: int) -> list[int]:
        """Return the channels that a rank computes with, as indices into those that it holds.

        Attention code expects each key-value head to serve equally many query heads. Where a rank's would not, each
        query head gets a copy of its own.
        """
        channels: list[int] = []
        start = 0
        for part in self.parts:
            held = len(part.span(ranks, rank))
            granules = list(range(held // part.granule))
            if part.follows:
                group, heads = part.follows.granules // part.granules, share(part.follows.granules, ranks, rank)
                serving = [head // group - heads.start // group for head in heads]
                if len({serving.count(granule) for granule in granules}) > 1:
                    granules = serving
            channels += [start + granule * part.granule + at for granule in granules for at in range(part.granule)]
            start += held
        return channels

    def applied_to(self, spec: TensorSpec) -> TensorSpec:
        """With several parts, the new dimension gives the size of a rank's share, and only `repack` gives its place."""
        return self._with(spec, self.parts[0] if len(self.parts) == 1 else Dim(self.size, "tp"))

    def repack(self, param: Param, mesh: Mesh) -> None:
        """Give a parameter that has no memory yet a box for each part."""
        spec = param.slots[0].spec
        if len(self.parts) > 1 and mesh.tp.size > 1:
            param.slots = self.slots(spec, mesh.layout, mesh.at)
            param.packed_shape = self.shape(spec.shape, mesh.tp.size, mesh.tp.rank)

    def slots(self, spec: TensorSpec, layout: Layout, at: Coordinate) -> tuple[Slot, ...]:
        """Return a rank's boxes, in the order in which they lie in what `take` returns."""
        slots = []
        for start, part in self._starts():
            slot = place(self._with(spec, part), layout, at)
            summed = tuple(self._moved(region, start) for region in slot.summed)
            slots.append(dataclasses.replace(slot, spec=spec, box=self._moved(slot.box, start), summed=summed))
        if self.axis == 0:
            return tuple(slots)
        # A stack of experts. Its parts share no heads, so a rank owns all of a box or, as a tied copy, nothing.
        return tuple(
            dataclasses.replace(
                slot, box=slot.box.narrow(0, range(index, index + 1)), owned=range(len(slot.owned) // spec.shape[0])
            )
            for index in range(spec.shape[0])
            for slot in slots
        )

    def _starts(self) -> Iterator[tuple[int, Dim]]:
        return zip(itertools.accumulate((part.size for part in self.parts), initial=0), self.parts)

    def _with(self, spec: TensorSpec, dim: Dim) -> TensorSpec:
        return dataclasses.replace(spec, dims=(*spec.dims[: self.axis], dim, *spec.dims[self.axis + 1 :]))

    def _moved(self, box: Box, by: int) -> Box:
        span = box.along(self.axis)
        return box.narrow(self.axis, range(span.start + by, span.stop + by))
