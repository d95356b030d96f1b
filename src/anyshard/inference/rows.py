"""A request on its way."""

import math
from dataclasses import dataclass, field

import numpy as np

from anyshard.inference.stops import Stops


@dataclass(eq=False)
class Row:
    ticket: int
    seed: int
    tokens: list[int]
    """The prompt, then what has been drawn."""
    final_length: int
    log_probs: list[float] = field(default_factory=list)
    stopped: bool = False
    finished: bool = False
    routing: np.ndarray | None = None
    """As in `Completion`, with zeros for the layers that another rank reports."""
    blocks: list[int] = field(default_factory=list)
    """Those of the cache that it holds, in order."""
    cached: int = 0
    """Leading tokens whose keys and values are in the cache, or will be after the pass under way."""
    long: bool = False
    """Whether it has passed `Architecture.longest_short_sequence`."""

    def add(self, token: int, log_prob: float, stops: Stops) -> None:
        self.cached = len(self.tokens)
        self.tokens.append(token)
        self.log_probs.append(log_prob)
        sound = math.isfinite(log_prob)
        self.stopped = sound and stops.end(self.tokens, len(self.log_probs))
        self.finished = self.stopped or len(self.tokens) >= self.final_length or not sound
