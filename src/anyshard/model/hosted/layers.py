"""Putting anyshard's lookup and products behind a class's plainest modules."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from anyshard.model.builder import StageBuilder
from anyshard.model.context import ForwardContext
from anyshard.model.embedding import Words
from anyshard.model.hosted.runner import Runner
from anyshard.model.hosted.sections import StagePass
from anyshard.model.linear import Linear
from anyshard.model.terms import Terms


class _LookedUp(nn.Embedding):
    """Comes between `nn.Embedding` and a subclass, which goes on to scale or normalise what it looked up."""

    look_up: Callable[[Tensor], Tensor]

    def forward(self, input: Tensor) -> Tensor:
        return self.look_up(input)


def swap_embedding(runner: Runner, words: Callable[[], Words | None]) -> None:
    """words: gives the table, if this rank has it."""
    table = runner.skeleton.module.get_submodule(runner.skeleton.anatomy.embedding)
    width, like = table.embedding_dim, table.weight

    def look_up(ids: Tensor) -> Tensor:
        current, own = cast(StagePass, runner.current), words()
        if own is None or current.section not in current.sections.own:
            return like.new_zeros(*ids.shape, width)
        x = own.of(ids.flatten(), current.adapters).unflatten(0, ids.shape)
        if table.padding_idx is None or not x.requires_grad:
            return x
        return torch.where((ids == table.padding_idx)[..., None], x.detach(), x)

    kind = type(table)
    table.__class__ = _LookedUp if kind is nn.Embedding else type(kind.__name__, (kind, _LookedUp), {})
    table.look_up = look_up


def swap_linear(runner: Runner, builder: StageBuilder, name: str, layer: int | None) -> Linear:
    """Its weight gradient then goes straight into the flat buffer, and it takes adapters and FP8."""
    linear, part = (
        Linear(builder, [name], layer),
        runner.skeleton.module.get_submodule(runner.skeleton.anatomy.linears[name]),
    )
    adapted = builder.architecture.lora is not None

    def forward(x: Tensor) -> Tensor:
        context = context_of(cast(StagePass, runner.current)) if adapted else None
        y = linear(x.reshape(-1, x.shape[-1]), context).view(*x.shape[:-1], linear.widths[0])
        # The ranks' sum is made in place, after which autograd would not let the class change it in place too.
        return y.clone() if linear.sums_over_ranks and y.requires_grad else y

    part.forward = forward
    return linear


def context_of(current: StagePass) -> ForwardContext:
    """Return what adapters need to know of a pass. Its batch has a dropout key for each token of the rows."""
    batch: Any = current.rows and replace(current.rows.batch, dropout_keys=current.rows.keys)
    return ForwardContext(batch, batch, current.training, {}, cast(Any, None), Terms(), current.adapters)
