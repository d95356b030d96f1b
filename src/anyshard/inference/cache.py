"""The key-value cache, and attention that reads it."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from anyshard.data.microbatch import MicroBatch
from anyshard.inference.attend import attend, attend_to_latents
from anyshard.inference.batching import Copy, DecodeStep
from anyshard.kernels.mask import evenly_shared
from anyshard.model.context import HeadLayout
from anyshard.model.positions import SEQUENCE_LENGTHS

# Rows attend together, padded to the longest. One more call costs about as much as reading this many positions.
_CALL_COST = {"cpu": 400, "cuda": 32768}
_GROWTH = 64
_MOST_QUERIES_WITH_BIAS = 256


class KeyValueCache:
    """For each layer [2, slots, kv heads, positions, d], grown as the rows do. Latents are [1, slots, 1, ...]."""

    def __init__(self, slots: int, most_positions: int) -> None:
        self._slots, self._most = slots, most_positions
        self._layers: dict[int, Tensor] = {}
        self.expansions: dict[int, Tensor] = {}
        """The matrix that expands each layer's latents. Adapters are merged into it once."""

    def of_layer(self, layer: int, key: Tensor, positions: int, parts: int = 2) -> Tensor:
        old = self._layers.get(layer)
        if old is None or old.shape[3] < positions:
            room = min(self._most, positions + max(_GROWTH, positions // 2))
            # Hidden positions get the weight 0, which a stray NaN would survive.
            self._layers[layer] = key.new_zeros((parts, self._slots, key.shape[1], room, key.shape[2]))
            if old is not None:
                self._layers[layer][:, :, :, : old.shape[3]] = old
        return self._layers[layer]


class _Call(NamedTuple):
    """Queries that attend at once: as many from each of `slots`, to the positions before `stop`."""

    tokens: slice
    slots: slice
    earliest: int
    stop: int


class CachedAttention:
    """The attention of one pass. Its tokens are the last one of each slot, then all others, slot by slot."""

    def __init__(self, cache: KeyValueCache, step: DecodeStep, device: torch.device) -> None:
        self._cache, self._step = cache, step
        places = [(slot, span[-1]) for slot, span in enumerate(step.spans)]
        self._calls = list(_runs([span.stop for span in step.spans], _CALL_COST.get(device.type, 0)))
        self._longest = max(call.stop for call in self._calls)
        for slot, span in enumerate(step.spans):
            if len(span) > 1:
                tokens = slice(len(places), len(places) + len(span) - 1)
                self._calls.append(_Call(tokens, slice(slot, slot + 1), span.start, span.stop - 1))
                places += [(slot, position) for position in span[:-1]]
        ids = [step.rows[slot].tokens[position] for slot, position in places]
        columns = [*zip(*places), ids, [len(step.rows[slot].tokens) for slot, _ in places]]
        self._slots, self._positions, tokens_fed, lengths = torch.tensor(columns).to(device, non_blocking=True)
        self.batch = _bare_batch(tokens_fed, self._positions, lengths)
        self._biases: dict[tuple[int | None, int], tuple[int, Tensor | None]] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, layout: HeadLayout) -> Tensor:
        """query: [tokens, heads, d], key and value: [tokens, kv heads, d] -> [tokens, heads, d]."""
        key, value = evenly_shared(key, layout.kv_of_head), evenly_shared(value, layout.kv_of_head)
        (keys, values), mixed = self._store(layout.layer, key, value), []
        for call, (start, bias) in self._calls_with_biases(layout, key):
            k, v = keys[call.slots, :, start : call.stop], values[call.slots, :, start : call.stop]
            mixed.append(attend(query[call.tokens], k, v, bias, layout))
        return mixed[0] if len(mixed) == 1 else torch.cat(mixed)

    def over_latents(self, query: Tensor, latents: Tensor, up: Callable[[], Tensor], layout: HeadLayout) -> Tensor:
        """See `LatentCache`."""
        if layout.layer not in self._cache.expansions:
            self._cache.expansions[layout.layer] = up()
        (stored,), expansion, mixed = self._store(layout.layer, latents), self._cache.expansions[layout.layer], []
        for call, (start, bias) in self._calls_with_biases(layout, latents):
            past = stored[call.slots, :, start : call.stop]
            mixed.append(attend_to_latents(query[call.tokens], past, expansion, bias, layout))
        return mixed[0] if len(mixed) == 1 else torch.cat(mixed)

    def _store(self, layer: int, *parts: Tensor) -> tuple[Tensor, ...]:
        """Add this pass's parts: [tokens, kv heads, d] to the cache, and return each one's: [slots, kv heads, ...]."""
        stored = self._cache.of_layer(layer, parts[0], self._longest, len(parts))
        _copy(stored, self._step.moves)
        held = stored.unbind()
        for whole, part in zip(held, parts):
            whole[self._slots, :, self._positions] = part
        _copy(stored, self._step.shares)
        return held

    def _calls_with_biases(self, layout: HeadLayout, key: Tensor) -> Iterator[tuple[_Call, tuple[int, Tensor | None]]]:
        """Small biases serve all layers. A long prompt's is made a block of queries at a time, and is not kept."""
        for index, call in enumerate(self._calls):
            count, one_row = call.tokens.stop - call.tokens.start, call.slots.stop - call.slots.start == 1
            if one_row and count > _MOST_QUERIES_WITH_BIAS and _needs_bias(call, layout):
                for done in range(0, count, _MOST_QUERIES_WITH_BIAS):
                    size = min(_MOST_QUERIES_WITH_BIAS, count - done)
                    first, earliest = call.tokens.start + done, call.earliest + done
                    block = _Call(slice(first, first + size), call.slots, earliest, earliest + size)
                    yield block, self._bias(block, layout, key)
                continue
            if (layout.window, index) not in self._biases:
                self._biases[layout.window, index] = self._bias(call, layout, key)
            yield call, self._biases[layout.window, index]

    def _bias(self, call: _Call, layout: HeadLayout, key: Tensor) -> tuple[int, Tensor | None]:
        """Return the first position that the call reads, and what is added to its scores; see `attend`."""
        start = max(0, call.earliest + 1 - layout.window) if layout.window else 0
        rows = call.slots.stop - call.slots.start
        if not _needs_bias(call, layout):
            return start, None
        back = self._positions[call.tokens].view(rows, 1, -1, 1) - torch.arange(start, call.stop, device=key.device)
        hidden = (back < 0) | (back >= layout.window) if layout.window else back < 0
        bias = torch.zeros_like(back) if layout.slopes is None else layout.slopes[:, None, None] * -back
        bias = bias.to(key.dtype).masked_fill(hidden, -torch.inf)
        by_kv_head = layout.slopes is not None and bias.shape[2] == 1
        return start, bias.view(rows, key.shape[1], -1, bias.shape[3]) if by_kv_head else bias


def _needs_bias(call: _Call, layout: HeadLayout) -> bool:
    one_row = call.slots.stop - call.slots.start == 1
    triangle = one_row and call.earliest == 0 and call.stop <= (layout.window or call.stop)
    triangle = triangle and not layout.needs_scores
    return layout.slopes is not None or not (triangle or call.earliest + 1 == call.stop)


def _runs(lengths: Sequence[int], call_cost: int) -> Iterator[_Call]:
    """Cut the slots into runs, ending one wherever the next row would add more padding than a call costs."""
    first, longest = 0, lengths[0]
    for slot, length in enumerate([*lengths, None]):
        if length is None or max(longest - length, (length - longest) * (slot - first)) > call_cost:
            yield _Call(slice(first, slot), slice(first, slot), min(lengths[first:slot]) - 1, longest)
            first, longest = slot, 0
        longest = max(longest, length or 0)


def _copy(stored: Tensor, copies: Sequence[Copy]) -> None:
    for source, target, length in copies:
        stored[:, target, :, :length] = stored[:, source, :, :length]


def _bare_batch(tokens: Tensor, positions: Tensor, lengths: Tensor) -> MicroBatch:
    """Return what a stage needs when it drops nothing, scores nothing and is handed its attention."""
    unused: tuple[str, ...] = ("segment_bounds", "segment_spans", "scored", "labels", "weights", "scored_rows")
    unused += ("first_tokens", "last_tokens")
    return MicroBatch(
        tokens=tokens, positions=positions, dropout_keys=torch.zeros_like(tokens, dtype=torch.int32), segments=(),
        extras={SEQUENCE_LENGTHS: lengths}, fields={}, rows_per_sample=(), real_tokens=len(tokens), weight_sum=0.0,
        filler=False, scored_on_host=np.zeros(0, np.int64), weights_on_host=np.zeros(0, np.float32), first_sample=0,
        **dict.fromkeys(unused, tokens[:0]),
    )  # fmt: skip
