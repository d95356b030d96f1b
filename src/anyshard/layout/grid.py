"""The grid of ranks: tensor x context x data x pipeline. Experts are dealt out within it, and add no ranks."""

import bisect
import itertools
import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from anyshard.config.records import later_field

Axis = Literal["tp", "cp", "pp", "dp"]
AXES: tuple[Axis, ...] = get_args(Axis)
Split = Literal["tp", "ep", "etp"]
"""The ranks that can split a tensor's dimension. "etp" are the tensor-parallel ranks that have the same experts."""
# Ranks that differ only along these axes ...
BATCH_AXES: tuple[Axis, ...] = ("dp",)
"""... get different samples."""
COPY_AXES: tuple[Axis, ...] = ("cp", "dp")
"""... compute with the same weights, and so add up their gradients and can shard their state."""


class Coordinate(NamedTuple):
    tp: int
    pp: int
    dp: int
    cp: int = 0


@dataclass(frozen=True)
class Layout:
    """Ranks count through TP fastest, then CP, DP and PP, so the busiest links stay within a host."""

    tp: int = 1
    pp: int = 1
    dp: int = 1
    layer_split: tuple[int, ...] = ()
    """Layers of each stage. Stage s runs on pipeline rank s % pp, so more stages than ranks interleave."""
    cp: int = later_field(1, version=2)
    ep: int = later_field(1, version=4)
    """Parts of the experts. They go to the tensor-parallel ranks first, which have the same tokens anyway."""

    @property
    def world_size(self) -> int:
        return self.size(*AXES)

    @property
    def copies(self) -> int:
        """How many ranks compute with each weight."""
        return self.cp * self.dp

    @property
    def etp(self) -> int:
        return self.tp // math.gcd(self.ep, self.tp)

    @property
    def ep_copies(self) -> int:
        """How many consecutive ones of the `copies` hold different experts, and send each other their tokens."""
        return self.ep // math.gcd(self.ep, self.tp)

    @property
    def num_stages(self) -> int:
        return len(self.layer_split) or self.pp

    @property
    def virtual(self) -> int:
        return self.num_stages // self.pp

    def size(self, *axes: Axis | Split) -> int:
        return math.prod(getattr(self, axis) for axis in axes)

    def index(self, split: Split, at: Coordinate) -> int:
        """Return a rank's place among those that split a dimension."""
        if split == "tp":
            return at.tp
        if split == "etp":
            return at.tp % self.etp
        return ((at.dp * self.cp + at.cp) % self.ep_copies * self.tp + at.tp) // self.etp

    def record(self) -> dict[str, int]:
        """Return the sizes as every report spells them."""
        sizes: dict[str, int] = {axis: self.size(axis) for axis in AXES if axis != "cp" or self.cp > 1}
        return sizes | ({"ep": self.ep} if self.ep > 1 else {})

    def coordinate(self, rank: int) -> Coordinate:
        rest, tp = divmod(rank, self.tp)
        rest, cp = divmod(rest, self.cp)
        pp, dp = divmod(rest, self.dp)
        return Coordinate(tp, pp, dp, cp)

    def rank(self, at: Coordinate) -> int:
        return ((at.pp * self.dp + at.dp) * self.cp + at.cp) * self.tp + at.tp

    def lines(self, *axes: Axis) -> list[list[int]]:
        """Return every set of ranks that differ only along `axes`, in the same order on all ranks."""
        lines: dict[Coordinate, list[int]] = {}
        for rank in range(self.world_size):
            lines.setdefault(self.coordinate(rank)._replace(**dict.fromkeys(axes, 0)), []).append(rank)
        return list(lines.values())

    def stages_of(self, pp_rank: int) -> range:
        return range(pp_rank, self.num_stages, self.pp)

    def layers_of(self, stage: int) -> range:
        start = sum(self.layer_split[:stage])
        return range(start, start + self.layer_split[stage])

    def stage_of(self, layer: int) -> int:
        """What comes before the layers is on the first stage, and what comes after them on the last."""
        if layer < 0:
            return 0
        return min(bisect.bisect_right(list(itertools.accumulate(self.layer_split)), layer), self.num_stages - 1)

    def __str__(self) -> str:
        grid = " x ".join(f"{axis.upper()} {size}" for axis, size in self.record().items() if axis != "ep")
        return f"{grid}, EP {self.ep}" if self.ep > 1 else grid
