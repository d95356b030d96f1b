"""The one description of who attends to whom. Its size grows with the number of tokens, never with their square."""

from typing import NamedTuple

import torch
from torch import Tensor

from anyshard.data.microbatch import VISIBLE_UNTIL, MicroBatch, Segments
from anyshard.kernels.hashing import mix


class Tree(NamedTuple):
    """Segments that list a tree depth first, so that continuations of one text compute it only once."""

    depths: Tensor
    """[tokens], int32. Windows and ALiBi measure distance in these."""
    seen_until: Tensor
    """[tokens], int32: a token is seen by itself and by the later ones before this index."""


class Packing(NamedTuple):
    """How a micro-batch's tokens fall into segments. A token attends only within its own."""

    segments: tuple[Segments, ...]
    bounds: Tensor
    """[segments + 1], int32"""
    spans: Tensor
    """[tokens, 3], int32: where the token's segment starts, where its prefix stops, and where it stops."""
    longest: int
    has_prefixes: bool
    tree: Tree | None

    @classmethod
    def of(cls, batch: MicroBatch) -> "Packing":
        tree = None
        if VISIBLE_UNTIL in batch.extras:
            tree = Tree(batch.positions.int(), batch.extras[VISIBLE_UNTIL].int() + batch.segment_spans[:, 0])
        return cls.from_runs(batch.segments, batch.segment_bounds, batch.segment_spans, tree)

    @classmethod
    def from_runs(
        cls, runs: tuple[Segments, ...], bounds: Tensor, spans: Tensor, tree: Tree | None = None
    ) -> "Packing":
        return cls(runs, bounds, spans, max(run.length for run in runs), any(run.prefix > 1 for run in runs), tree)


class ScoreDropout(NamedTuple):
    """Its mask follows from the query's token, the head and the key's place in the segment."""

    probability: float
    token_keys: Tensor
    """[tokens], int32"""
    site: int
    heads: range
    """The global numbers of this rank's heads."""

    def row_keys(self) -> Tensor:
        """-> [tokens, heads], int32."""
        heads = torch.arange(self.heads.start, self.heads.stop, dtype=torch.int32, device=self.token_keys.device)
        return mix(self.token_keys[:, None] ^ mix(heads + self.site))


class Strip(NamedTuple):
    """Consecutive queries, and the least range of keys that has all those that they see."""

    queries: range
    keys: range
    segments: range


class AttentionMask(NamedTuple):
    """A query sees the keys of its segment: if `causal`, only those up to itself and those of the prefix."""

    packing: Packing
    causal: bool = True
    window: int | None = None
    """Hides the keys that lie this far back, or further."""
    slopes: Tensor | None = None
    """[heads]: ALiBi takes this much off a score for each position that the key lies back."""
    dropout: ScoreDropout | None = None
    kv_of_head: Tensor | None = None
    """[heads]: each one's key-value head; None if they share those evenly and in order."""
    strip: Strip | None = None
    """The tokens whose queries, and whose keys and values, are given; None for all. The other fields cover all."""
    scale: float | None = None
    """Multiplies the scores in place of 1 / sqrt(d)."""
    cap: float | None = None
    """A soft cap on the scaled scores, before ALiBi's term."""
    sinks: Tensor | None = None
    """[heads], float32: logits that join only the denominator of the softmax. They may want a gradient."""

    @property
    def queries(self) -> range:
        return self.strip.queries if self.strip else range(len(self.packing.spans))

    @property
    def keys(self) -> range:
        return self.strip.keys if self.strip else range(len(self.packing.spans))

    @property
    def is_banded(self) -> bool:
        """Whether segments, causality and a window say all about the scores, as the libraries' kernels require."""
        prefixes = self.causal and self.packing.has_prefixes
        return not (prefixes or self.packing.tree or self.dropout or self.cap) and self.slopes is None

    @property
    def is_windowed(self) -> bool:
        return self.window is not None and self.window < self.packing.longest


def evenly_shared(x: Tensor, kv_of_head: Tensor | None) -> Tensor:
    """Repeat keys or values: [..., kv heads, d] for each query head, if those share them unevenly."""
    return x if kv_of_head is None else x.index_select(-2, kv_of_head)
