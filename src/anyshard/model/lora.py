"""LoRA: which tensors it adds and freezes, and its low-rank terms for the projections of one linear layer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshard.config.architecture import Architecture
from anyshard.config.lora import Adapter
from anyshard.kernels.hashing import site_key
from anyshard.layout.specs import Dim, TensorSpec
from anyshard.model.builder import StageBuilder
from anyshard.model.context import ForwardContext


def frozen_under_lora(a: Architecture, specs: list[TensorSpec]) -> list[TensorSpec]:
    if not a.lora:
        return specs
    base = [spec if spec.name in a.lora.trained else replace(spec, trainable=False) for spec in specs]
    return [spec for spec in base if spec.role != "adapter"] + [spec for spec in specs if spec.role == "adapter"]


def base_bits(a: Architecture, weight: str) -> int | None:
    """Return the bits in which devices hold a projection of a block, if it is quantised."""
    return a.lora.base_bits if a.lora and weight not in a.lora.trained else None


def adapter_tensors(
    adapter: Adapter | None, outputs: tuple[Dim, ...], inputs: Dim, experts: tuple[Dim, ...] = ()
) -> list[TensorSpec]:
    """Return A: [rank, in], unless it is another projection's, and B: [out, rank]."""
    if adapter is None:
        return []
    rank = Dim(adapter.rank)
    down = TensorSpec(adapter.down, (*experts, rank, inputs), "adapter", "adapter", partial="always")
    up = TensorSpec(adapter.up, (*experts, *outputs, rank), "adapter", "zeros", partial="always")
    return [up] if adapter.down_of else [down, up]


class _Term(NamedTuple):
    low: slice
    """Its columns of the product with all the As."""
    outputs: slice
    scale: float


class _AddLowRank(torch.autograd.Function):
    """Adds into columns of the product, in place. Autograd would copy the product's whole gradient for each adapter."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, low: Tensor, terms: Sequence[_Term], *ups: Tensor) -> Tensor:
        for term, up in zip(terms, ups):
            y[:, term.outputs].addmm_(low[:, term.low], up.T, alpha=term.scale)
        ctx.mark_dirty(y)
        ctx.save_for_backward(low, *ups)
        ctx.terms = terms
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        low, *ups = ctx.saved_tensors
        of_low, of_ups = torch.zeros_like(low), []
        for term, up in zip(ctx.terms, ups):
            own = gradient[:, term.outputs]
            of_low[:, term.low].add_(own @ up, alpha=term.scale)
            of_ups.append(own.T @ (low[:, term.low] * term.scale))
        return gradient, of_low, None, *of_ups


class _Down(NamedTuple):
    matrix: Tensor
    site: int
    first_input: int


class Adapters:
    def __init__(self, builder: StageBuilder, names: Sequence[str], widths: Sequence[int]) -> None:
        """names: the layer's projections, with or without an adapter. widths: their outputs on this rank."""
        lora = builder.architecture.lora
        assert lora is not None
        self.probability, self._dropout = lora.dropout, builder.kernels.dropout
        self._downs, self._ups, self._terms = list[_Down](), list[Tensor](), list[_Term]()
        columns, rank = dict[str, slice](), 0
        for index, name in enumerate(names):
            if (adapter := lora.adapter(name, f"{name}.lora_b" in builder.specs)) is None:
                continue
            if adapter.down not in columns:
                down, site = builder.param(adapter.down), site_key(f"{adapter.down_of or name}.lora")
                self._downs.append(_Down(down.parameter, site, down.slots[0].box.offset[1]))
                columns[adapter.down], rank = slice(rank, rank + adapter.rank), rank + adapter.rank
            self._ups.append(builder.param(adapter.up).parameter)
            outputs = slice(sum(widths[:index]), sum(widths[: index + 1]))
            self._terms.append(_Term(columns[adapter.down], outputs, lora.scale(adapter)))

    def add(self, x: Tensor, y: Tensor, context: ForwardContext) -> Tensor:
        """Add the terms for x: [tokens, in] to y: [tokens, out], in place."""
        return self.add_dropped(x, y, context.batch.dropout_keys if self.probability and context.training else None)

    def add_dropped(self, x: Tensor, y: Tensor, keys: Tensor | None) -> Tensor:
        """keys: [tokens], for dropout; None for none."""
        # In a run of 16 bits, a class of transformers may keep some layers in float32.
        x, downs = x.to(y.dtype), [down.matrix.to(y.dtype) for down in self._downs]
        if keys is None:
            low = F.linear(x, torch.cat(downs))
        else:
            dropped = (self._dropout(x, self.probability, keys, down.site, down.first_input) for down in self._downs)
            low = torch.cat([F.linear(own, down) for own, down in zip(dropped, downs)], dim=1)
        return _AddLowRank.apply(y, low, self._terms, *(up.to(y.dtype) for up in self._ups))

    def merge_into(self, weight: Tensor) -> None:
        """Add the terms to their rows of weight: [out, in]."""
        downs = torch.cat([down.matrix for down in self._downs])
        for term, up in zip(self._terms, self._ups):
            weight[term.outputs].addmm_(up, downs[term.low], alpha=term.scale)
