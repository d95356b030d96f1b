"""A running batch for a class that has anyshard's attention and no other state: the cache sits behind that function.

The class gets one packed row with its positions, as in training, and knows nothing of the cache.
"""

import itertools
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshard.inference.hosted.feeds import Feed, Limits, R, rows_of
from anyshard.model.hosted.rows import Rows
from anyshard.model.hosted.runner import Site
from anyshard.model.hosted.sections import Sections, StagePass

_LEAST_POSITIONS = 64


class SlotCache:
    """Keys and values for each call of attention: [slots, key-value heads, positions, d]. It grows as it is used."""

    def __init__(self) -> None:
        self._tensors: dict[tuple[Site, int], Tensor] = {}
        self._needed, self._allotted = (0, 0), (0, 0)

    def reserve(self, slots: int, positions: int, most_positions: int) -> None:
        self._needed = slots, positions
        self._allotted = slots, min(most_positions, max(_LEAST_POSITIONS, positions + positions // 2))

    def of(self, site: Site, index: int, like: Tensor) -> Tensor:
        """index: 0 for keys, 1 for values. like: [1, key-value heads, tokens, d]."""
        old = self._tensors.get((site, index))
        if old is None or len(old) < self._needed[0] or old.shape[2] < self._needed[1]:
            slots, positions = self._allotted
            new = self._tensors[site, index] = like.new_zeros(slots, like.shape[1], positions, like.shape[3])
            if old is not None:
                new[: len(old), :, : old.shape[2]] = old[:slots, :, :positions]
        return self._tensors[site, index]

    def move(self, source: int, target: int, length: int) -> None:
        for tensor in self._tensors.values():
            tensor[target, :, :length] = tensor[source, :, :length]


class RunningBatch(Generic[R]):
    """A pass takes either new prompts or the last token of every row. Slot i of the cache belongs to `rows[i]`."""

    def __init__(self, limits: Limits) -> None:
        self._limits, self._cache = limits, SlotCache()
        self.rows: list[R] = []

    def next_feed(self, waiting: deque[R]) -> Feed[R] | None:
        self._drop_finished()
        fresh = self._admit(waiting)
        if not self.rows:
            self._cache = SlotCache()
            return None
        longest, final = max(len(row.tokens) for row in self.rows), max(row.final_length for row in self.rows)
        self._cache.reserve(len(self.rows), longest, final)
        # A row that has just grown long has the keys of a short sequence.
        fresh |= {slot for slot, row in enumerate(self.rows) if self._limits.just_grew_long(row)}
        return self._prompts(sorted(fresh)) if fresh else self._last_tokens()

    def _drop_finished(self) -> None:
        for slot in reversed(range(len(self.rows))):
            if self.rows[slot].finished:
                last = self.rows.pop()
                if slot < len(self.rows):
                    self.rows[slot] = last
                    self._cache.move(len(self.rows), slot, len(last.tokens) - 1)

    def _admit(self, waiting: deque[R]) -> set[int]:
        """Return the slots of the rows that it has taken."""
        first, prompts = len(self.rows), set[tuple[int, ...]]()
        while waiting and self._limits.fits([*self.rows, waiting[0]], self._limits.cached_tokens):
            prompts.add(tuple(waiting[0].tokens))
            if len(prompts) > 1 and sum(map(len, prompts)) > self._limits.prompt_tokens:
                break
            self.rows.append(waiting.popleft())
        return set(range(first, len(self.rows)))

    def _prompts(self, slots: Sequence[int]) -> Feed[R]:
        """Equal prompts, such as the samples of one, are computed once."""
        prompts = [tuple(self.rows[slot].tokens) for slot in slots]
        distinct = list(dict.fromkeys(prompts))
        stops = dict(zip(distinct, itertools.accumulate(map(len, distinct))))
        spans = {slot: slice(stops[prompt] - len(prompt), stops[prompt]) for slot, prompt in zip(slots, prompts)}
        rows = rows_of(distinct, [0] * len(distinct), True, self._limits.device)

        def run(sections: Sections, hidden: Tensor | None) -> Tensor:
            return _PromptPass(sections, rows, hidden, self._cache, spans).run(rows.inputs())

        return Feed(run, rows.shape, [self.rows[slot] for slot in slots], [stops[prompt] - 1 for prompt in prompts])

    def _last_tokens(self) -> Feed[R]:
        positions = [len(row.tokens) - 1 for row in self.rows]
        rows = rows_of([row.tokens[-1:] for row in self.rows], positions, True, self._limits.device)

        def run(sections: Sections, hidden: Tensor | None) -> Tensor:
            return _TokenPass(sections, rows, hidden, self._cache, positions).run(rows.inputs())

        return Feed(run, rows.shape, tuple(self.rows), range(len(self.rows)))


class _PromptPass(StagePass):
    def __init__(
        self, sections: Sections, rows: Rows, incoming: Tensor | None, cache: SlotCache, spans: Mapping[int, slice]
    ) -> None:
        """spans: for each slot to fill, its tokens in the row."""
        super().__init__(sections, rows, incoming)
        self._cache, self._spans = cache, spans

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: Mapping[str, Any]) -> Tensor:
        site = self.site("cache")
        for index, new in enumerate((key, value)):
            kept = self._cache.of(site, index, new)
            for slot, span in self._spans.items():
                kept[slot, :, : span.stop - span.start] = new[0, :, span]
        return super().attend(query, key, value, mask, options)


class _TokenPass(StagePass):
    def __init__(
        self, sections: Sections, rows: Rows, incoming: Tensor | None, cache: SlotCache, positions: Sequence[int]
    ) -> None:
        super().__init__(sections, rows, incoming)
        self._cache, self._at, self._span = cache, rows.batch.positions, range(min(positions), max(positions) + 1)
        self._slots = torch.arange(len(positions), device=self._at.device)
        self._masks: dict[int | None, Tensor] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: Mapping[str, Any]) -> Tensor:
        site = self.site("cache")
        window = self.sections.manner.calls[site].reach.window
        start, stop = max(0, self._span.start - window + 1) if window else 0, self._span.stop
        if window not in self._masks:
            back = self._at[:, None, None, None] - torch.arange(start, stop, device=self._at.device)
            self._masks[window] = (back >= 0) & (back < (window or stop))
        past = []
        for index, new in enumerate((key, value)):
            kept = self._cache.of(site, index, new)
            kept[self._slots, :, self._at] = new[0].transpose(0, 1)
            past.append(kept[: len(self._slots), :, start:stop].to(query.dtype))
        grouped = query[0].transpose(0, 1).unflatten(1, (key.shape[1], -1))
        return _attend_to_past(grouped, past[0], past[1], self._masks[window], options.get).flatten(1, 2)[None]


def _attend_to_past(query: Tensor, key: Tensor, value: Tensor, seen: Tensor, option: Callable[[str], Any]) -> Tensor:
    """query: [slots, key-value heads, group, d], key and value: [slots, key-value heads, positions, d] -> as query.

    seen: [slots, 1, 1, positions].
    """
    scale, cap, sinks = option("scaling") or query.shape[-1] ** -0.5, option("softcap"), option("s_aux")
    if not cap and sinks is None:
        return F.scaled_dot_product_attention(query, key, value, seen, scale=scale)
    scores = (query @ key.mT).float() * scale
    scores = ((scores / cap).tanh() * cap if cap else scores).masked_fill(~seen, -torch.inf)
    log_total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        log_total = log_total.logaddexp(sinks.float().view(*query.shape[1:3], 1))
    return (scores - log_total).exp().to(value.dtype) @ value
