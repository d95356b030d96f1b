"""Gated-delta linear attention, split over the tensor-parallel ranks by heads.

Each value head has a matrix as its state. A token lets it decay, moves what it holds for the token's key towards the
token's value, and reads it with the query. Several value heads may share one head of queries and keys.
"""

from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshard.comm.trade import Trade, traded
from anyshard.config.architecture import Architecture
from anyshard.config.layers import Delta
from anyshard.kernels.sequences import CHUNK
from anyshard.layout.boxes import Box, share
from anyshard.layout.grid import Layout
from anyshard.layout.specs import Dim, TensorSpec
from anyshard.model.builder import StageBuilder
from anyshard.model.context import ForwardContext
from anyshard.model.linear import Linear, linear_tensors
from anyshard.model.recompute import freed_until_backward
from anyshard.model.recurrence import DeltaInputs
from anyshard.model.sublayer import Sublayer, Work

_CONVOLVED = ("query", "key", "value")


class GatedDelta(Sublayer):
    output_name, context_parallel = "delta.attention_output", True

    @staticmethod
    def tensors(a: Architecture, layer: int) -> list[TensorSpec]:
        prefix, width, d, specs = f"layers.{layer}.delta.", Dim(a.hidden_size), _settings(a), []
        keys, values, heads = _dims(d)
        rows = {"query": keys, "key": keys, "value": values, "attention_gate": values, "write": heads, "decay": heads}
        for name, outputs in rows.items():
            specs += linear_tensors(a, prefix + name, outputs, width, bias=False)
        for name in _CONVOLVED:
            specs.append(
                TensorSpec(f"{prefix}{name}_filter.weight", (rows[name], Dim(1), Dim(d.taps)), "filter", "taps")
            )
        return [
            *specs,
            TensorSpec(prefix + "log_rate", (heads,), "gain", "log_rate"),
            TensorSpec(prefix + "step_bias", (heads,), "bias", "step_bias"),
            # This gain is stored as it is, also where the other norms' are stored minus one.
            TensorSpec(prefix + "gain", (Dim(d.value_dim),), "gain", "ones", partial="always"),
            *linear_tensors(a, prefix + "attention_output", width, values, bias=False),
        ]

    @staticmethod
    def work(a: Architecture, layer: int, seq_length: int, layout: Layout) -> Work:
        d, chunk = _settings(a), min(CHUNK, seq_length)
        keys, values, heads = (dim.widest(layout) for dim in _dims(d))
        # A context-parallel rank mixes all tokens for its part of the heads. The figures are per token of its own.
        part = max((_mixed_shape(d, own) for own in _parts(d, layout)), key=lambda shape: sum(shape.widths))
        mixed, qkv = part.value_heads * layout.cp, sum(part.widths) * layout.cp
        copies = qkv if layout.cp > 1 or part.key_heads * d.key_dim != keys else 0
        return Work(
            activations=2 * keys + 3 * values + 2 * heads,
            also_kept=qkv + copies + values + mixed * chunk + 8 * heads,
            # The chunks' states and updates with their gradients, and the gradients of queries, keys and values.
            working=mixed * (2 * d.key_dim * d.value_dim / chunk + 4 * d.value_dim + 2 * d.key_dim) + qkv,
            mixing_flops=2 * d.taps * qkv
            + mixed * (6 * d.key_dim * d.value_dim + 4 * chunk * (d.key_dim + d.value_dim)),
            recomputable=qkv + values,
            traded=(qkv + values + 4 * heads) * (1 - 1 / layout.cp),
        )

    @staticmethod
    def cache_per_position(a: Architecture, layer: int, layout: Layout) -> int:
        return 0

    @staticmethod
    def cache_per_row(a: Architecture, layer: int, layout: Layout, element_bytes: int) -> int:
        d = _settings(a)
        shapes = (_mixed_shape(d, own) for own in _parts(d, layout))
        return max(
            4 * s.value_heads * d.key_dim * d.value_dim + element_bytes * (d.taps - 1) * sum(s.widths) for s in shapes
        )

    def __init__(self, builder: StageBuilder, layer: int) -> None:
        super().__init__(builder, layer)
        prefix, d, mesh = f"layers.{layer}.delta.", _settings(builder.architecture), builder.mesh
        self.qkv_and_gate = Linear(builder, [prefix + name for name in (*_CONVOLVED, "attention_gate")], layer)
        # Without a layer's number it stays out of FP8, whose rounding would act on all later tokens.
        self.write_and_decay = Linear(builder, [prefix + "write", prefix + "decay"])
        self._filters = builder.param(*(f"{prefix}{name}_filter.weight" for name in _CONVOLVED))
        self._log_rate, self._step_bias, self._gain = (
            builder.param(prefix + name) for name in ("log_rate", "step_bias", "gain")
        )
        self.output = Linear(builder, [prefix + "attention_output"], layer)
        self._layer, self._kernels, self._cp = layer, builder.kernels, mesh.cp
        self._gated_norm = partial(builder.kernels.gated_norm, eps=builder.architecture.norm_eps)
        self._selective = builder.config.recompute == "selective"

        own = share(d.value_heads, mesh.tp.size, mesh.tp.rank)
        self._parts = [share(len(own), mesh.cp.size, rank) for rank in range(mesh.cp.size)]
        # A rank without a head still takes part in every exchange of the backward pass, so it repeats the first.
        self._value_parts = [part or range(1) for part in self._parts]
        key_of = [head // d.group - own.start // d.group for head in own]
        self._key_parts = [range(key_of[part[0]], key_of[part[-1]] + 1) for part in self._value_parts]
        self._widths = self.qkv_and_gate.widths[:3]
        part, keys = self._value_parts[mesh.cp.rank], self._key_parts[mesh.cp.rank]
        self._shape, self._key_of_head = _mixed_shape(d, own[part.start : part.stop]), None
        if self._shape.key_heads != len(keys):
            self._key_of_head = torch.tensor([key_of[head] - keys.start for head in part], device=mesh.device)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        """[tokens, h] -> [own tokens, h]."""
        qkv, gate = self.qkv_and_gate(x, context).split([sum(self._widths), self._widths[2]], dim=1)
        write, decay = self.write_and_decay(x, context).float().chunk(2, dim=1)
        log_decays = -self._log_rate.parameter.float().exp() * F.softplus(decay + self._step_bias.parameter)
        mixed, gain = self._mix(qkv, log_decays, write.sigmoid(), context), self._gain.parameter
        normed = self._gated_norm(mixed, gate, gain)
        result = self.output(normed, context)
        if not self._selective:
            return result
        return freed_until_backward(result, [normed], lambda *kept: [self._gated_norm(*kept)], mixed, gate, gain)

    def _mix(self, qkv: Tensor, log_decays: Tensor, writes: Tensor, context: ForwardContext) -> Tensor:
        """qkv: [tokens, channels], the others: [tokens, value heads] -> [tokens, value heads, value_dim]."""
        assert context.recur is not None
        given = partial(DeltaInputs, self._layer, self._shape, self._kernels)
        if self._cp.size == 1 and self._key_of_head is None:
            return context.recur(given(qkv, self._filters.parameter, log_decays, writes))
        if self._cp.size == 1:
            return context.recur(given(self._joined(*self._heads(qkv)), self._own_filters(), log_decays, writes))
        # Context-parallel ranks trade their tokens for heads, and back.
        spans, tokens = self._cp.spans(len(context.whole.tokens)), range(len(context.whole.tokens))

        def trade(parts: list[range], heads: int) -> Trade:
            return Trade([_box(span, range(heads)) for span in spans], [_box(tokens, part) for part in parts])

        own, heads = len(spans[self._cp.rank]), writes.shape[1]
        of_keys, of_values = (
            trade(self._key_parts, self._widths[0] // self._shape.key_dim),
            trade(self._value_parts, heads),
        )
        held = (*self._heads(qkv[:own]), log_decays[:own], writes[:own])
        *parts, log_decays, writes = traded(self._cp, [of_keys] * 2 + [of_values] * 3, *held)
        mixed = context.recur(given(self._joined(*parts), self._own_filters(), log_decays, writes))
        (mixed,) = traded(self._cp, [trade(self._parts, heads).reversed()], mixed[:, : len(self._parts[self._cp.rank])])
        return mixed if own else F.pad(mixed, (0, 0, 0, 0, 0, 1))

    def _heads(self, qkv: Tensor) -> list[Tensor]:
        """[n, this tensor-parallel rank's channels] -> queries, keys and values, each [n, heads, d]."""
        dims = (self._shape.key_dim, self._shape.key_dim, self._shape.value_dim)
        return [part.unflatten(1, (-1, dim)) for part, dim in zip(qkv.split(self._widths, dim=1), dims)]

    def _joined(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Each [n, heads, d] -> [n, channels], as the kernels take them."""
        if self._key_of_head is not None:
            query, key = query[:, self._key_of_head], key[:, self._key_of_head]
        return torch.cat([query.flatten(1), key.flatten(1), value.flatten(1)], dim=1)

    def _own_filters(self) -> Tensor:
        keys, values = self._key_parts[self._cp.rank], self._value_parts[self._cp.rank]
        by_head = self._heads(self._filters.parameter[:, 0].T)
        return self._joined(*(x[:, own.start : own.stop] for x, own in zip(by_head, (keys, keys, values)))).T[:, None]


def _settings(a: Architecture) -> Delta:
    assert a.delta is not None
    return a.delta


def _dims(d: Delta) -> tuple[Dim, Dim, Dim]:
    """Return the channels of the queries or keys, those of the values, and the value heads."""
    name = "value heads of linear attention"
    values = Dim(d.value_heads * d.value_dim, "tp", d.value_dim, name=name)
    return Dim(d.key_heads * d.key_dim, "tp", d.key_dim, follows=values), values, Dim(d.value_heads, "tp", name=name)


def _parts(d: Delta, layout: Layout) -> list[range]:
    """Return the value heads that each tensor-parallel rank's first context-parallel rank mixes. No other has more."""
    ranks = (share(d.value_heads, layout.tp, rank) for rank in range(layout.tp))
    return [own[: -(-len(own) // layout.cp)] for own in ranks if own]


def _mixed_shape(d: Delta, heads: range) -> Delta:
    """Where these value heads share their key heads unevenly, each gets a copy of its own."""
    key_of = [head // d.group for head in heads]
    even = len({key_of.count(key) for key in key_of}) == 1
    return replace(d, key_heads=len(set(key_of)) if even else len(heads), value_heads=len(heads))


def _box(tokens: range, heads: range) -> Box:
    return Box((tokens.start, heads.start), (len(tokens), len(heads)))
