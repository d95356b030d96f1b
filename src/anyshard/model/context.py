"""What the blocks need to know about the pass that they are part of."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from anyshard.kernels.hashing import site_key
from anyshard.kernels.interface import Rotation
from anyshard.kernels.mask import AttentionMask, Packing, ScoreDropout

Attend = Callable[[Tensor, Tensor, Tensor, "HeadLayout"], Tensor]
"""query: [tokens, heads, d], key and value: [tokens, kv heads, d] -> [tokens, heads, d]."""


@dataclass(frozen=True)
class HeadLayout:
    """A layer's attention heads on this rank."""

    layer: int
    heads: range
    kv_of_head: Tensor | None
    """[heads]: each one's key-value head on this rank; None if they share those evenly and in order."""
    window: int | None
    slopes: Tensor | None
    """[heads]: ALiBi's."""
    causal: bool
    dropout: float

    def mask(self, packing: Packing, dropout_keys: Tensor, training: bool) -> AttentionMask:
        dropout = None
        if self.dropout and training:
            dropout = ScoreDropout(self.dropout, dropout_keys, site_key(f"layers.{self.layer}.attention"), self.heads)
        return AttentionMask(packing, self.causal, self.window, self.slopes, dropout, self.kv_of_head)


@dataclass(frozen=True)
class Pass:
    tokens: int
    training: bool
    dropout_keys: Tensor
    """[tokens]"""
    rotation: Rotation | None
    attend: Attend
    adapters: bool = True
