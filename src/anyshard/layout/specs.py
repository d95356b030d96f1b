"""Logical tensors that say how they split, and the part of one that a rank holds."""

import math
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from anyshard.layout.boxes import Box, Shape, share
from anyshard.layout.grid import Coordinate, Layout, Split

Role = Literal["matrix", "adapter", "embedding", "table", "filter", "gain", "bias", "buffer"]
"""What a tensor is for, which decides how the optimizer treats it. An embedding has a row for each token id."""
Init = Literal[
    "normal", "projection", "residual", "adapter", "zeros", "ones", "taps", "log_rate", "step_bias", "module"
]
"""module: the values that the constructor of a user's layer draws."""
Partial = Literal["always", "sequence_parallel"] | None
"""When a tensor-parallel rank sees only some of a tensor's uses, so that the gradients of its copies add up."""
INPUT, OUTPUT = -1, sys.maxsize
"""The places of what comes before all layers, and after them."""
AVERAGE = "ema"
"""The kind of state that is a weight's moving average."""


@dataclass(frozen=True)
class Dim:
    size: int
    over: Split | None = None
    """The ranks that split it, if any."""
    granule: int = 1
    """This many consecutive indices, such as a head's channels, stay together."""
    follows: "Dim | None" = None
    """Each granule serves a group of that dimension's, and lives on every rank that has one of them."""
    name: str = ""
    """What the granules are, for messages."""

    @property
    def granules(self) -> int:
        return self.size // self.granule

    def span(self, ranks: int, rank: int) -> range:
        """Return the indices on one of the ranks that split it."""
        own = share((self.follows or self).granules, ranks, rank)
        if self.follows:
            group = self.follows.granules // self.granules
            own = range(own.start // group, (own.stop - 1) // group + 1)
        return range(own.start * self.granule, own.stop * self.granule)

    def widest(self, layout: Layout) -> int:
        """Return the most indices that any rank holds."""
        ranks = layout.size(self.over) if self.over else 1
        return max(len(self.span(ranks, rank)) for rank in range(ranks if self.follows else 1))


@dataclass(frozen=True)
class TensorSpec:
    """A logical tensor: one global name and one unpadded shape under every layout. Matrices are [out, in]."""

    name: str
    dims: tuple[Dim, ...]
    role: Role
    init: Init = "normal"
    trainable: bool = True
    partial: Partial = None
    used_in: tuple[int, ...] = ()
    """The layer of each of its uses, or INPUT or OUTPUT. With several uses it is tied."""
    bits: int | None = None
    """Set if devices hold it quantised; see `layout/codes.py`."""

    @property
    def shape(self) -> Shape:
        return tuple(dim.size for dim in self.dims)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def split_axis(self) -> int | None:
        """The first dimension that ranks split."""
        return next((axis for axis, dim in enumerate(self.dims) if dim.over), None)

    @property
    def per_expert(self) -> bool:
        """Whether its first dimension counts experts that expert parallelism deals out."""
        return bool(self.dims) and self.dims[0].over == "ep"

    def box(self, layout: Layout, at: Coordinate) -> Box:
        box = Box.whole(self.shape)
        for axis, dim in enumerate(self.dims):
            if dim.over:
                box = box.narrow(axis, dim.span(layout.size(dim.over), layout.index(dim.over, at)))
        return box

    def largest_box(self, layout: Layout) -> int:
        return math.prod(dim.widest(layout) for dim in self.dims)

    def holders(self, layout: Layout) -> tuple[int, ...]:
        """Return the pipeline ranks that use it."""
        return tuple(sorted({layout.stage_of(layer) % layout.pp for layer in self.used_in}))


@dataclass(frozen=True)
class Slot:
    """A rank's part of a logical tensor."""

    spec: TensorSpec
    box: Box
    owned: range
    """The box's elements, in row-major order, that no earlier tensor-parallel or pipeline rank holds too."""
    summed: tuple[Box, ...] = ()
    """Regions of the logical tensor whose gradient is a sum over the tensor-parallel ranks. The same on them all."""
    tied_ranks: tuple[int, ...] = ()
    """The pipeline ranks that hold it, if it is tied."""

    @property
    def name(self) -> str:
        return self.spec.name


def place(spec: TensorSpec, layout: Layout, at: Coordinate, sequence_parallel: bool = False) -> Slot:
    boxes = [spec.box(layout, at._replace(tp=rank)) for rank in range(layout.tp)]
    box, holders = boxes[at.tp], spec.holders(layout)
    # Boxes overlap only in whole rows, at the start of the later one.
    earlier = box.intersect(boxes[at.tp - 1]) if at.tp else None
    owned = range(earlier.numel if earlier else 0, box.numel)
    if holders and at.pp != holders[0]:
        owned = range(0)
    summed: tuple[Box, ...] = ()
    if spec.partial == "always" or (spec.partial and sequence_parallel) or any(dim.follows for dim in spec.dims):
        summed = tuple(dict.fromkeys(common for a, b in pairwise(boxes) if (common := a.intersect(b))))
    return Slot(spec, box, owned, summed, holders if len(spec.used_in) > 1 else ())


def tied_ranks(specs: Iterable[TensorSpec], layout: Layout) -> set[tuple[int, ...]]:
    """Return each set of pipeline ranks that must add up the gradients of a tied tensor."""
    return {spec.holders(layout) for spec in specs if spec.trainable and len(spec.used_in) > 1}


def state_name(kind: str, weight: str) -> str:
    """Name one kind of a weight's optimizer state, such as exp_avg."""
    return f"{kind}/{weight}"


def weight_name(name: str) -> str:
    """Return the weight that a tensor is, or is the optimizer state of."""
    return name.rpartition("/")[2]
