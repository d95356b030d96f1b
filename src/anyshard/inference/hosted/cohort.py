"""Decoding with the class's own cache, whatever it holds. No row can join it, so a batch starts and ends together."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic

import torch
from torch import Tensor

from anyshard.inference.hosted.feeds import Feed, Limits, R
from anyshard.model.hosted.sections import Sections, StagePass

_CACHES = ("cache", "past_key_values", "cache_params", "state")
"""What classes call it, in their result and among their arguments."""
_PASSES_OF_PROMPTS = 8
"""A batch's prompts go through together, and may have the tokens of this many ordinary passes."""


@dataclass(frozen=True)
class Calling:
    """How the class is called."""

    attention: str
    padded: bool
    """Whether prompts of different lengths share a batch, with masked padding before them."""
    positions: bool
    """Whether it is given `position_ids`."""
    alone: bool = False
    """Whether each row is a batch of its own."""


class Cohort(Generic[R]):
    """Finished rows stay in the batch until all have finished."""

    def __init__(self, limits: Limits, calling: Calling) -> None:
        self._limits, self._calling = limits, calling
        self.rows: list[R] = []
        self._cache: dict[str, Any] = {}
        self._mask = torch.empty(0, 0)
        """[rows, positions so far]: 0 for padding."""

    def next_feed(self, waiting: deque[R]) -> Feed[R] | None:
        live = [row for row in self.rows if not row.finished]
        if live and not self._limits.just_grew_long(live[0]):
            tokens = torch.tensor([row.tokens[-1:] for row in self.rows])
            self._mask = torch.cat([self._mask, torch.ones_like(tokens)], dim=1)
            return self._feed(tokens)
        self.rows, self._cache = live or self._admit(waiting), {}
        if not self.rows:
            return None
        longest = max(len(row.tokens) for row in self.rows)
        padding = [longest - len(row.tokens) for row in self.rows]
        self._mask = (torch.arange(longest) >= torch.tensor(padding)[:, None]).long()
        return self._feed(torch.tensor([[row.tokens[0]] * n + list(row.tokens) for row, n in zip(self.rows, padding)]))

    def _admit(self, waiting: deque[R]) -> list[R]:
        """Take the row that has waited longest, and those that fit with it."""
        rows, others = list[R](), list[R]()
        while waiting and len(rows) < self._limits.rows:
            row = waiting.popleft()
            (rows if not rows or self._go_together([*rows, row]) else others).append(row)
        waiting.extendleft(reversed(others))
        return rows

    def _go_together(self, rows: Sequence[R]) -> bool:
        limits, lengths = self._limits, [len(row.tokens) for row in rows]
        final = max(lengths) + max(row.final_length - len(row.tokens) for row in rows)
        return (
            not self._calling.alone
            and (self._calling.padded or len(set(lengths)) == 1)
            and final <= limits.context
            and len(rows) * final <= limits.cached_tokens
            and len(rows) * max(lengths) <= _PASSES_OF_PROMPTS * limits.prompt_tokens
        )

    def _feed(self, tokens: Tensor) -> Feed[R]:
        """tokens: [rows, length]."""
        inputs, (rows, length) = {"input_ids": tokens}, tokens.shape
        if self._calling.padded:
            inputs["attention_mask"] = self._mask
        if self._calling.positions:
            inputs["position_ids"] = (self._mask.cumsum(dim=1) - 1).clamp(min=0)[:, -length:]
        inputs = {name: tensor.to(self._limits.device) for name, tensor in inputs.items()}
        live = [at for at, row in enumerate(self.rows) if not row.finished]
        places = [(at + 1) * length - 1 for at in live]
        return Feed(partial(self._run, inputs), (rows, length), [self.rows[at] for at in live], places)

    def _run(self, inputs: Mapping[str, Tensor], sections: Sections, incoming: Tensor | None) -> Tensor:
        skeleton, whole = sections.runner.skeleton, _WholePass(sections, None, incoming)
        skeleton.use(attention=self._calling.attention)
        try:
            result: Any = whole.run({**inputs, **self._cache, "use_cache": True})
        finally:
            skeleton.use(attention=sections.manner.attention)
        self._cache = {name: value for name, value in result.items() if name in _CACHES}
        return whole.hidden


class _WholePass(StagePass):
    """Lets the class return, since its cache comes with its result."""

    hidden: Tensor

    def head(self, hidden: Tensor) -> Tensor:
        self.hidden = hidden
        return hidden.new_zeros(len(hidden), 1, self.sections.trace.logits.rows)
