"""What layers add to a step's loss and metrics, on whichever stage they are."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

from anyshard.extension.faults import Faults
from anyshard.state.sums import Sums


class _Attach(torch.autograd.Function):
    """Has the backward pass through `x` start one through `total` too, so that no stage need wait for the last."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, total: Tensor, weight: Callable[[], Tensor]) -> Tensor:
        ctx.weight = weight
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient, ctx.weight(), None


class Terms:
    """Each is a sum over the layers, ranks and tokens of a step, divided by the step's tokens."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self.names = tuple(dict.fromkeys(names))
        self.faults = Faults()
        """Those of users' layers, which share it with the rest of the step."""
        self._weight: Callable[[], Tensor] | None = None
        self._totals: dict[Hashable, tuple[str, Tensor]] = {}

    def begin(self, weight: Callable[[], Tensor]) -> None:
        """weight: gives the gradient of the step's loss by a total."""
        self._weight, self._totals = weight, {}

    def add(self, source: Hashable, name: str, total: Tensor) -> None:
        """source: the layer and its micro-batch, so that a pass which is computed again counts once."""
        if self._weight:
            self._totals[source, name] = name, total.detach()

    def attach(self, x: Tensor, total: Tensor, factor: float) -> Tensor:
        if (weight := self._weight) and torch.is_grad_enabled():
            return _Attach.apply(x, total, lambda: factor * weight())
        return x

    def finish(self, sums: Sums, device: torch.device) -> Tensor:
        """-> [names, digits]: the terms of this rank's totals since `begin`."""
        terms = sums.terms(torch.zeros(len(self.names), device=device))
        for name, total in self._totals.values():
            terms[self.names.index(name)] += sums.terms(total)
        self._weight, self._totals = None, {}
        return terms
