"""Getting each token to its experts and back. No token is dropped.

Tensor-parallel ranks have the same tokens, so each serves the choices that fall on its own part of the experts, and the
sum that ends the region joins their results. Beyond those ranks, tokens travel by all-to-all.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from anyshard.comm.all_to_all import RowExchange
from anyshard.comm.mesh import Mesh
from anyshard.kernels.interface import Groups, Shuffle, Shuffling
from anyshard.layout.boxes import share


class Rows(NamedTuple):
    """What a rank's experts work on."""

    x: Tensor
    """[rows, h], sorted by expert."""
    groups: Groups
    keys: Tensor | None
    """[rows]: the dropout keys of the rows' tokens, if they were asked for."""


class Dispatcher:
    def __init__(self, mesh: Mesh, experts: int, shuffling: Shuffling) -> None:
        layout, self._group, self._shuffling, self._bitwise = mesh.layout, mesh.ep, shuffling, mesh.bitwise
        parts = range(mesh.at.tp // layout.etp, layout.ep, layout.tp // layout.etp)
        owned = [share(experts, layout.ep, part) for part in parts]
        reached = [expert for span in owned for expert in span]
        self._reached, self._starts = len(reached), np.cumsum([0, *map(len, owned)])
        # A radix sort takes a pass for each byte.
        narrow = torch.int16 if experts < 2**15 else torch.int32
        self._edges = torch.arange(len(reached) + 1, dtype=narrow, device=mesh.device)
        self._places = None
        """[experts]: each one's place among those that this rank's rows reach. The others come after them all."""
        if layout.ep > 1:
            places = np.full(experts, len(reached))
            places[reached] = range(len(reached))
            self._places = torch.from_numpy(places).to(mesh.device)

    def run(
        self,
        x: Tensor,
        chosen: Tensor,
        weights: Tensor,
        keys: Tensor | None,
        filler: bool,
        experts: Callable[[Rows], Tensor],
        shared: Callable[[], Tensor] | None,
    ) -> Tensor:
        """x: [tokens, h], chosen and weights: [tokens, k], keys: [tokens] -> this rank's part of the result, like x.

        shared: gives what is added to it, and runs while the tokens travel.
        """
        places = chosen if self._places is None else self._places[chosen]
        if filler and self._places is not None:
            places = torch.full_like(places, self._reached)
        (in_order, shuffle), table = _sorted(places.to(self._edges.dtype)), None
        bounds = torch.searchsorted(in_order, self._edges, out_int32=True)
        if self._places is not None:
            # The host has to wait for these, since they decide the size of what follows.
            table = self._group.stack(bounds.diff().long()).cpu().numpy()
            kept = int(table[self._group.rank].sum())
            shuffle = Shuffle(shuffle.choices[:kept], shuffle.rows.masked_fill(places == self._reached, -1))
        rows = self._shuffling.permute(x, shuffle)
        keys = None if keys is None else keys[shuffle.choices // chosen.shape[1]]
        if table is None or self._group.size == 1:
            groups = Groups(bounds, None if table is None else table[0].tolist())
            y, beside = experts(Rows(rows, groups, keys)), shared() if shared else None
        else:
            y, beside = self._elsewhere(rows, keys, table, experts, shared)
        result = self._shuffling.combine(y, weights, shuffle)
        return result if beside is None else result + beside

    def _elsewhere(
        self,
        rows: Tensor,
        keys: Tensor | None,
        table: np.ndarray,
        experts: Callable[[Rows], Tensor],
        shared: Callable[[], Tensor] | None,
    ) -> tuple[Tensor, Tensor | None]:
        """table: [ranks, reached experts]: the rows that each rank has for each."""
        rank = self._group.rank
        own = table[:, self._starts[rank] : self._starts[rank + 1]]
        received = own.sum(axis=1).tolist()
        there = RowExchange(self._group, np.add.reduceat(table[rank], self._starts[:-1]).tolist(), received)
        keys = None if keys is None else there.finish(there.start(keys))
        arriving = there.start(rows)
        beside = shared() if shared else None
        rows = there.finish(arriving)
        if self._bitwise:
            # Each micro-batch's weight gradient must be a term of its own, whichever others run beside it.
            of_ranks = zip(rows.split(received), own, [None] * len(own) if keys is None else keys.split(received))
            y = torch.cat([experts(Rows(x, _groups(sizes, x.device), part)) for x, sizes, part in of_ranks])
        else:
            shuffle = _by_expert(own, rows.device)
            keys = None if keys is None else keys[shuffle.choices]
            y = experts(Rows(self._shuffling.permute(rows, shuffle), _groups(own.sum(axis=0), rows.device), keys))
            y = self._shuffling.permute(y, Shuffle(shuffle.rows[:, 0], shuffle.choices[:, None]))
        back = there.reversed()
        return back.finish(back.start(y)), beside


def _sorted(places: Tensor) -> tuple[Tensor, Shuffle]:
    """places: [tokens, k] -> them in order, and the way there. One expert's rows stay in the order of their tokens."""
    in_order, choices = places.flatten().sort(stable=True)
    rows = torch.empty_like(choices).scatter_(0, choices, torch.arange(len(choices), device=places.device))
    return in_order, Shuffle(choices, rows.view_as(places))


def _by_expert(sizes: np.ndarray, device: torch.device) -> Shuffle:
    """sizes: [ranks, own experts]: the runs in which the rows have arrived."""
    lengths = torch.from_numpy(sizes.flatten()).to(device, non_blocking=True)
    runs = torch.repeat_interleave(lengths, output_size=int(sizes.sum()))
    return _sorted((runs % sizes.shape[1]).int()[:, None])[1]


def _groups(sizes: np.ndarray, device: torch.device) -> Groups:
    bounds = torch.from_numpy(np.cumsum([0, *sizes], dtype=np.int32))
    return Groups(bounds.to(device, non_blocking=True), sizes.tolist())
