"""Attention over the paged cache without a kernel for it: a few rows' blocks at a time are copied side by side."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from anyshard.inference.attend import attend, attend_to_latents
from anyshard.inference.blocks import blocks_for
from anyshard.kernels.paging import BLOCK
from anyshard.model.context import HeadLayout

# Rows attend together, padded to the longest. One more call costs about as much as reading this many positions.
_CALL_COST = {"cpu": 200, "cuda": 32768}
# On a CPU the copy should still be in the processor's cache when attention reads it.
_MOST_GATHERED = {"cpu": 2048, "cuda": 2**18}
_MOST_QUERIES_WITH_BIAS = 256


class _Call(NamedTuple):
    """Queries that attend at once: as many from each of `rows`, to the positions before `stop`."""

    tokens: slice
    rows: slice
    earliest: int
    stop: int


class _Reading(NamedTuple):
    tokens: slice
    blocks: Tensor
    """[rows, blocks]"""
    positions: slice
    """Counted from the first of those blocks."""
    bias: Tensor | None

    def of(self, stored: Tensor) -> Tensor:
        """[slots, kv heads, d] -> [rows, kv heads, positions, d]."""
        blocks = stored.view(len(stored) // BLOCK, -1).index_select(0, self.blocks.view(-1))
        return blocks.view(len(self.blocks), -1, *stored.shape[1:])[:, self.positions].transpose(1, 2)


class GatheringReader:
    def __init__(self, spans: Sequence[range], table: Tensor, positions: Tensor) -> None:
        """table: [rows, blocks]. positions: [tokens], the last one of each row, then all others, row by row."""
        self._table, self._positions, kind = table, positions, "cpu" if table.is_cpu else "cuda"
        self._calls = list(_runs([span.stop for span in spans], _CALL_COST[kind], _MOST_GATHERED[kind]))
        first = len(spans)
        for row, span in enumerate(spans):
            if len(span) > 1:
                tokens = slice(first, first + len(span) - 1)
                self._calls.append(_Call(tokens, slice(row, row + 1), span.start, span.stop - 1))
                first = tokens.stop
        self._kept: dict[tuple[int | None, int], _Reading] = {}

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, layout: HeadLayout) -> Tensor:
        readings = self._readings(layout, keys)
        mixed = [attend(query[r.tokens], r.of(keys), r.of(values), r.bias, layout) for r in readings]
        return mixed[0] if len(mixed) == 1 else torch.cat(mixed)

    def attend_to_latents(self, query: Tensor, latents: Tensor, up: Tensor, layout: HeadLayout) -> Tensor:
        readings = self._readings(layout, latents)
        mixed = [attend_to_latents(query[r.tokens], r.of(latents), up, r.bias, layout) for r in readings]
        return mixed[0] if len(mixed) == 1 else torch.cat(mixed)

    def _readings(self, layout: HeadLayout, keys: Tensor) -> Iterator[_Reading]:
        """Small biases serve all layers. A long prompt's is made for some queries at a time, and is not kept."""
        for index, call in enumerate(self._calls):
            count, one_row = call.tokens.stop - call.tokens.start, call.rows.stop - call.rows.start == 1
            if one_row and count > _MOST_QUERIES_WITH_BIAS and _needs_bias(call, layout):
                for done in range(0, count, _MOST_QUERIES_WITH_BIAS):
                    size = min(_MOST_QUERIES_WITH_BIAS, count - done)
                    first, earliest = call.tokens.start + done, call.earliest + done
                    part = _Call(slice(first, first + size), call.rows, earliest, earliest + size)
                    yield self._reading(part, layout, keys)
                continue
            if (layout.window, index) not in self._kept:
                self._kept[layout.window, index] = self._reading(call, layout, keys)
            yield self._kept[layout.window, index]

    def _reading(self, call: _Call, layout: HeadLayout, keys: Tensor) -> _Reading:
        start = max(0, call.earliest + 1 - layout.window) if layout.window else 0
        blocks = self._table[call.rows, start // BLOCK : blocks_for(call.stop)].contiguous()
        bias = self._bias(call, start, layout, keys) if _needs_bias(call, layout) else None
        return _Reading(call.tokens, blocks, slice(start % BLOCK, start % BLOCK + call.stop - start), bias)

    def _bias(self, call: _Call, start: int, layout: HeadLayout, keys: Tensor) -> Tensor:
        """Return what is added to the scores of the positions from `start` on; see `attend`."""
        rows = call.rows.stop - call.rows.start
        back = self._positions[call.tokens].view(rows, 1, -1, 1) - torch.arange(start, call.stop, device=keys.device)
        hidden = (back < 0) | (back >= layout.window) if layout.window else back < 0
        bias = torch.zeros_like(back) if layout.slopes is None else layout.slopes[:, None, None] * -back
        bias = bias.to(keys.dtype).masked_fill(hidden, -torch.inf)
        by_kv_head = layout.slopes is not None and bias.shape[2] == 1
        return bias.view(rows, keys.shape[1], -1, bias.shape[3]) if by_kv_head else bias


def _needs_bias(call: _Call, layout: HeadLayout) -> bool:
    one_row = call.rows.stop - call.rows.start == 1
    triangle = one_row and call.earliest == 0 and call.stop <= (layout.window or call.stop)
    triangle = triangle and not layout.needs_scores
    return layout.slopes is not None or not (triangle or call.earliest + 1 == call.stop)


def _runs(lengths: Sequence[int], call_cost: int, most: int) -> Iterator[_Call]:
    """Cut the rows into runs of at most `most` positions, also wherever padding would cost more than a call."""
    first, longest = 0, lengths[0]
    for row, length in enumerate([*lengths[1:], None], 1):
        count = row - first
        if length is not None:
            padding = max(longest - length, (length - longest) * count)
            if padding <= call_cost and (count + 1) * max(longest, length) <= most:
                longest = max(longest, length)
                continue
        yield _Call(slice(first, row), slice(first, row), min(lengths[first:row]) - 1, longest)
        first, longest = row, length or 0
