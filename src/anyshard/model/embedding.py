"""The model's input: token embeddings split by vocabulary, with positions and token types."""

from typing import Any

import torch
from torch import Tensor, nn

from anyshard.data.microbatch import MicroBatch
from anyshard.kernels.hashing import site_key
from anyshard.model.builder import StageBuilder
from anyshard.model.norm import optional_norm
from anyshard.model.tensors import EMBEDDING
from anyshard.model.token_rows import token_rows
from anyshard.state.param import Param


class _LookUp(torch.autograd.Function):
    """Adds to just the rows that were used, where autograd would build a gradient as large as the table."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, ids: Tensor, param: Param) -> Tensor:
        rows = ids - param.slots[0].box.offset[0]
        inside = rows.clamp(0, len(table) - 1)
        ctx.param = param
        ctx.save_for_backward(inside, elsewhere := (rows != inside)[:, None])
        return table.index_select(0, inside).masked_fill_(elsewhere, 0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        inside, elsewhere = ctx.saved_tensors
        ctx.param.zeroed_gradient().index_add_(0, inside, gradient.float().masked_fill(elsewhere, 0))
        ctx.param.gradient_added()
        return None, None, None


def _look_up(param: Param, ids: Tensor) -> Tensor:
    """ids: [tokens] -> [tokens, h], zero for the ids that other ranks hold."""
    return _LookUp.apply(param.parameter, ids, param)


class Words:
    """The table of tokens."""

    def __init__(self, builder: StageBuilder) -> None:
        self._table, self._tp = builder.param(EMBEDDING), builder.tp
        self._new_words = token_rows(builder, self._table)
        # Gemma was trained with its scale rounded to the precision of its weights.
        scale = torch.tensor(builder.architecture.embedding_scale, device="cpu")
        self._scales = {dtype: float(scale.to(dtype)) for dtype in (torch.float32, torch.bfloat16, torch.float16)}

    def of(self, ids: Tensor, adapters: bool) -> Tensor:
        """ids: [tokens, ...] -> [own tokens, ..., h]."""
        x = _look_up(self._table, ids.flatten())
        if self._new_words and adapters:
            x = x + _look_up(self._new_words.param, self._new_words.places_of(ids.flatten()))
        x = self._tp.reduce_from_region(x.unflatten(0, ids.shape) if ids.ndim > 1 else x)
        return x if self._scales[x.dtype] == 1 else x * self._scales[x.dtype]


class Embedding(nn.Module):
    def __init__(self, builder: StageBuilder) -> None:
        super().__init__()
        self.unit, self._tp = builder.begin_unit(), builder.tp
        self.unit.read_in_backward = False
        self._words = Words(builder)
        self._positions = builder.optional("position_embedding.weight")
        self._types = builder.optional("token_type_embedding.weight")
        self.norm = optional_norm(builder, "embedding_norm")
        self._norm_first = builder.architecture.norm_before_positions
        self._probability, self._dropout = builder.architecture.embedding_dropout, builder.kernels.dropout

    def forward(self, batch: MicroBatch, adapters: bool = True) -> Tensor:
        """-> [own tokens, h]."""
        self.unit.gather()
        own = self._tp.own_tokens(len(batch.tokens))
        x = self._words.of(batch.tokens, adapters)
        if self.norm and self._norm_first:
            x = self.norm(x)
        if self._types:
            x = x + _look_up(self._types, batch.extras.get("token_types", torch.zeros_like(batch.tokens))[own])
        if self._positions:
            x = x + _look_up(self._positions, batch.positions[own])
        if self.norm and not self._norm_first:
            x = self.norm(x)
        if self._probability and self.training:
            x = self._dropout(x, self._probability, batch.dropout_keys[own], site_key("embedding"), 0)
        self.unit.ends_with(x)
        return x
