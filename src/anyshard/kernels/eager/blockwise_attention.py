"""Attention from plain batched products, a block of queries at a time, with dropout that no layout changes.

Like a flash kernel it skips hidden keys and keeps no scores: the backward pass computes them again.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyshard.data.microbatch import Segments
from anyshard.kernels.eager.products import fast_products
from anyshard.kernels.hashing import dropout_factors
from anyshard.kernels.mask import AttentionMask, Tree, evenly_shared
from anyshard.kernels.sinks import softmax_with_sinks
from anyshard.kernels.soft_cap import cap_in_place


@dataclass(frozen=True)
class RunMask:
    """The part of a mask that concerns a run of segments of one shape."""

    mask: AttentionMask
    number: int
    length: int
    prefix: int
    tokens: slice
    queries: range
    """The places in each segment whose queries are given: all, but in a segment that a strip's edge cuts."""
    row_keys: Tensor | None
    """[segments, queries, heads], for dropout."""

    @classmethod
    def split(cls, mask: AttentionMask) -> list["RunMask"]:
        runs, row_keys = [], mask.dropout.row_keys() if mask.dropout else None
        for start, (number, length, prefix), queries in _runs_within(mask.packing.segments, mask.queries):
            tokens, own_keys = slice(start, start + number * length), None
            if row_keys is not None:
                own_keys = row_keys[tokens].view(number, length, -1)[:, queries.start : queries.stop]
            runs.append(cls(mask, number, length, prefix if mask.causal else length, tokens, queries, own_keys))
        return runs

    @property
    def keys(self) -> range:
        """The places in each segment whose keys are given."""
        return self.visible_keys(self.queries)

    @property
    def is_causal(self) -> bool:
        return self.prefix < self.length

    @property
    def needs_bias(self) -> bool:
        """Whether attention is neither plainly causal nor plainly unrestricted."""
        windowed = self.mask.window is not None and self.mask.window < self.length
        has_prefix = self.is_causal and self.prefix > 1
        return windowed or has_prefix or self.mask.slopes is not None or self.mask.packing.tree is not None

    def visible_keys(self, queries: range) -> range:
        """Return the keys that any of the queries sees."""
        window = None if self.mask.packing.tree else self.mask.window
        return range(max(0, queries.start - window + 1) if window else 0, max(queries.stop, self.prefix))

    def score_bias(self, queries: range, keys: range, like: Tensor) -> Tensor:
        """-> [segments or 1, heads or 1, queries, keys], -inf where a key is hidden."""
        i = torch.arange(queries.start, queries.stop, device=like.device)[:, None]
        j = torch.arange(keys.start, keys.stop, device=like.device)
        back = (i - j)[None, None]
        hidden = (back < 0) & (j >= self.prefix)
        if self.mask.packing.tree:
            depths, seen_until = self._own_part(self.mask.packing.tree)
            back = depths[..., queries.start : queries.stop].mT - depths[..., keys.start : keys.stop]
            hidden = hidden | (i >= seen_until[..., keys.start : keys.stop])
        if self.mask.window:
            hidden |= back >= self.mask.window
        bias = torch.zeros_like(back) if self.mask.slopes is None else self.mask.slopes[:, None, None] * -back
        return bias.to(like.dtype).masked_fill(hidden, -torch.inf)

    def _own_part(self, tree: Tree) -> tuple[Tensor, Tensor]:
        """Return the tree's tensors as [segments, 1, 1, length], counting from each segment's start."""
        seen_until = tree.seen_until[self.tokens] - self.mask.packing.spans[self.tokens, 0]
        return tree.depths[self.tokens].view(self.number, 1, 1, -1), seen_until.view(self.number, 1, 1, -1)


def _runs_within(runs: Sequence[Segments], tokens: range) -> Iterator[tuple[int, Segments, range]]:
    """Yield runs of segments that `tokens` covers alike, each with its first token and the places that are covered."""
    stop = 0
    for run in runs:
        start, stop = stop, stop + run.number * run.length
        at, end = max(start, tokens.start), min(stop, tokens.stop)
        while at < end:
            skipped = (at - start) % run.length
            number = 1 if skipped else max((end - at) // run.length, 1)
            places = range(skipped, min(run.length, skipped + end - at))
            yield at - skipped, run._replace(number=number), places
            at += number * len(places)


def blockwise_attention(query: Tensor, key: Tensor, value: Tensor, run: RunMask) -> Tensor:
    """query: [segments, queries, heads, d], key and value: [segments, keys, kv heads, d]."""
    kv_heads = key.shape[2] if run.mask.kv_of_head is None else query.shape[2]
    return _Attention.apply(
        query, key, value, run.mask.sinks, _Blocks(run, kv_heads, run.mask.scale or query.shape[-1] ** -0.5)
    )


class _Block(NamedTuple):
    """Its tensors are matrices, as `_Blocks.matrices` makes them."""

    queries: range
    keys: range
    """Its rows of the given queries and keys."""
    query: Tensor
    key: Tensor
    weights: Tensor
    dropout_factors: Tensor | None
    cap_slopes: Tensor | None
    sink_weights: Tensor | None
    """[segments, kv heads, queries, heads per kv head]"""


@dataclass(frozen=True)
class _Blocks:
    run: RunMask
    kv_heads: int
    scale: float

    def grouped(self, x: Tensor, places: range) -> Tensor:
        """[segments, length, heads, ...] -> a view [segments, kv heads, places, heads per kv head, ...]."""
        return x[:, places.start : places.stop].unflatten(2, (self.kv_heads, -1)).transpose(1, 2)

    def matrices(self, x: Tensor, places: range) -> Tensor:
        """[segments, length, heads, ...] -> [segments x kv heads, places x heads per kv head, ...], contiguous."""
        return self.grouped(x, places).contiguous().flatten(2, 3).flatten(0, 1)

    def weights(self, query: Tensor, key: Tensor, sinks: Tensor | None) -> Iterator[_Block]:
        run = self.run
        # Smaller blocks skip more hidden keys; larger ones spend less on each call.
        size = min(max(2304 // (run.number * query.shape[2]), 64), 256) if query.is_cpu else 512
        triangle = None
        if run.is_causal and not run.needs_bias:
            triangle = query.new_full((size, size), -torch.inf).triu_(1)[:, None]
        for start in run.queries[::size]:
            queries = range(start, min(start + size, run.queries.stop))
            keys = run.visible_keys(queries)
            query_rows, key_rows = _counted_from(run.queries, queries), _counted_from(run.keys, keys)
            q, k = self.matrices(query, query_rows), self.matrices(key, key_rows)
            scores = torch.bmm(q * self.scale, k.mT)
            slopes = cap_in_place(scores, run.mask.cap) if run.mask.cap else None
            by_head = scores.view(run.number, self.kv_heads, len(queries), -1, len(keys))
            if triangle is not None:
                by_head[..., start:].add_(triangle[: len(queries), :, : len(queries)])
            elif run.needs_bias:
                bias = run.score_bias(queries, keys, scores)
                by_head.add_(bias.unflatten(1, (min(bias.shape[1], self.kv_heads), -1)).transpose(2, 3))
            factors = None
            if run.mask.dropout and run.row_keys is not None:
                factors = dropout_factors(self.matrices(run.row_keys, query_rows), keys, run.mask.dropout.probability)
            if sinks is None:
                weights, sunk = scores.softmax(dim=-1), None
            else:
                weights, sunk = softmax_with_sinks(by_head, sinks.view(self.kv_heads, 1, -1))
                weights = scores.copy_(weights.view(scores.shape))
            yield _Block(query_rows, key_rows, q, k, weights, factors, slopes, sunk)


def _counted_from(given: range, places: range) -> range:
    return range(places.start - given.start, places.stop - given.start)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, blocks: _Blocks) -> Tensor:
        ctx.save_for_backward(query, key, value, sinks)
        ctx.blocks, mixed = blocks, query.new_empty(*query.shape[:3], value.shape[3])
        key, value = (evenly_shared(x, blocks.run.mask.kv_of_head) for x in (key, value))
        with fast_products():
            for queries, keys, _, _, weights, factors, _, _ in blocks.weights(query, key, sinks):
                kept = weights if factors is None else weights.mul_(factors)
                out = blocks.grouped(mixed, queries)
                out.copy_(torch.bmm(kept, blocks.matrices(value, keys)).view(out.shape))
        return mixed

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (query, key, value, sinks), blocks = ctx.saved_tensors, ctx.blocks
        held_keys, held_values, scale = key.shape, value.shape, blocks.scale
        key, value = (evenly_shared(x, blocks.run.mask.kv_of_head) for x in (key, value))
        query_gradient = query.new_empty(query.shape)
        key_gradient, value_gradient = key.new_zeros(key.shape), value.new_zeros(value.shape)
        sink_gradient = torch.zeros_like(sinks) if ctx.needs_input_grad[3] else None
        with fast_products():
            for queries, keys, q, k, weights, factors, slopes, sunk in blocks.weights(query, key, sinks):
                upstream = blocks.matrices(gradient, queries)
                of_weights, kept = torch.bmm(upstream, blocks.matrices(value, keys).mT), weights
                if factors is not None:
                    of_weights, kept = of_weights.mul_(factors), factors.mul_(weights).to(weights.dtype)
                of_scores = torch._softmax_backward_data(of_weights, weights, -1, weights.dtype)
                if slopes is not None:
                    of_scores.mul_(slopes)
                if sink_gradient is not None:
                    deltas = of_weights.mul_(weights).sum(-1, dtype=torch.float32)
                    sink_gradient -= (deltas.view(sunk.shape) * sunk).sum((0, 2)).flatten()
                of_query, of_key = blocks.grouped(query_gradient, queries), blocks.grouped(key_gradient, keys)
                torch.mul(torch.bmm(of_scores, k).view(of_query.shape), scale, out=of_query)
                of_key.add_(torch.bmm(of_scores.mT, q).view(of_key.shape), alpha=scale)
                of_value = blocks.grouped(value_gradient, keys)
                of_value.add_(torch.bmm(kept.mT, upstream).view(of_value.shape))
        if (kv_of_head := blocks.run.mask.kv_of_head) is not None:
            key_gradient = key.new_zeros(held_keys).index_add_(2, kv_of_head, key_gradient)
            value_gradient = key.new_zeros(held_values).index_add_(2, kv_of_head, value_gradient)
        return query_gradient, key_gradient, value_gradient, sink_gradient, None
