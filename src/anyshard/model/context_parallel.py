"""Context parallelism: a rank works on consecutive tokens of each micro-batch, and trades them for heads to attend.

Ranks take equal parts of the heads as far as the numbers divide. Those with the same heads take strips of the queries.
"""

import dataclasses
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from anyshard.comm.collectives import summed
from anyshard.comm.group import Group
from anyshard.comm.trade import Trade, traded
from anyshard.data.microbatch import MicroBatch
from anyshard.kernels.interface import AttentionKernel
from anyshard.kernels.mask import AttentionMask, Strip
from anyshard.kernels.strips import balanced_strips
from anyshard.layout.boxes import Box
from anyshard.model.context import HeadLayout
from anyshard.model.recompute import freed_until_backward


class TokenShare:
    """This rank's tokens of one micro-batch: all of them without context parallelism."""

    def __init__(self, group: Group, whole: MicroBatch) -> None:
        self.group, self.whole, self.batch = group, whole, whole
        self._spans = group.spans(len(whole.tokens))
        self._span = self._spans[group.rank]
        self._strips: dict[tuple[int | None, int], list[Strip]] = {}
        if group.size > 1:
            # A rank that is left without a token takes one that counts for nothing, so that no tensor is empty.
            self.batch = dataclasses.replace(whole.part(self._span or range(1)), filler=whole.filler or not self._span)

    @property
    def scored(self) -> slice:
        """Which of the micro-batch's scored tokens are this rank's."""
        if self.group.size == 1:
            return slice(None)
        return slice(*self.whole.scored_on_host.searchsorted([self._span.start, self._span.stop]).tolist())

    def scored_rows(self, hidden: Tensor) -> Tensor:
        """[own tokens, h] -> [own scored, h]."""
        scored = self.whole.scored[self.scored]
        return hidden.index_select(0, scored - self._span.start if self._span.start else scored)

    def own(self, values: Tensor) -> Tensor:
        """[tokens, ...] -> [own tokens, ...]."""
        span = self._span or range(1)
        return values[span.start : span.stop]

    def rows_before_scored(self, hidden: Tensor, distance: int) -> tuple[Tensor, slice]:
        """Return the rows of hidden: [own tokens, h] that lie `distance` before a scored token, and which those are."""
        start, stop = self._span.start + distance, self._span.stop + distance
        scored = slice(*self.whole.scored_on_host.searchsorted([start, stop]).tolist())
        return hidden.index_select(0, self.whole.scored[scored] - start), scored

    def join_scored(self, values: Tensor) -> Tensor:
        """[own scored] -> [scored], on every rank."""
        if self.group.size == 1:
            return values
        before, after = self.scored.start, len(self.whole.scored) - self.scored.stop
        return summed(self.group, torch.nn.functional.pad(values, (before, after)))

    def read(self, hidden: Tensor, at: Tensor, head: Callable[[Tensor], Tensor]) -> Tensor:
        """Return on every rank what `head` makes of the rows at: [n] of the whole hidden state: [n, outputs]."""
        if self.group.size == 1:
            return head(hidden.index_select(0, at))
        elsewhere = (at < self._span.start) | (at >= self._span.stop)
        rows = hidden.index_select(0, (at - self._span.start).masked_fill(elsewhere, 0))
        return summed(self.group, head(rows).masked_fill(elsewhere[:, None], 0))

    def attend(
        self, kernel: AttentionKernel, query: Tensor, key: Tensor, value: Tensor, mask: AttentionMask, heads: HeadLayout
    ) -> Tensor:
        """query: [own tokens, heads, d], key and value: [own tokens, kv heads, d] -> like query."""
        if self.group.size == 1:
            return kernel(query, key, value, mask)
        strips = self._strips_of(mask, self.group.size // len(heads.parts))
        # A rank without a query still takes part in every exchange of the backward pass, so it repeats another's.
        spare = next(strip for strip in strips if strip.queries)
        given = [strip if strip.queries else spare for strip in strips]
        query_parts, key_parts = zip(*heads.parts)
        of_queries = self._trade(query, [strip.queries for strip in given], query_parts)
        of_keys = self._trade(key, [strip.keys for strip in given], key_parts)
        of_results = self._trade(query, [strip.queries for strip in strips], query_parts).reversed()
        own, index = len(self._span), self.group.rank // len(heads.parts)
        query, key, value = query[:own], key[:own], value[:own]
        queries, keys, values = traded(self.group, [of_queries, of_keys, of_keys], query, key, value)
        mixed = kernel(queries, keys, values, mask._replace(strip=given[index]) if len(strips) > 1 else mask)
        if len(strips) > 1:
            # Kept for every layer, a strip's keys would grow with the whole row, and not with this rank's share.
            again = partial(traded, self.group, [of_keys, of_keys])
            mixed = freed_until_backward(mixed, [keys, values], again, key.contiguous(), value.contiguous())
        (result,) = traded(self.group, [of_results], mixed[: len(strips[index].queries)])
        return result if own else torch.nn.functional.pad(result, (0, 0, 0, 0, 0, 1))

    def _strips_of(self, mask: AttentionMask, count: int) -> list[Strip]:
        if count == 1:
            return [Strip(mask.queries, mask.keys, range(len(mask.packing.bounds) - 1))]
        if (mask.window, count) not in self._strips:
            self._strips[mask.window, count] = balanced_strips(mask, count)
        return self._strips[mask.window, count]

    def _trade(self, like: Tensor, strips: list[range], parts: tuple[range, ...]) -> Trade:
        held = [_box(span, range(like.shape[1])) for span in self._spans]
        return Trade(held, [_box(tokens, heads) for tokens in strips for heads in parts])


def _box(tokens: range, heads: range) -> Box:
    return Box((tokens.start, heads.start), (len(tokens), len(heads)))
