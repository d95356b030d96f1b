"""What Muon's whole matrices cost, beside the part of its update that goes element by element."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

from anyshard.layout.grid import Layout


class MatrixWork(NamedTuple):
    """Of some layers' matrices, over all the ranks that share them."""

    flops: float = 0
    dense: float = 0
    """Elements outside the routed experts."""
    routed: float = 0
    longest: float = 0
    """The operations of the largest matrix, which one rank does alone."""
    widest: float = 0
    """The elements that the largest takes with its temporaries."""

    def plus(self, other: "MatrixWork") -> "MatrixWork":
        sums = self.flops + other.flops, self.dense + other.dense, self.routed + other.routed
        return MatrixWork(*sums, max(self.longest, other.longest), max(self.widest, other.widest))


@dataclass(frozen=True, eq=False)
class MuonCost:
    layers: tuple[MatrixWork, ...]
    element_bytes: int
    """Of a whole matrix."""
    round_elements: int
    layer_state_bytes: float
    """Per trainable element of the layers, which is 4 if Muon takes them all. The ends of the chain have AdamW's 8."""

    def of_rank(self, layout: Layout, pp_rank: int) -> MatrixWork:
        return _by_rank(self, layout.pp, layout.layer_split)[pp_rank]

    def working_bytes(self, layout: Layout, pp_rank: int) -> float:
        """A round's matrices, two more copies of them, and two products that are at most as large."""
        work = self.of_rank(layout, pp_rank)
        share = (work.dense + work.routed) / (layout.tp * layout.copies)
        return self.element_bytes * max(work.widest, 5 * min(share, self.round_elements))


@functools.lru_cache(maxsize=4096)
def _by_rank(cost: MuonCost, pp: int, layer_split: tuple[int, ...]) -> list[MatrixWork]:
    works, layout = [MatrixWork()] * pp, Layout(pp=pp, layer_split=layer_split)
    for layer, work in enumerate(cost.layers):
        rank = layout.stage_of(layer) % pp
        works[rank] = works[rank].plus(work)
    return works
