"""The differentiable all-to-all of rows. Work between its start and its finish runs beside it, in both passes."""

from typing import Any

import torch
from torch import Tensor

from anyshard.comm.group import Group
from anyshard.comm.peers import Wait


class RowExchange:
    """One exchange, given the number of rows that go to each rank of the group and that come from it."""

    def __init__(self, group: Group, sent: list[int], received: list[int]) -> None:
        self._group, self._sent, self._received = group, sent, received
        self._under_way: list[tuple[Tensor, Wait]] = []

    def start(self, rows: Tensor) -> Tensor:
        """[sent, ...] -> [received, ...], which only `finish` may be given."""
        return _Start.apply(rows, self)

    def finish(self, arriving: Tensor) -> Tensor:
        return _Finish.apply(arriving, self)

    def send(self, rows: Tensor, back: bool) -> Tensor:
        sent, received = (self._received, self._sent) if back else (self._sent, self._received)
        incoming = rows.new_empty((sum(received), *rows.shape[1:]))
        wait = self._group.start_all_to_all(rows.contiguous(), sent, incoming, received)
        self._under_way.append((incoming.detach(), wait))
        return incoming

    def arrived(self) -> Tensor:
        incoming, wait = self._under_way.pop()
        wait()
        return incoming


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, exchange: RowExchange) -> Tensor:
        ctx.exchange = exchange
        return exchange.send(rows, back=False)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        return ctx.exchange.arrived(), None


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, exchange: RowExchange) -> Tensor:
        ctx.exchange = exchange
        return exchange.arrived()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        ctx.exchange.send(gradient, back=True)
        return gradient, None
