"""What the data package hands to training."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np


@dataclass(frozen=True)
class Row:
    """One row of --seq-length positions. Every array is [seq_length]."""

    tokens: np.ndarray
    labels: np.ndarray
    """The id that each position predicts, already shifted."""
    loss_weights: np.ndarray
    """Floats; 0 where a position is not scored."""
    segment_ids: np.ndarray
    """A position attends only within its segment, which is one unbroken run. 0 is padding."""
    position_ids: np.ndarray
    prefix: np.ndarray
    """1 where a position is also visible to the earlier positions of its segment; always a segment's start."""
    extras: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Further values per position, such as token_types or an RL algorithm's advantages."""


@dataclass(frozen=True)
class Sample:
    """The unit that batch sizes count. Its rows, such as a chosen and a rejected answer, share a micro-batch."""

    rows: tuple[Row, ...]
    fields: Mapping[str, int | float] = field(default_factory=dict)
    """Values of the whole sample, such as a class label."""
    source: str = field(default="", kw_only=True)
    """The path in a blend that it comes from."""


class Samples(Protocol):
    """Samples by their global number. Safe to call from a background thread."""

    def __getitem__(self, number: int, /) -> Sample: ...
