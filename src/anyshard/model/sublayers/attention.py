"""Softmax attention with grouped key-value heads, split over the tensor-parallel ranks by heads."""

import torch
from torch import Tensor

from anyshard.config.architecture import Architecture
from anyshard.layout.grid import Layout
from anyshard.layout.specs import Dim, TensorSpec
from anyshard.model.builder import StageBuilder
from anyshard.model.context import ForwardContext
from anyshard.model.head_layout import OwnHeads, heads_dim, mixing_work, sink_tensors
from anyshard.model.linear import Linear, linear_tensors
from anyshard.model.norm import Norm, norm_tensors
from anyshard.model.projection_norms import ProjectionNorms, projection_norm_tensors
from anyshard.model.sublayer import Sublayer, Work


class Attention(Sublayer):
    output_name, context_parallel = "attention_output", True

    @staticmethod
    def tensors(a: Architecture, layer: int) -> list[TensorSpec]:
        prefix, width, (queries, keys) = f"layers.{layer}.", Dim(a.hidden_size), _dims(a)
        specs = []
        for name, channels in (("query_norm", queries), ("key_norm", keys)):
            if a.qk_norm and a.qk_norm_whole:
                specs += projection_norm_tensors(a, prefix + name, channels)
            elif a.qk_norm:
                specs += norm_tensors(a, prefix + name, a.head_dim, partial="always")
        for name, outputs in (("query", queries), ("key", keys), ("value", keys)):
            specs += linear_tensors(a, prefix + name, outputs, width, a.qkv_bias)
        if a.attention_gate:
            specs += linear_tensors(a, prefix + "attention_gate", queries, width, a.qkv_bias)
        specs += sink_tensors(a, layer)
        return specs + linear_tensors(a, prefix + "attention_output", width, queries, a.attention_output_bias)

    @staticmethod
    def work(a: Architecture, layer: int, seq_length: int, layout: Layout) -> Work:
        queries, keys = (dim.widest(layout) for dim in _dims(a))
        work = mixing_work(a, layer, seq_length, layout, keys // a.head_dim, a.head_dim)
        # A norm and a clamp keep their inputs, and a gate its two factors.
        kept = queries + keys if a.qk_norm else 0
        if a.qk_norm_whole and layout.tp > 1:
            kept += queries + keys
        if a.clip_qkv:
            kept += queries + 2 * keys
        gate = queries if a.attention_gate else 0
        return work._replace(activations=work.activations + gate, also_kept=work.also_kept + kept + gate)

    @staticmethod
    def cache_per_position(a: Architecture, layer: int, layout: Layout) -> int:
        # Where query heads share key-value heads unevenly, the cache has one for each query head.
        even = a.num_kv_heads % layout.tp == 0 or layout.tp % a.num_kv_heads == a.num_heads % layout.tp == 0
        return 2 * _dims(a)[1 if even else 0].widest(layout)

    def __init__(self, builder: StageBuilder, layer: int) -> None:
        super().__init__(builder, layer)
        a, prefix = builder.architecture, f"layers.{layer}."
        self.qkv = Linear(builder, [prefix + "query", prefix + "key", prefix + "value"], layer)
        self.gate = Linear(builder, [prefix + "attention_gate"], layer) if a.attention_gate else None
        norms = [prefix + "query_norm", prefix + "key_norm"] if a.qk_norm else []
        self._whole_norms = ProjectionNorms(builder, norms) if norms and a.qk_norm_whole else None
        self._head_norms = [] if self._whole_norms else [Norm(builder, name) for name in norms]
        self._heads, self._head_dim, self._clip = OwnHeads(builder, layer), a.head_dim, a.clip_qkv
        self.output = Linear(builder, [prefix + "attention_output"], layer)
        self._counts = [width // self._head_dim for width in self.qkv.widths]
        self._split_heads = builder.kernels.split_heads

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        """[tokens, h] -> [own tokens, h]."""
        fused, query_norm, key_norm = self.qkv(x, context), None, None
        if self._whole_norms or self._clip:
            fused = self._normed_and_clipped(fused)
        elif self._head_norms:
            query_norm, key_norm = (norm.weights() for norm in self._head_norms)
        fused, layout = fused.unflatten(1, (-1, self._head_dim)), self._heads.layout()
        query, key, value = self._split_heads(fused, self._counts, context.rotation, query_norm, key_norm)
        mixed = context.attend(query, key, value, layout).flatten(1)
        if self.gate:
            mixed = mixed * self.gate(x, context).sigmoid()
        return self.output(mixed, context)

    def _normed_and_clipped(self, fused: Tensor) -> Tensor:
        """[tokens, channels] -> the same. The rotation's kernel can take in only norms of a head, with no clamp."""
        *normed, value = fused.split(self.qkv.widths, dim=1)
        if self._whole_norms:
            fused = torch.cat([*self._whole_norms(normed), value], dim=1)
        elif self._head_norms:
            normed = [norm(x.reshape(-1, self._head_dim)).view(x.shape) for norm, x in zip(self._head_norms, normed)]
            fused = torch.cat([*normed, value], dim=1)
        return fused.clamp(-self._clip, self._clip) if self._clip else fused


def _dims(a: Architecture) -> tuple[Dim, Dim]:
    """Return the channels of the queries, and of the keys or values."""
    queries = heads_dim(a, a.head_dim)
    return queries, Dim(a.num_kv_heads * a.head_dim, "tp", a.head_dim, follows=queries)
