"""Getting each token to its experts and back. No token is dropped.

Tensor-parallel ranks have the same tokens, so each serves the choices that fall on its own part of the experts, and the
sum that ends the region joins their results. Beyond those ranks, tokens travel by all-to-all: once to each rank that
has any of their experts, which sends back the weighted sum of those experts' results.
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
from anyshard.model.routing import count_choices


class Routed(NamedTuple):
    """Tokens with their choices."""

    x: Tensor
    """[tokens, h]"""
    chosen: Tensor
    """[tokens, k], int64"""
    weights: Tensor
    """[tokens, k], float32"""
    keys: Tensor | None
    """[tokens]: their dropout keys, if the experts need them."""


Experts = Callable[[Tensor, Groups, Tensor | None], Tensor]
"""Rows: [n, h], sorted by expert, their groups, and their dropout keys: [n] -> [n, h]."""


class Dispatcher:
    def __init__(self, mesh: Mesh, experts: int, shuffling: Shuffling) -> None:
        layout, self._group, self._shuffling, self._bitwise = mesh.layout, mesh.ep, shuffling, mesh.bitwise
        parts = range(mesh.at.tp // layout.etp, layout.ep, layout.tp // layout.etp)
        owned = [share(experts, layout.ep, part) for part in parts]
        self._count, self._own, self._has_all = experts, owned[mesh.ep.rank], layout.ep == 1
        # One entry more stands for no expert at all. What is out of reach comes after all the rest.
        ranks, places = np.full(experts + 1, len(owned)), np.full(experts + 1, len(self._own))
        for rank, span in enumerate(owned):
            ranks[span] = rank
        places[self._own] = range(len(self._own))
        # A radix sort takes a pass for each byte.
        narrow = torch.int16 if experts < 2**15 else torch.int32
        self._ranks, self._places = (torch.from_numpy(each).to(mesh.device, narrow) for each in (ranks, places))
        """For each expert: the rank of the group that has it; and its place among this rank's."""
        self._edges = torch.arange(len(self._own) + 1, dtype=narrow, device=mesh.device)

    def run(self, tokens: Routed, filler: bool, experts: Experts, shared: Callable[[], Tensor] | None) -> Tensor:
        """Return this rank's part of the result: [tokens, h]. `shared` is added to it, and runs while tokens travel."""
        if filler and not self._has_all:
            tokens = tokens._replace(chosen=torch.full_like(tokens.chosen, self._count))
        if self._group.size > 1:
            return self._elsewhere(tokens, experts, shared)
        result = self._here(tokens, None, experts)
        return result + shared() if shared else result

    def _here(self, tokens: Routed, sizes: list[int] | None, experts: Experts) -> Tensor:
        """Return the tokens' sums over this rank's experts. sizes: their rows, if the host has them already."""
        places = tokens.chosen.to(self._edges.dtype) if self._has_all else self._places[tokens.chosen]
        in_order, shuffle = _sorted(places)
        bounds = torch.searchsorted(in_order, self._edges, out_int32=True)
        if not self._has_all:
            # The host has to wait for these, since they decide the size of what follows.
            sizes = bounds.diff().tolist() if sizes is None else sizes
            shuffle = _first(shuffle, sum(sizes))
        y = experts(self._shuffling.permute(tokens.x, shuffle), Groups(bounds, sizes), _of_rows(tokens.keys, shuffle))
        return self._shuffling.combine(y, tokens.weights, shuffle)

    def _elsewhere(self, tokens: Routed, experts: Experts, shared: Callable[[], Tensor] | None) -> Tensor:
        group, top_k, ranks = self._group, tokens.chosen.shape[1], self._ranks[tokens.chosen]
        repeated = (ranks[:, :, None] == ranks[:, None, :]).tril_(-1).any(dim=2)
        ranks = ranks.masked_fill(repeated, group.size)
        counts = [count_choices(ranks.long(), group.size + 1)[:-1], count_choices(tokens.chosen, self._count + 1)]
        table = group.stack(torch.cat(counts)).cpu().numpy()
        sent, received = table[group.rank, : group.size].tolist(), table[:, group.rank].tolist()
        sizes = table[:, group.size :][:, self._own]

        shuffle = _first(_sorted(ranks)[1], sum(sent))
        of_rows, of_choices, back = (RowExchange(group, *way) for way in [(sent, received)] * 2 + [(received, sent)])
        keys = _of_rows(tokens.keys, shuffle)
        keys = None if keys is None else of_choices.finish(of_choices.start(keys))
        choices = self._shuffling.permute(torch.cat([tokens.weights, tokens.chosen.float()], dim=1), shuffle)
        choices = of_choices.finish(of_choices.start(choices))
        arriving = of_rows.start(self._shuffling.permute(tokens.x, shuffle))
        beside = shared() if shared else None
        guests = Routed(of_rows.finish(arriving), choices[:, top_k:].detach().long(), choices[:, :top_k], keys)

        if self._bitwise:
            # Each micro-batch's weight gradient must be a term of its own, whichever others run beside it.
            fields = ([None] * group.size if field is None else field.split(received) for field in guests)
            sums = torch.cat([self._here(Routed(*part), n.tolist(), experts) for *part, n in zip(*fields, sizes)])
        else:
            sums = self._here(guests, sizes.sum(axis=0).tolist(), experts)
        result = self._shuffling.combine(back.finish(back.start(sums)), torch.ones_like(tokens.weights), shuffle)
        return result if beside is None else result + beside


def _sorted(places: Tensor) -> tuple[Tensor, Shuffle]:
    """places: [tokens, k] -> them in order, and the way there. One place's rows stay in the order of their tokens."""
    in_order, choices = places.flatten().sort(stable=True)
    rows = torch.empty_like(choices).scatter_(0, choices, torch.arange(len(choices), device=places.device))
    return in_order, Shuffle(choices, rows.view_as(places))


def _first(shuffle: Shuffle, count: int) -> Shuffle:
    """Keep that many rows. The other choices get none."""
    return Shuffle(shuffle.choices[:count], shuffle.rows.masked_fill(shuffle.rows >= count, -1))


def _of_rows(keys: Tensor | None, shuffle: Shuffle) -> Tensor | None:
    return None if keys is None else keys[shuffle.choices // shuffle.rows.shape[1]]
