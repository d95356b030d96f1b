"""The model's input: token embeddings split by vocabulary, with positions and token types."""

from typing import Any

import torch
from torch import Tensor, nn

from anyshard.data.microbatch import MicroBatch
from anyshard.kernels.hashing import site_key
from anyshard.layout.tensors import EMBEDDING
from anyshard.model.norm import optional_norm
from anyshard.model.placement import Placement
from anyshard.state.shard import Shard


class _LookUp(torch.autograd.Function):
    """Adds to just the rows that were used, where autograd would build a gradient as large as the table."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, ids: Tensor, shard: Shard) -> Tensor:
        rows = ids - shard.slots[0].box.offset[0]
        inside = rows.clamp(0, len(table) - 1)
        ctx.shard = shard
        ctx.save_for_backward(inside, elsewhere := (rows != inside)[:, None])
        return table.index_select(0, inside).masked_fill_(elsewhere, 0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        inside, elsewhere = ctx.saved_tensors
        ctx.shard.zeroed_gradient().index_add_(0, inside, gradient.float().masked_fill(elsewhere, 0))
        ctx.shard.gradient_added()
        return None, None, None


def _look_up(shard: Shard, ids: Tensor) -> Tensor:
    """ids: [tokens] -> [tokens, h], zero for the ids that other ranks hold."""
    return _LookUp.apply(shard.parameter, ids, shard)


class Embedding(nn.Module):
    def __init__(self, placement: Placement) -> None:
        super().__init__()
        first_shard, self._tp = len(placement.shards), placement.tp
        self._words = placement.shard([EMBEDDING])
        self._new_words = placement.token_rows(self._words)
        self._positions = placement.optional(["position_embedding.weight"], partial=self._tp.sequence_parallel)
        self._types = placement.optional(["token_type_embedding.weight"], partial=self._tp.sequence_parallel)
        self.norm = optional_norm(placement, "embedding_norm")
        self.shards = placement.shards[first_shard:]
        self._probability, self._dropout = placement.architecture.embedding_dropout, placement.kernels.dropout

    def forward(self, batch: MicroBatch, adapters: bool = True) -> Tensor:
        """-> [own tokens, h]."""
        own = self._tp.own_tokens(len(batch.tokens))
        x = _look_up(self._words, batch.tokens)
        if self._new_words and adapters:
            x = x + _look_up(self._new_words.shard, self._new_words.places_of(batch.tokens))
        x = self._tp.leave(x)
        if self._types:
            x = x + _look_up(self._types, batch.extras.get("token_types", torch.zeros_like(batch.tokens))[own])
        if self._positions:
            x = x + _look_up(self._positions, batch.positions[own])
        if self.norm:
            x = self.norm(x)
        if self._probability and self.training:
            x = self._dropout(x, self._probability, batch.dropout_keys[own], site_key("embedding"), 0)
        return x
