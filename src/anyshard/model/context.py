"""What the blocks need to know about the pass that they are part of."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol, runtime_checkable

from torch import Tensor, nn

from anyshard.data.microbatch import MicroBatch
from anyshard.kernels.hashing import site_key
from anyshard.kernels.interface import Rotation
from anyshard.kernels.mask import AttentionMask, Packing, ScoreDropout
from anyshard.model.positions import RotaryKind
from anyshard.model.recurrence import Recur
from anyshard.model.terms import Terms

Attend = Callable[[Tensor, Tensor, Tensor, "HeadLayout"], Tensor]
"""query: [tokens, heads, d], key and value: [tokens, kv heads, d] -> [tokens, heads, d]."""


@dataclass(frozen=True)
class HeadLayout:
    """The attention heads that this rank attends with, in one layer."""

    layer: int
    heads: range
    kv_of_head: Tensor | None
    """[heads]: each one's key-value head on this rank; None if they share those evenly and in order."""
    window: int | None
    slopes: Tensor | None
    """[heads]: ALiBi's."""
    causal: bool
    dropout: float
    parts: tuple[tuple[range, range], ...]
    """The query and key-value heads of each context-parallel part, counted within the tensor-parallel rank."""
    scale: float | None
    cap: float | None
    sinks: Tensor | None
    """These three are as in `AttentionMask`."""

    @property
    def needs_scores(self) -> bool:
        """Whether it takes more than a scale and a bias to get from the scores to the softmax."""
        return self.cap is not None or self.sinks is not None

    def mask(self, packing: Packing, dropout_keys: Tensor, training: bool) -> AttentionMask:
        dropout = None
        if self.dropout and training:
            dropout = ScoreDropout(self.dropout, dropout_keys, site_key(f"layers.{self.layer}.attention"), self.heads)
        return AttentionMask(
            packing,
            self.causal,
            self.window,
            self.slopes,
            dropout,
            self.kv_of_head,
            None,
            self.scale,
            self.cap,
            self.sinks,
        )


@runtime_checkable
class LatentCache(Protocol):
    """An `Attend` that generates. It keeps the latents of latent attention, and not what they expand to."""

    def over_latents(self, query: Tensor, latents: Tensor, up: Callable[[], Tensor], layout: HeadLayout) -> Tensor:
        """A query has N plain and R rotated channels, and a value W. A latent has K channels, then the keys' R.

        query: [tokens, heads, N + R], latents: [tokens, 1, K + R], up(): [heads, N + W, K] -> [tokens, heads, W].
        """


@dataclass(frozen=True)
class ForwardContext:
    batch: MicroBatch
    """Under context parallelism, this rank's part of `whole`."""
    whole: MicroBatch
    training: bool
    rotations: Mapping[RotaryKind, Rotation]
    attend: Attend
    terms: Terms
    adapters: bool = True
    rotation: Rotation | None = field(default=None, kw_only=True)
    """Within a block, that layer's own."""
    recur: Recur | None = field(default=None, kw_only=True)

    @property
    def tokens(self) -> int:
        return len(self.batch.tokens)

    def rotated_by(self, kind: RotaryKind | None) -> "ForwardContext":
        return replace(self, rotation=self.rotations[kind]) if kind else self

    def add_metric(self, layer: nn.Module, name: str, total: Tensor) -> None:
        """total: a scalar, this rank's part of a sum over the micro-batch's tokens."""
        if not self.batch.filler:
            self.terms.add((layer, id(self.whole)), name, total)

    def add_loss(self, layer: nn.Module, name: str, total: Tensor, x: Tensor, weight: float = 1.0) -> Tensor:
        """As `add_metric`, but `weight` times it is minimised. Returns `x`, which the layer must go on with."""
        self.add_metric(layer, name, total)
        return self.terms.attach(x, total, 0.0 if self.batch.filler else weight)
