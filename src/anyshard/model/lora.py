"""LoRA's low-rank terms for the projections of one linear layer."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshard.kernels.hashing import site_key
from anyshard.model.builder import StageBuilder
from anyshard.model.context import ForwardContext


class _AddLowRank(torch.autograd.Function):
    """Adds into columns of the product, in place. Autograd would copy the product's whole gradient for each adapter."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, low: Tensor, scale: float, outputs: Sequence[slice], *ups: Tensor) -> Tensor:
        for part, columns, up in zip(low.chunk(len(ups), dim=1), outputs, ups):
            y[:, columns].addmm_(part, up.T, alpha=scale)
        ctx.mark_dirty(y)
        ctx.save_for_backward(low, *ups)
        ctx.scale, ctx.outputs = scale, outputs
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        low, *ups = ctx.saved_tensors
        own = [gradient[:, columns] for columns in ctx.outputs]
        of_low = torch.cat([part @ up for part, up in zip(own, ups)], dim=1).mul_(ctx.scale)
        of_ups = [part.T @ scaled for part, scaled in zip(own, (low * ctx.scale).chunk(len(ups), dim=1))]
        return gradient, of_low, None, None, *of_ups


class _Adapter(NamedTuple):
    down: Tensor
    up: Tensor
    outputs: slice
    site: int
    first_input: int


class Adapters:
    def __init__(self, builder: StageBuilder, names: Sequence[str], widths: Sequence[int]) -> None:
        """names: the layer's projections, with or without an adapter. widths: their outputs on this rank."""
        lora = builder.architecture.lora
        assert lora is not None
        self._scale, self._probability, self._dropout = lora.alpha / lora.rank, lora.dropout, builder.kernels.dropout
        self._adapters = []
        for index, name in enumerate(names):
            if f"{name}.lora_a" in builder.specs:
                down, up = (builder.param(f"{name}.lora_{half}") for half in "ab")
                outputs, site = slice(sum(widths[:index]), sum(widths[: index + 1])), site_key(f"{name}.lora")
                self._adapters.append(
                    _Adapter(down.parameter, up.parameter, outputs, site, down.slots[0].box.offset[1])
                )

    def add(self, x: Tensor, y: Tensor, context: ForwardContext) -> Tensor:
        """Add the terms for x: [tokens, in] to y: [tokens, out], in place."""
        adapters = self._adapters
        if self._probability and context.training:
            dropped = (
                self._dropout(x, self._probability, context.batch.dropout_keys, a.site, a.first_input) for a in adapters
            )
            low = torch.cat([F.linear(own, adapter.down) for own, adapter in zip(dropped, adapters)], dim=1)
        else:
            low = F.linear(x, torch.cat([adapter.down for adapter in adapters]))
        return _AddLowRank.apply(y, low, self._scale, [a.outputs for a in adapters], *(a.up for a in adapters))

    def merge_into(self, weight: Tensor) -> None:
        """Add the terms to their rows of weight: [out, in]."""
        for adapter in self._adapters:
            weight[adapter.outputs].addmm_(adapter.up, adapter.down, alpha=self._scale)
