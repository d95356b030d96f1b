"""The logical tensors of a transformer."""

from dataclasses import replace

from anyshard.config.architecture import Architecture
from anyshard.layout.specs import INPUT, OUTPUT, Dim, TensorSpec
from anyshard.model.hosted.adapters import with_adapters
from anyshard.model.hosted.anatomy import HEAD_BIAS, anatomy_of
from anyshard.model.hosted.tensors import class_tensors, places_of
from anyshard.model.lora import frozen_under_lora
from anyshard.model.norm import norm_tensors
from anyshard.model.sublayer import sublayers_of
from anyshard.model.token_rows import rows_name

EMBEDDING = "embedding.weight"
IDS = "ids"
"""The name of the vocabulary's dimension."""


def input_tensors(a: Architecture) -> list[TensorSpec]:
    specs = [_embedding(a, EMBEDDING)]
    tables = {"position": a.max_positions if a.positions == "learned" else 0, "token_type": a.token_types}
    for name, rows in tables.items():
        if rows:
            dims = Dim(rows), Dim(a.hidden_size)
            specs.append(TensorSpec(f"{name}_embedding.weight", dims, "table", partial="sequence_parallel"))
    if a.embedding_norm:
        specs += norm_tensors(a, "embedding_norm", a.hidden_size)
    return frozen_under_lora(a, specs + _token_rows(a, EMBEDDING))


def layer_tensors(a: Architecture, layer: int) -> list[TensorSpec]:
    norms = []
    if a.input_norms:
        norms += ["attention_norm"] if a.block == "parallel_shared_norm" else ["attention_norm", "mlp_norm"]
    if a.output_norms:
        norms += ["attention_output_norm", "mlp_output_norm"]
    specs = [spec for name in norms for spec in norm_tensors(a, f"layers.{layer}.{name}", a.hidden_size)]
    for kind in sublayers_of(a, layer):
        specs += kind.tensors(a, layer)
    return frozen_under_lora(a, specs)


def output_tensors(a: Architecture) -> list[TensorSpec]:
    """With a tied head they include the embedding."""
    width, table = a.hidden_size, EMBEDDING if a.tied else "head.weight"
    specs = norm_tensors(a, "final_norm", width) if a.final_norm else []
    if a.lm_head:
        specs += [_embedding(a, table), *_token_rows(a, table)]
    if a.lm_head and a.head_transform:
        specs += _dense("head_transform", width, width) + norm_tensors(a, "head_norm", width, partial=None)
        specs.append(TensorSpec("head.bias", (vocabulary_dim(a),), "bias", "zeros"))
    specs = frozen_under_lora(a, specs)
    if a.pooler:
        specs += _dense("pooler", width, width)
    if a.sentence_head:
        specs += _dense("sentence_head", 2, width)
    if a.num_labels:
        specs += _dense("classifier", a.num_labels, width)
    return specs + _score_tensors(a)


def depth_tensors(a: Architecture, layer: int) -> list[TensorSpec]:
    """Return what surrounds the block of an extra prediction depth. The first also looks the tokens up for all."""
    prefix, width = f"layers.{layer}.", a.hidden_size
    specs = [_embedding(a, EMBEDDING), *_token_rows(a, EMBEDDING)] if layer == a.num_layers else []
    for name in ("embedding_norm", "hidden_norm", "final_norm"):
        specs += norm_tensors(a, prefix + name, width)
    # Whole on every rank, it needs no collective, and sequence parallelism shares out its work.
    dims = Dim(width), Dim(2 * width)
    specs.append(TensorSpec(prefix + "merge.weight", dims, "matrix", "projection", partial="sequence_parallel"))
    return frozen_under_lora(a, specs)


def model_tensors(a: Architecture) -> dict[str, TensorSpec]:
    if a.hosted:
        return _hosted_tensors(a)
    by_place = {INPUT: input_tensors(a)} | {layer: layer_tensors(a, layer) for layer in range(a.num_layers)}
    by_place |= {layer: depth_tensors(a, layer) + layer_tensors(a, layer) for layer in a.depth_layers}
    specs: dict[str, TensorSpec] = {}
    for place, own in (by_place | {OUTPUT: output_tensors(a)}).items():
        for spec in own:
            specs[spec.name] = replace(spec, used_in=(*specs.get(spec.name, spec).used_in, place))
    return specs


def names_in_depths(a: Architecture) -> list[str]:
    """Return the names of the tensors that only the extra prediction depths use."""
    specs = (spec for layer in a.depth_layers for spec in depth_tensors(a, layer) + layer_tensors(a, layer))
    return [spec.name for spec in specs if spec.name.startswith("layers.")]


def count_parameters(a: Architecture) -> int:
    return sum(spec.numel for spec in model_tensors(a).values())


def vocabulary_dim(a: Architecture) -> Dim:
    return Dim(a.vocab_size, "tp", name=IDS)


def _hosted_tensors(a: Architecture) -> dict[str, TensorSpec]:
    assert a.hosted is not None
    weights, table = anatomy_of(a.hosted).weights, EMBEDDING if a.tied else "head.weight"
    # The table may be narrower than what the head reads, and have rows for tokens that are never predicted.
    rows, width = weights[EMBEDDING].shape
    ids = replace(vocabulary_dim(a), size=a.vocab_size + rows - weights.get("head.weight", weights[EMBEDDING]).shape[0])
    first, last = [TensorSpec(EMBEDDING, (ids, Dim(width)), "embedding"), *_token_rows(a, EMBEDDING)], []
    if a.lm_head:
        last = [_embedding(a, table), *_token_rows(a, table)]
    if a.lm_head and HEAD_BIAS in weights:
        last.append(TensorSpec(HEAD_BIAS, (vocabulary_dim(a),), "bias", "zeros"))
    placed = [replace(spec, used_in=places_of(a.hosted, EMBEDDING)) for spec in first] + with_adapters(
        a, class_tensors(a)
    )
    placed = frozen_under_lora(a, placed + [replace(spec, used_in=(OUTPUT,)) for spec in last])
    specs: dict[str, TensorSpec] = {}
    for spec in placed + [replace(spec, used_in=(OUTPUT,)) for spec in _score_tensors(a)]:
        earlier = specs.get(spec.name)
        specs[spec.name] = replace(earlier, used_in=earlier.used_in + spec.used_in) if earlier else spec
    return specs


def _score_tensors(a: Architecture) -> list[TensorSpec]:
    width = a.hidden_size
    if a.score_head == "mlp":
        return _dense("score_hidden", width, width) + _dense("score", 1, width)
    return [TensorSpec("score.weight", (Dim(1), Dim(width)), "matrix")] if a.score_head else []


def _embedding(a: Architecture, name: str) -> TensorSpec:
    return TensorSpec(name, (vocabulary_dim(a), Dim(a.hidden_size)), "embedding")


def _token_rows(a: Architecture, table: str) -> list[TensorSpec]:
    if not (a.lora and a.lora.tokens):
        return []
    dims = Dim(len(a.lora.tokens)), Dim(a.hidden_size)
    return [TensorSpec(rows_name(table), dims, "adapter", "zeros", partial="always")]


def _dense(name: str, outputs: int, inputs: int) -> list[TensorSpec]:
    weight = TensorSpec(f"{name}.weight", (Dim(outputs), Dim(inputs)), "matrix")
    return [weight, TensorSpec(f"{name}.bias", (Dim(outputs),), "bias", "zeros")]
