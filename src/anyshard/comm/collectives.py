"""The differentiable collectives at the edges of a parallel region."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from anyshard.comm.group import Group


def _nothing() -> None:
    pass


class _Edge(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, forward: Callable[[Tensor], Tensor], backward: Callable[[Tensor], Tensor]
    ) -> Tensor:
        ctx.conjugate = backward
        return forward(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return ctx.conjugate(gradient), None, None


@dataclass(frozen=True)
class TensorParallel:
    """Inside a region a rank has all tokens and its share of the channels.

    Between regions it has all channels, and all tokens or, with sequence parallelism, its share of them.
    """

    group: Group
    sequence_parallel: bool = False

    def own_tokens(self, tokens: int) -> slice:
        span = self.group.spans(tokens)[self.group.rank] if self.sequence_parallel else range(tokens)
        return slice(span.start, span.stop)

    def copy_to_region(self, hidden: Tensor, tokens: int, meanwhile: Callable[[], None] = _nothing) -> Tensor:
        """[own tokens, h] -> [tokens, h]. The backward pass sums the gradient, and runs `meanwhile` beside that."""
        if self.group.size == 1:
            return hidden
        return _Edge.apply(hidden, lambda x: self._gather(x, tokens), lambda g: self._reduce(g, meanwhile))

    def reduce_from_region(self, partial: Tensor) -> Tensor:
        """Sum the ranks' partial results: [tokens, h] -> [own tokens, h]. Overwrites `partial`."""
        if self.group.size == 1:
            return partial
        tokens = len(partial)
        return _Edge.apply(partial, self._reduce, lambda g: self._gather(g, tokens))

    def gather_from_region(self, hidden: Tensor, tokens: int) -> Tensor:
        """[own tokens, h] -> [tokens, h], for work that every rank repeats and so has the whole gradient of."""
        if self.group.size == 1 or not self.sequence_parallel:
            return hidden
        return _Edge.apply(hidden, lambda x: self._gather(x, tokens), lambda g: g[self.own_tokens(tokens)])

    def _gather(self, own: Tensor, tokens: int) -> Tensor:
        if not self.sequence_parallel:
            return own
        whole = own.new_empty((tokens, *own.shape[1:]))
        whole[self.own_tokens(tokens)] = own
        self.group.start_all_gather(whole)()
        return whole

    def _reduce(self, partial: Tensor, meanwhile: Callable[[], None] = _nothing) -> Tensor:
        partial = partial.contiguous()
        start = self.group.start_reduce_scatter if self.sequence_parallel else self.group.start_all_reduce
        wait = start(partial)
        meanwhile()
        wait()
        return partial[self.own_tokens(len(partial))].clone() if self.sequence_parallel else partial


def summed(group: Group, partial: Tensor) -> Tensor:
    """Sum the ranks' partial results, for work that every rank repeats and so has the whole gradient of."""
    if group.size == 1:
        return partial
    return _Edge.apply(partial, lambda x: group.all_reduce(x.clone()), lambda gradient: gradient)


def summed_for_all(group: Group, partial: Tensor) -> Tensor:
    """Sum the ranks' partial results, for work of which each rank does a part, so that the gradient is a sum too."""

    def total(x: Tensor) -> Tensor:
        return group.all_reduce(x.clone(memory_format=torch.contiguous_format))

    return _Edge.apply(partial, total, total)
