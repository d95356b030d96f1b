"""What all kinds of softmax attention share: which heads a rank attends with, their sinks, and the work of it."""

import dataclasses
import math

import torch

from anyshard.config.architecture import Architecture
from anyshard.layout.boxes import share
from anyshard.layout.grid import Layout
from anyshard.layout.specs import Dim, TensorSpec
from anyshard.model.builder import StageBuilder
from anyshard.model.context import HeadLayout
from anyshard.model.positions import alibi_slopes
from anyshard.model.sublayer import Work


def heads_dim(a: Architecture, channels: int) -> Dim:
    """Return a dimension that has this many channels for each query head."""
    return Dim(a.num_heads * channels, "tp", channels, name="attention heads")


def sink_tensors(a: Architecture, layer: int) -> list[TensorSpec]:
    return [TensorSpec(f"layers.{layer}.sinks.weight", (heads_dim(a, 1),), "bias")] if a.sinks == "learned" else []


def mixing_work(a: Architecture, layer: int, seq_length: int, layout: Layout, kv_heads: int, value_dim: int) -> Work:
    """Return the work from the queries, keys and values to the heads' output. kv_heads: those of the fullest rank."""
    heads, pair = heads_dim(a, 1).widest(layout), a.head_dim + value_dim
    seen = min(seq_length / 2 if a.causal else seq_length, a.window(layer) or seq_length)
    # A key-value head goes to each part that has one of its query heads, and to the last strip from every token.
    parts = math.gcd(heads, layout.cp)
    shared, strips = max(kv_heads, parts), layout.cp // parts
    # The result is kept as it was computed and as it is traded back; the first strip is the longest.
    copies = heads * value_dim * (2 * math.sqrt(strips) - 1) + pair * (shared - kv_heads) * (strips == 1)
    return Work(
        activations=pair * (heads + kv_heads),
        also_kept=copies if layout.cp > 1 else 0,
        working=4 * pair * shared * strips if layout.cp > 1 else 0,
        traded=pair * (heads + shared * strips) * (1 - 1 / layout.cp),
        mixing_flops=2 * seen * pair * heads,
        scores=heads * seen if a.attention_dropout or a.score_cap or a.sinks else 0,
    )


class OwnHeads:
    """The heads of one layer that this rank attends with."""

    def __init__(self, builder: StageBuilder, layer: int) -> None:
        self._layout, self._sinks = _layout(builder, layer), builder.optional(f"layers.{layer}.sinks.weight")

    def layout(self) -> HeadLayout:
        """Ask at each use: sharded sinks have their values only then."""
        if self._sinks is None:
            return self._layout
        first, heads = self._sinks.slots[0].box.offset[0], self._layout.heads
        sinks = self._sinks.parameter[heads.start - first : heads.stop - first]
        return dataclasses.replace(self._layout, sinks=sinks.to(torch.float32, copy=True))


def _layout(builder: StageBuilder, layer: int) -> HeadLayout:
    a, tp, device = builder.architecture, builder.mesh.tp, builder.mesh.device
    own, group = share(a.num_heads, tp.size, tp.rank), a.num_heads // a.num_kv_heads
    count, first_kv = math.gcd(len(own), builder.mesh.cp.size), own.start // group
    parts = [share(len(own), count, part) for part in range(count)]
    kv_parts = [range(own[part[0]] // group - first_kv, own[part[-1]] // group - first_kv + 1) for part in parts]
    part = parts[builder.mesh.cp.rank % count]
    heads = own[part.start : part.stop]
    kv_of_head = [head // group - heads.start // group for head in heads]
    even = len({kv_of_head.count(kv) for kv in kv_of_head}) == 1
    slopes = alibi_slopes(a.num_heads)[heads.start : heads.stop]
    return HeadLayout(
        layer=layer,
        heads=heads,
        kv_of_head=None if even else torch.tensor(kv_of_head, device=device),
        window=a.window(layer),
        slopes=torch.tensor(slopes, device=device) if a.positions == "alibi" else None,
        causal=a.causal,
        dropout=a.attention_dropout,
        parts=tuple(zip(parts, kv_parts)),
        scale=a.score_scale,
        cap=a.score_cap,
        sinks=torch.zeros(len(heads), dtype=torch.float32, device=device) if a.sinks == "zero" else None,
    )
