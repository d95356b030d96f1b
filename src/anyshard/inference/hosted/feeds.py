"""What the ways of decoding with a class have in common, and the one that keeps no cache."""

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from anyshard.data.microbatch import collate
from anyshard.data.sample import Row, Sample
from anyshard.model.hosted.rows import Rows
from anyshard.model.hosted.sections import Sections, StagePass


class Growing(Protocol):
    """A request on its way."""

    @property
    def tokens(self) -> Sequence[int]:
        """The prompt, then what has been drawn."""

    @property
    def final_length(self) -> int: ...

    @property
    def finished(self) -> bool: ...


R = TypeVar("R", bound=Growing)


@dataclass
class Limits:
    device: torch.device
    rows: int
    cached_tokens: int
    """It follows the memory that is free."""
    prompt_tokens: int
    """Of one pass. A longer prompt has a pass to itself."""
    context: int
    longest_short: int | None = None
    """See `short_length`. A sequence that grows beyond it is computed again."""

    def fits(self, rows: Sequence[Growing], tokens: int) -> bool:
        """Whether the rows, at their final length, fit in that many tokens. One row always does."""
        longest = max(row.final_length for row in rows)
        return len(rows) == 1 or (len(rows) <= self.rows and len(rows) * longest <= tokens)

    def just_grew_long(self, row: Growing) -> bool:
        return len(row.tokens) - 1 == self.longest_short


@dataclass(frozen=True)
class Feed(Generic[R]):
    """One pass through the model."""

    run: Callable[[Sections, Tensor | None], Tensor]
    """Takes a stage and the hidden state of the one before. The last gives what the head reads: [rows, length, h]."""
    shape: tuple[int, int]
    drawing: Sequence[R]
    places: Sequence[int]
    """Of each drawing row's last token, in the rows end to end."""

    def last_states(self, hidden: Tensor) -> Tensor:
        """[rows, length, h] -> [drawing, h]."""
        return hidden.flatten(0, 1).index_select(0, torch.tensor(self.places, device=hidden.device))


class Batch(Protocol[R]):
    """Plain bookkeeping, which all ranks of a replica repeat alike, and this rank's part of a cache."""

    rows: list[R]

    def next_feed(self, waiting: deque[R]) -> Feed[R] | None:
        """Drop the finished rows and take waiting ones. The caller adds a token to each row that the feed draws for."""


class Uncached(Generic[R]):
    """Computes each sequence whole for every token, which any class can do."""

    def __init__(self, limits: Limits, packed: bool) -> None:
        self._limits, self._packed = limits, packed
        self.rows: list[R] = []

    def next_feed(self, waiting: deque[R]) -> Feed[R] | None:
        self.rows = [row for row in self.rows if not row.finished]
        while waiting and self._limits.fits([*self.rows, waiting[0]], self._limits.prompt_tokens):
            self.rows.append(waiting.popleft())
        if not self.rows:
            return None
        lengths = [len(row.tokens) for row in self.rows]
        rows = rows_of([row.tokens for row in self.rows], [0] * len(lengths), self._packed, self._limits.device)
        starts = itertools.accumulate(lengths, initial=0) if self._packed else itertools.count(0, rows.shape[1])

        def run(sections: Sections, hidden: Tensor | None) -> Tensor:
            return StagePass(sections, rows, hidden).run(rows.inputs())

        return Feed(run, rows.shape, tuple(self.rows), [start + length - 1 for start, length in zip(starts, lengths)])


def rows_of(pieces: Sequence[Sequence[int]], starts: Sequence[int], packed: bool, device: torch.device) -> Rows:
    """Return runs of tokens, each a segment. starts: the position of each one's first token."""
    lengths = [len(piece) for piece in pieces]
    tokens = np.fromiter(itertools.chain.from_iterable(pieces), np.int64)
    positions = np.arange(len(tokens)) + np.repeat(np.add(starts, lengths) - np.cumsum(lengths), lengths)
    segments, nothing = np.repeat(np.arange(1, len(pieces) + 1), lengths), np.zeros_like(tokens)
    row = Row(tokens, nothing, nothing, segments, positions, nothing)
    return Rows(collate([Sample((row,))], [0]).to(device), packed)
