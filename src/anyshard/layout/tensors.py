"""The logical tensors of a transformer, and the boxes of them that each rank holds."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from anyshard.config.architecture import Architecture
from anyshard.layout.boxes import Box, Shape, share
from anyshard.layout.grid import Layout
from anyshard.layout.reshard import Placed

Unit = Literal["heads", "kv_heads", "ffn", "vocab"]
Init = Literal["normal", "residual", "zeros", "gain", "adapter"]
EMBEDDING = "embedding.weight"
STATE_KINDS = {"adam": ("exp_avg", "exp_avg_sq"), "lamb": ("exp_avg", "exp_avg_sq"), "sgd": ("momentum",)}


@dataclass(frozen=True)
class TensorSpec:
    """A logical tensor: one global name and one unpadded shape under every layout. Matrices are [out, in]."""

    name: str
    shape: Shape
    init: Init = "normal"
    unit: Unit | None = None
    """What tensor parallelism deals out along `axis`; None if every rank holds all of it."""
    axis: int = 0
    trainable: bool = True


def state_name(kind: str, weight: str) -> str:
    """Name a weight's optimizer state. `STATE_KINDS` has the kinds of each optimizer."""
    return f"{kind}/{weight}"


def weight_name(name: str) -> str:
    """Return the weight that a tensor is, or is the optimizer state of."""
    return name.rpartition("/")[2]


def rows_name(table: str) -> str:
    """Name what LoRA adds to some rows of the embedding or the output matrix; see `Lora.tokens`."""
    return table.removesuffix(".weight") + ".lora_rows"


def unit_span(architecture: Architecture, unit: Unit, tp: int, tp_rank: int) -> range:
    """Return the channels (or vocabulary rows) of a unit that a tensor-parallel rank holds."""
    if unit == "ffn":
        return share(architecture.ffn_hidden_size, tp, tp_rank)
    if unit == "vocab":
        return share(architecture.vocab_size, tp, tp_rank)
    heads = share(architecture.num_heads, tp, tp_rank)
    if unit == "kv_heads":
        # A key-value head lives on every rank that has one of its query heads.
        group = architecture.num_heads // architecture.num_kv_heads
        heads = range(heads.start // group, (heads.stop - 1) // group + 1)
    return range(heads.start * architecture.head_dim, heads.stop * architecture.head_dim)


def tensor_box(architecture: Architecture, spec: TensorSpec, tp: int, tp_rank: int) -> Box:
    whole = Box.whole(spec.shape)
    return whole.narrow(spec.axis, unit_span(architecture, spec.unit, tp, tp_rank)) if spec.unit else whole


def input_tensors(architecture: Architecture) -> list[TensorSpec]:
    a = architecture
    specs = [TensorSpec(EMBEDDING, (a.vocab_size, a.hidden_size), unit="vocab")]
    if a.positions == "learned":
        specs.append(TensorSpec("position_embedding.weight", (a.max_positions, a.hidden_size)))
    if a.token_types:
        specs.append(TensorSpec("token_type_embedding.weight", (a.token_types, a.hidden_size)))
    if a.embedding_norm:
        specs += _norm(a, "embedding_norm", a.hidden_size)
    return _frozen_under_lora(a, specs) + _token_rows(a, EMBEDDING)


def layer_tensors(architecture: Architecture, layer: int) -> list[TensorSpec]:
    a, prefix = architecture, f"layers.{layer}."
    width, queries, keys = a.hidden_size, a.num_heads * a.head_dim, a.num_kv_heads * a.head_dim
    projections: list[tuple[str, Shape, Unit, int, bool]] = [
        ("query", (queries, width), "heads", 0, a.qkv_bias),
        ("key", (keys, width), "kv_heads", 0, a.qkv_bias),
        ("value", (keys, width), "kv_heads", 0, a.qkv_bias),
        ("attention_output", (width, queries), "heads", 1, a.attention_output_bias),
        ("gate", (a.ffn_hidden_size, width), "ffn", 0, a.mlp_bias),
        ("up", (a.ffn_hidden_size, width), "ffn", 0, a.mlp_bias),
        ("down", (width, a.ffn_hidden_size), "ffn", 1, a.mlp_bias),
    ]
    specs = _norm(a, prefix + "attention_norm", width)
    if a.block != "parallel_shared_norm":
        specs += _norm(a, prefix + "mlp_norm", width)
    if a.qk_norm:
        specs += _norm(a, prefix + "query_norm", a.head_dim) + _norm(a, prefix + "key_norm", a.head_dim)
    adapters = []
    for short_name, shape, unit, axis, bias in projections:
        if short_name == "gate" and not a.gated:
            continue
        name, row_unit = prefix + short_name, None if axis else unit
        specs.append(TensorSpec(name + ".weight", shape, "residual" if axis else "normal", unit, axis))
        if bias:
            specs.append(TensorSpec(name + ".bias", shape[:1], "zeros", row_unit))
        if a.lora and short_name in a.lora.targets:
            adapters.append(TensorSpec(name + ".lora_a", (a.lora.rank, shape[1]), "adapter", unit if axis else None, 1))
            adapters.append(TensorSpec(name + ".lora_b", (shape[0], a.lora.rank), "zeros", row_unit))
    return _frozen_under_lora(a, specs) + adapters


def output_tensors(architecture: Architecture) -> list[TensorSpec]:
    """Return the last stage's tensors. With a tied head they include the embedding, which is then held twice."""
    a, width = architecture, architecture.hidden_size
    specs = _norm(a, "final_norm", width) if a.final_norm else []
    if a.lm_head:
        specs.append(TensorSpec(EMBEDDING if a.tied else "head.weight", (a.vocab_size, width), unit="vocab"))
    if a.lm_head and a.head_transform:
        specs += _dense("head_transform", width, width) + _norm(a, "head_norm", width)
        specs.append(TensorSpec("head.bias", (a.vocab_size,), "zeros", "vocab"))
    task_heads = _dense("pooler", width, width) if a.pooler else []
    if a.sentence_head:
        task_heads += _dense("sentence_head", 2, width)
    if a.num_labels:
        task_heads += _dense("classifier", a.num_labels, width)
    if a.score_head == "mlp":
        task_heads += _dense("score_hidden", width, width) + _dense("score", 1, width)
    elif a.score_head:
        task_heads.append(TensorSpec("score.weight", (1, width)))
    rows = _token_rows(a, EMBEDDING if a.tied else "head.weight") if a.lm_head else []
    return _frozen_under_lora(a, specs) + rows + task_heads


def stage_tensors(architecture: Architecture, layers: range, first: bool, last: bool) -> dict[str, TensorSpec]:
    specs = input_tensors(architecture) if first else []
    for layer in layers:
        specs += layer_tensors(architecture, layer)
    if last:
        specs += output_tensors(architecture)
    return {spec.name: spec for spec in specs}


def model_tensors(architecture: Architecture) -> dict[str, TensorSpec]:
    return stage_tensors(architecture, range(architecture.num_layers), first=True, last=True)


def count_parameters(architecture: Architecture) -> int:
    return sum(math.prod(spec.shape) for spec in model_tensors(architecture).values())


def pipeline_rank_tensors(architecture: Architecture, layout: Layout, pp_rank: int) -> dict[str, TensorSpec]:
    specs: dict[str, TensorSpec] = {}
    for stage in layout.stages_of(pp_rank):
        specs |= stage_tensors(architecture, layout.layers_of(stage), stage == 0, stage == layout.num_stages - 1)
    return specs


def placed_weights(architecture: Architecture, layout: Layout) -> Iterator[Placed]:
    """Yield the boxes of the weights that every rank of a layout holds."""
    by_stage = [pipeline_rank_tensors(architecture, layout, pp_rank) for pp_rank in range(layout.pp)]
    for ranks in layout.lines("dp"):
        at = layout.coordinate(ranks[0])
        for spec in by_stage[at.pp].values():
            box = tensor_box(architecture, spec, layout.tp, at.tp)
            yield from (Placed(rank, spec.name, box) for rank in ranks)


def _norm(architecture: Architecture, name: str, width: int) -> list[TensorSpec]:
    gain = TensorSpec(name + ".weight", (width,), "zeros" if architecture.norm_plus_one else "gain")
    return [gain, TensorSpec(name + ".bias", (width,), "zeros")] if architecture.norm == "layernorm" else [gain]


def _token_rows(architecture: Architecture, table: str) -> list[TensorSpec]:
    count = len(architecture.lora.tokens) if architecture.lora else 0
    return [TensorSpec(rows_name(table), (count, architecture.hidden_size), "zeros")] if count else []


def _dense(name: str, outputs: int, inputs: int) -> list[TensorSpec]:
    return [TensorSpec(name + ".weight", (outputs, inputs)), TensorSpec(name + ".bias", (outputs,), "zeros")]


def _frozen_under_lora(architecture: Architecture, specs: list[TensorSpec]) -> list[TensorSpec]:
    return [replace(spec, trainable=False) for spec in specs] if architecture.lora else specs
