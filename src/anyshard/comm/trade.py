"""The differentiable all-to-all: ranks give the boxes that they hold for the boxes that they want."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyshard.comm.peers import Peers
from anyshard.layout.boxes import Box


class Trade(NamedTuple):
    """Each rank's box of one tensor's leading dimensions, before and after. Where `held` overlap, they add up."""

    held: Sequence[Box]
    wanted: Sequence[Box]

    def reversed(self) -> "Trade":
        return Trade(self.wanted, self.held)


def traded(group: Peers, trades: Sequence[Trade], *tensors: Tensor) -> tuple[Tensor, ...]:
    """Make one trade for each tensor, all in one exchange: [*held box, ...] -> [*wanted box, ...]."""
    return _Trade.apply(group, trades, *tensors)


class _Trade(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: Peers, trades: Sequence[Trade], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.group, ctx.trades = group, trades
        return _exchange(group, trades, tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return None, None, *_exchange(ctx.group, [trade.reversed() for trade in ctx.trades], gradients)


class _Assembly:
    """A wanted box, and the places where its parts arrive."""

    def __init__(self, group: Peers, trade: Trade, tensor: Tensor) -> None:
        held, wanted = trade.held[group.rank], trade.wanted[group.rank]
        parts = [(peer, part) for peer, box in enumerate(trade.held) if (part := box.intersect(wanted))]
        shape, self._dtype = (*wanted.size, *tensor.shape[len(held.size) :]), tensor.dtype
        self._adds = sum(part.numel for _, part in parts) > wanted.numel
        self._result = tensor.new_zeros(shape, dtype=torch.float32) if self._adds else tensor.new_empty(shape)
        self.receives: list[tuple[Tensor, int]] = []
        self._copies: list[tuple[Tensor, Tensor]] = []
        for peer, part in parts:
            place = self._result[part.within(wanted)]
            if peer == group.rank:
                self._copies.append((place, tensor[part.within(held)]))
            elif place.is_contiguous() and not self._adds:
                self.receives.append((place, peer))
            else:
                self.receives.append((tensor.new_empty(place.shape), peer))
                self._copies.append((place, self.receives[-1][0]))

    def finish(self) -> Tensor:
        for place, part in self._copies:
            (place.add_ if self._adds else place.copy_)(part)
        return self._result.to(self._dtype)


def _exchange(group: Peers, trades: Sequence[Trade], tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    sends = []
    for trade, tensor in zip(trades, tensors):
        held = trade.held[group.rank]
        for peer in group.others:
            if part := held.intersect(trade.wanted[peer]):
                sends.append((tensor[part.within(held)].contiguous(), peer))
    assemblies = [_Assembly(group, trade, tensor) for trade, tensor in zip(trades, tensors)]
    group.start_exchange(sends, [receive for assembly in assemblies for receive in assembly.receives])()
    return tuple(assembly.finish() for assembly in assemblies)
