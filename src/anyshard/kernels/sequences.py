"""How tokens fall into the sequences of a recurrence, and into its chunks. The host works all of it out."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

CHUNK = 64
"""Tokens that the delta rule takes at once. Chunks count from a sequence's start, so no neighbour changes its sums."""


class Round(NamedTuple):
    """The n-th chunk of each sequence that has one, longest sequence first."""

    tokens: Tensor
    """[chunks, size]. Past a sequence's end they repeat its last one."""
    real: Tensor
    """[chunks, size], bool"""


class Sequences:
    """Runs of tokens, laid end to end. No state passes from one to the next."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths, self.device = np.asarray(lengths, dtype=np.int64), device
        self.stops = self.lengths.cumsum()
        self.starts = self.stops - self.lengths
        self.longest = int(self.lengths.max())

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def places(self) -> Tensor:
        """[tokens], int32: how many tokens of its sequence come before each."""
        return self.on_device(counting(self.lengths).astype(np.int32))

    @cached_property
    def chunks(self) -> Tensor:
        """[chunks, 2], int32: where each starts, and where its sequence stops."""
        starts = self.starts.repeat(self._counts) + CHUNK * counting(self._counts)
        return self.on_device(np.stack([starts, self.stops.repeat(self._counts)], axis=1).astype(np.int32))

    @cached_property
    def chunk_bounds(self) -> Tensor:
        """[sequences + 1], int32: each one's first chunk, and then the number of all."""
        return self.on_device(np.append(0, self._counts.cumsum()).astype(np.int32))

    @cached_property
    def longest_first(self) -> Tensor:
        """[sequences]: their order in `rounds`."""
        return self.on_device(self._order)

    @cached_property
    def rounds(self) -> list[Round]:
        starts, stops, rounds = self.starts[self._order], self.stops[self._order], []
        for done in range(0, self.longest, CHUNK):
            live = np.count_nonzero(self.lengths > done)
            tokens = starts[:live, None] + np.arange(done, min(done + CHUNK, self.longest))
            last = stops[:live, None] - 1
            rounds.append(Round(self.on_device(np.minimum(tokens, last)), self.on_device(tokens <= last)))
        return rounds

    def on_device(self, values: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(values)
        return (tensor.pin_memory() if self.device.type == "cuda" else tensor).to(self.device, non_blocking=True)

    @cached_property
    def _counts(self) -> np.ndarray:
        return -(-self.lengths // CHUNK)

    @cached_property
    def _order(self) -> np.ndarray:
        return np.argsort(-self.lengths, kind="stable")


def counting(counts: np.ndarray) -> np.ndarray:
    """Count from 0 up to each number in turn: [2, 3] -> [0, 1, 0, 1, 2]."""
    return np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
