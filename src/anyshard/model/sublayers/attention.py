"""Softmax attention with grouped key-value heads, split over the tensor-parallel ranks by heads."""

import math

import torch
from torch import Tensor

from anyshard.config.architecture import Architecture
from anyshard.layout.boxes import share
from anyshard.layout.grid import Layout
from anyshard.layout.specs import Dim, TensorSpec
from anyshard.model.builder import StageBuilder
from anyshard.model.context import ForwardContext, HeadLayout
from anyshard.model.linear import Linear, linear_tensors
from anyshard.model.norm import norm_tensors, optional_norm
from anyshard.model.positions import alibi_slopes
from anyshard.model.sublayer import Sublayer, Work


class Attention(Sublayer):
    output_name, context_parallel = "attention_output", True

    @staticmethod
    def tensors(a: Architecture, layer: int) -> list[TensorSpec]:
        prefix, width, (queries, keys) = f"layers.{layer}.", Dim(a.hidden_size), _dims(a)
        specs = []
        if a.qk_norm:
            for name in ("query_norm", "key_norm"):
                specs += norm_tensors(a, prefix + name, a.head_dim, partial="always")
        for name, outputs in (("query", queries), ("key", keys), ("value", keys)):
            specs += linear_tensors(a, prefix + name, outputs, width, a.qkv_bias)
        return specs + linear_tensors(a, prefix + "attention_output", width, queries, a.attention_output_bias)

    @staticmethod
    def work(a: Architecture, layer: int, seq_length: int, layout: Layout) -> Work:
        queries, keys = (dim.widest(layout) for dim in _dims(a))
        seen = min(seq_length / 2 if a.causal else seq_length, a.window(layer) or seq_length)
        # A key-value head goes to each part that has one of its query heads, and to the last strip from every token.
        parts = math.gcd(queries // a.head_dim, layout.cp)
        shared, strips = max(keys, parts * a.head_dim), layout.cp // parts
        # The result is kept as it was computed and as it is traded back; the first strip is the longest.
        copies = queries * (2 * math.sqrt(strips) - 1) + 2 * (shared - keys) * (strips == 1) if layout.cp > 1 else 0
        return Work(
            activations=2 * (queries + keys),
            also_kept=(queries + keys if a.qk_norm else 0) + copies,
            working=8 * shared * strips if layout.cp > 1 else 0,
            traded=(2 * queries + 2 * shared * strips) * (1 - 1 / layout.cp),
            mixing_flops=4 * seen * queries,
            scores=queries // a.head_dim * seen if a.attention_dropout else 0,
        )

    @staticmethod
    def cache_per_position(a: Architecture, layer: int, layout: Layout) -> int:
        # Where query heads share key-value heads unevenly, the cache has one for each query head.
        even = a.num_kv_heads % layout.tp == 0 or layout.tp % a.num_kv_heads == a.num_heads % layout.tp == 0
        return 2 * _dims(a)[1 if even else 0].widest(layout)

    def __init__(self, builder: StageBuilder, layer: int) -> None:
        super().__init__(builder, layer)
        prefix = f"layers.{layer}."
        self.layout, self._head_dim = _head_layout(builder, layer), builder.architecture.head_dim
        self.qkv = Linear(builder, [prefix + "query", prefix + "key", prefix + "value"], layer)
        self._norms = [optional_norm(builder, prefix + name) for name in ("query_norm", "key_norm")]
        self.output = Linear(builder, [prefix + "attention_output"], layer)
        self._counts = [width // self._head_dim for width in self.qkv.widths]
        self._split_heads = builder.kernels.split_heads

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        """[tokens, h] -> [own tokens, h]."""
        fused = self.qkv(x, context).unflatten(1, (-1, self._head_dim))
        query_norm, key_norm = (norm.weights() if norm else None for norm in self._norms)
        query, key, value = self._split_heads(fused, self._counts, context.rotation, query_norm, key_norm)
        return self.output(context.attend(query, key, value, self.layout).flatten(1), context)


def _dims(a: Architecture) -> tuple[Dim, Dim]:
    """Return the channels of the queries, and of the keys or values."""
    queries = Dim(a.num_heads * a.head_dim, "tp", a.head_dim, name="attention heads")
    return queries, Dim(a.num_kv_heads * a.head_dim, "tp", a.head_dim, follows=queries)


def _head_layout(builder: StageBuilder, layer: int) -> HeadLayout:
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
    )
