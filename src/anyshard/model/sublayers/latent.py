"""Multi-head latent attention: all heads' keys and values are expanded from one narrow latent for each token.

The down projections and their norms are whole on every tensor-parallel rank. The rest is split by heads.
"""

import dataclasses
from functools import partial

import torch
from torch import Tensor

from anyshard.config.architecture import Architecture
from anyshard.config.layers import Latent
from anyshard.kernels.interface import NormWeights
from anyshard.layout.grid import Layout
from anyshard.layout.specs import Dim, TensorSpec
from anyshard.model.builder import StageBuilder
from anyshard.model.context import ForwardContext, LatentCache
from anyshard.model.head_layout import OwnHeads, heads_dim, mixing_work, sink_tensors
from anyshard.model.linear import Linear, linear_tensors
from anyshard.model.norm import norm_tensors, optional_norm
from anyshard.model.sublayer import Sublayer, Work

_QUERY, _KEY_VALUE = ("query",), ("key", "value")
"""The LoRA targets that put adapters on each pair of projections."""


class LatentAttention(Sublayer):
    output_name, context_parallel = "attention_output", True

    @staticmethod
    def tensors(a: Architecture, layer: int) -> list[TensorSpec]:
        prefix, width, latent = f"layers.{layer}.", Dim(a.hidden_size), _settings(a)

        def down(name: str, rank: int, outputs: int, targets: tuple[str, ...]) -> list[TensorSpec]:
            specs = linear_tensors(a, f"{prefix}{name}_down", Dim(outputs), width, a.qkv_bias, targets)
            if latent.norm_eps is not None:
                specs += norm_tensors(a, f"{prefix}{name}_latent_norm", rank)
            return [dataclasses.replace(spec, partial="always") for spec in specs]

        rank, queries = latent.key_value_rank, Dim(latent.query_rank or a.hidden_size)
        expanded = heads_dim(a, a.head_dim - latent.rotated_dim + latent.value_dim)
        values = heads_dim(a, latent.value_dim)
        return [
            *(down("query", latent.query_rank, latent.query_rank, _QUERY) if latent.query_rank else []),
            *linear_tensors(a, prefix + "query", heads_dim(a, a.head_dim), queries, False),
            *down("key_value", rank, rank + latent.rotated_dim, _KEY_VALUE),
            *linear_tensors(a, prefix + "key_value", expanded, Dim(rank), False, _KEY_VALUE),
            *sink_tensors(a, layer),
            *linear_tensors(a, prefix + "attention_output", width, values, a.attention_output_bias),
        ]

    @staticmethod
    def work(a: Architecture, layer: int, seq_length: int, layout: Layout) -> Work:
        latent, heads = _settings(a), heads_dim(a, 1).widest(layout)
        work = mixing_work(a, layer, seq_length, layout, heads, latent.value_dim)
        latents = latent.query_rank + latent.key_value_rank + latent.rotated_dim
        return work._replace(
            activations=work.activations + latents,
            also_kept=work.also_kept + (0 if latent.norm_eps is None else latents),
            # The gradients of the heads, and then those of the two products that they came from.
            working=work.working + 2 * heads * (2 * a.head_dim + latent.value_dim),
            unsplit=latents,
        )

    @staticmethod
    def cache_per_position(a: Architecture, layer: int, layout: Layout) -> int:
        return _settings(a).key_value_rank + _settings(a).rotated_dim

    def __init__(self, builder: StageBuilder, layer: int) -> None:
        super().__init__(builder, layer)
        a, prefix = builder.architecture, f"layers.{layer}."
        self._latent, self._head_dim, self._tp, self._kernels = _settings(a), a.head_dim, builder.tp, builder.kernels
        names = ["query", "key_value"] if self._latent.query_rank else ["key_value"]
        self.down = Linear(builder, [f"{prefix}{name}_down" for name in names], layer)
        self._norms = [optional_norm(builder, f"{prefix}{name}_latent_norm") for name in names]
        self.query = Linear(builder, [prefix + "query"], layer)
        self.key_value = Linear(builder, [prefix + "key_value"], layer)
        self._heads = OwnHeads(builder, layer)
        self.output = Linear(builder, [prefix + "attention_output"], layer)
        self._count = self.query.widths[0] // a.head_dim

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        """[tokens, h] -> [own tokens, h]."""
        *query_latent, compressed, shared_key = self._latents(x, context)
        query = self.query(query_latent[0] if query_latent else x, context).unflatten(1, (self._count, -1))
        shared_key, layout = shared_key[:, None], self._heads.layout()
        if rotation := context.rotation:
            query, shared_key = (
                self._kernels.rotate_last(heads, rotation, self._latent.interleaved) for heads in (query, shared_key)
            )
        if isinstance(context.attend, LatentCache):
            latents = torch.cat([compressed[:, None], shared_key], dim=2)
            mixed = context.attend.over_latents(query, latents, partial(self._expansion, query.dtype), layout)
        else:
            expanded = self.key_value(compressed, context).unflatten(1, (self._count, -1))
            plain, value = expanded.split([self._head_dim - self._latent.rotated_dim, self._latent.value_dim], dim=2)
            key = torch.cat([plain, shared_key.expand(-1, self._count, -1)], dim=2)
            # The copy of the values lets the product be freed.
            mixed = context.attend(query, key, value.contiguous(), layout)
        return self.output(mixed.flatten(1), context)

    def _latents(self, x: Tensor, context: ForwardContext) -> list[Tensor]:
        """[tokens, h] -> any latent of the queries, that of keys and values, and the key's channels that rotate."""
        tokens, latent = context.tokens, self._latent
        if self._tp.sequence_parallel:
            # Gathering the narrow latents costs less than computing them all on every rank.
            own = self._tp.own_tokens(tokens)
            batch = dataclasses.replace(context.batch, dropout_keys=context.batch.dropout_keys[own])
            x, context = x[own], dataclasses.replace(context, batch=batch)
        widths = [*self.down.widths[:-1], latent.key_value_rank, latent.rotated_dim]
        parts = list(self.down(x, context).split(widths, dim=1))
        for index, norm in enumerate(self._norms):
            if norm and latent.norm_eps is not None:
                gain, bias, _ = norm.weights()
                parts[index] = self._kernels.add_norm(parts[index], None, NormWeights(gain, bias, latent.norm_eps))[1]
        if self._tp.sequence_parallel:
            parts = list(self._tp.copy_to_region(torch.cat(parts, dim=1), tokens).split(widths, dim=1))
        return [part.contiguous() for part in parts]

    def _expansion(self, dtype: torch.dtype) -> Tensor:
        """-> [heads, plain key channels + value channels, latent channels]."""
        return self.key_value.merged_weight(dtype).unflatten(0, (self._count, -1))


def _settings(a: Architecture) -> Latent:
    assert a.latent is not None
    return a.latent
