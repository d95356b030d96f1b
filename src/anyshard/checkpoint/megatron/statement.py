"""Stating a model in the arguments of one of Megatron's dialects, and refusing what they cannot state."""

import math
from collections.abc import Iterator
from dataclasses import is_dataclass, replace
from typing import Any

from anyshard.checkpoint.megatron import arguments, variants
from anyshard.checkpoint.megatron.arguments import GATES, Args
from anyshard.checkpoint.megatron.names import Naming, flatten
from anyshard.checkpoint.megatron.shards import Sharding
from anyshard.checkpoint.megatron.variants_statement import impossible_fields, variant_args
from anyshard.config.architecture import Architecture, RopeScaling
from anyshard.config.records import write_record
from anyshard.errors import InputError
from anyshard.store.paths import AnyPath

_GATE_NAMES = {activation: name for name, activation in GATES.items()}


def choose_dialect(architecture: Architecture, format: str) -> str:
    """BigScience's fork has the legacy layout too, and is the one that knows BLOOM."""
    a = architecture
    if format == "megatron-legacy" and (
        a.positions == "alibi" or a.embedding_norm or (a.gated and a.activation != "silu")
    ):
        return "bigscience"
    return "epfllm" if format == "epfllm" else "nvidia"


def likely_tokenizer(architecture: Architecture, dialect: str, core: bool) -> str:
    """Megatron's loaders compare this name with their own flag, and a Hugging Face source does not have one."""
    if not architecture.causal:
        return "BertWordPieceLowerCase"
    if architecture.positions == "learned" and not core:
        return "GPT2BPETokenizer"
    if dialect == "epfllm":
        return "FalconTokenizer" if architecture.block.startswith("parallel") else "SentencePieceTokenizer"
    return "PretrainedFromHF" if dialect == "bigscience" else "HuggingFaceTokenizer"


def model_args(architecture: Architecture, dialect: str, core: bool) -> Args:
    """Return the nearest that a dialect's arguments come to a model. `unstated_fields` tells how near that is."""
    a = architecture
    args = {
        "num_layers": a.num_layers,
        "encoder_num_layers": a.num_layers,
        "hidden_size": a.hidden_size,
        "ffn_hidden_size": a.ffn_hidden_size,
        "num_attention_heads": a.num_heads,
        "kv_channels": a.head_dim,
        "max_position_embeddings": a.max_positions,
        "layernorm_epsilon": a.norm_eps,
        "attention_dropout": a.attention_dropout,
        "hidden_dropout": a.hidden_dropout,
        "apply_residual_connection_post_layernorm": a.residual_after_norm,
        "bias_gelu_fusion": a.activation == "gelu_tanh" and a.mlp_bias and not a.gated,
        "bert_binary_head": a.causal or a.sentence_head,
    }
    if dialect == "epfllm":
        return args | _epfllm(a)
    tanh_unfused = a.activation == "gelu_tanh" and not a.mlp_bias
    args["openai_gelu"] = not a.gated and (tanh_unfused or a.head_transform == "gelu_tanh")
    if dialect == "bigscience":
        positions = {"rope": "rotary", "alibi": "alibi"}.get(a.positions, "absolute")
        return args | {"position_embedding_type": positions, "embed_layernorm": a.embedding_norm} | _gate(a)
    return args | _nvidia(a) | (_core_only(a) | variant_args(a) if core else {})


def _gate(a: Architecture) -> Args:
    return {"glu_activation": _GATE_NAMES.get(a.activation) if a.gated else None}


def _scaling(a: Architecture, kind: str) -> float | None:
    return a.rope_scaling.factor if a.rope_scaling and a.rope_scaling.kind == kind else None


def _nvidia(a: Architecture) -> Args:
    return {
        "group_query_attention": a.num_kv_heads != a.num_heads,
        "num_query_groups": a.num_kv_heads,
        "normalization": "RMSNorm" if a.norm == "rmsnorm" else "LayerNorm",
        "norm_epsilon": a.norm_eps,
        "apply_layernorm_1p": a.norm_plus_one,
        "swiglu": a.gated,
        "squared_relu": a.activation == "squared_relu",
        "add_bias_linear": a.mlp_bias,
        "add_qkv_bias": a.qkv_bias,
        "untie_embeddings_and_output_weights": a.lm_head and not a.tied,
        "position_embedding_type": a.positions if a.positions in ("rope", "none") else "learned_absolute",
        "add_position_embedding": True,
        "use_rotary_position_embeddings": a.positions == "rope",
        "rotary_base": int(a.rope_base) if a.rope_base % 1 == 0 else a.rope_base,
        "rotary_percent": a.rotary_fraction,
        "rotary_seq_len_interpolation_factor": _scaling(a, "linear"),
    }


def _core_only(a: Architecture) -> Args:
    windowed = [int(a.window(layer) is not None) for layer in range(a.num_layers + a.prediction_depths)]
    return {
        "layernorm_zero_centered_gamma": a.norm_plus_one,
        "qk_layernorm": a.qk_norm,
        "rotary_interleaved": a.rotary_interleaved,
        "use_rope_scaling": _scaling(a, "llama3") is not None,
        "rope_scaling_factor": _scaling(a, "llama3") or 8.0,
        "window_size": (a.sliding_window - 1, 0) if a.sliding_window else None,
        "window_attn_skip_freq": windowed if a.sliding_window and not all(windowed) else None,
    }


def _epfllm(a: Architecture) -> Args:
    parallel, name = a.block.startswith("parallel"), "gpt"
    if parallel:
        name = "falcon"
    elif a.norm == "rmsnorm" and a.gated and a.positions == "rope" and not a.tied:
        name = "mistral" if a.sliding_window else "llama2"
    return _gate(a) | {
        "model_name": name,
        "num_attention_heads_kv": a.num_kv_heads,
        "use_rms_norm": a.norm == "rmsnorm",
        "use_bias": a.mlp_bias,
        "tie_embed_logits": a.tied or not a.lm_head,
        "position_embedding_type": "rotary" if a.positions == "rope" else "absolute",
        "rope_theta": a.rope_base,
        "rope_scaling_factor": _scaling(a, "linear") or 1.0,
        "sliding_window_size": a.sliding_window - 1 if a.sliding_window else None,
        "parallel_attn": parallel,
        "parallel_layernorm": a.block == "parallel",
        "use_post_ln": a.block == "post_norm",
        "apply_residual_connection_post_layernorm": a.residual_after_norm or a.block == "post_norm",
        "lima_dropout": a.lima_dropout,
    }


def check_format(a: Architecture, format: str, source: AnyPath) -> None:
    """Refuse what can be told without stating the model."""
    kinds = {spec.name for block in a.block_pattern for spec in (block.mixer, block.feed_forward)}
    found = [f"{kind} layers" for kind in sorted(kinds - {"attention", "latent", "mlp", "experts"})]
    if found := found + impossible_fields(a):
        raise _inexpressible(format, source, found)
    parts = {"experts": a.experts, "latent attention": a.latent, "extra prediction depths": a.prediction_depths}
    if format != "megatron-dist" and (found := [name for name, part in parts.items() if part]):
        raise InputError(
            f"--to {format} is not written for {' or '.join(found)}, as in {source}; use --to megatron-dist."
        )


def unstated_fields(args: Args, dialect: str, naming: Naming, sharding: Sharding, format: str, source: AnyPath) -> Args:
    """Read the model back as a reader would. Return the harmless differences as JSON, and refuse any other."""
    a = naming.architecture
    outer = naming.stage(range(0), first=True, last=True, copy_embedding=False, depths=False)
    shapes = flatten({naming.key(parameter): sharding.shard(parameter, 0).shape for parameter in outer})
    present = {name: value for name, value in args.items() if value is not None}
    try:
        stated = variants.describe(
            present, dialect, naming.core, sharding.padded_vocab_size, arguments.heads_of(shapes)
        )
    except InputError as error:
        raise InputError(f"--to {format} cannot express the model in {source}: {error}") from None
    differing, harmless = (
        [name for name, value in vars(a).items() if value != getattr(stated, name)],
        _harmless(a, stated),
    )
    if refused := [name for name in differing if name not in harmless]:
        listed = [text for name in refused for text in _differences(name, getattr(a, name), getattr(stated, name))]
        raise _inexpressible(format, source, listed)
    # A later field at its default is not in the JSON, though the arguments may state another value.
    return {name: write_record(getattr(a, name)) for name in differing}


def _inexpressible(format: str, source: AnyPath, found: list[str]) -> InputError:
    return InputError(
        f"--to {format} cannot express the model in {source}, which has {', '.join(found)}; choose another format."
    )


def _differences(name: str, wanted: Any, stated: Any) -> Iterator[str]:
    if name in ("experts", "latent") and is_dataclass(wanted) and is_dataclass(stated):
        yield from (f"{name}.{key} = {value}" for key, value in vars(wanted).items() if value != getattr(stated, key))
    else:
        yield f"{name} = {wanted}"


def _harmless(wanted: Architecture, stated: Architecture) -> set[str]:
    names = wanted.idle_fields(stated) | {"vocab_size"}
    if _in_effect(wanted.rope_scaling) == _in_effect(stated.rope_scaling):
        names.add("rope_scaling")
    if math.isclose(*(a.score_scale or a.head_dim**-0.5 for a in (wanted, stated)), rel_tol=1e-9):
        names.add("score_scale")
    if wanted.latent and replace(wanted.latent, interleaved=True) == stated.latent:
        names.add("latent")  # The rows are written in Megatron's order.
    if all(wanted.block_spec(layer) == stated.block_spec(layer) for layer in range(wanted.num_layers)):
        names.add("block_pattern")
    if not wanted.qk_norm:
        names.add("qk_norm_whole")
    if not wanted.lm_head:
        # ChatLearn's reward model is a GPT whose tied head goes unused.
        names.add("lm_head")
    if wanted.block == "post_norm":
        names.add("residual_after_norm")
    return names


def _in_effect(scaling: RopeScaling | None) -> Any:
    if scaling is None or scaling.kind == "linear":
        return scaling.factor if scaling else 1.0
    if scaling.kind == "yarn":
        growth = round(scaling.attention_factor or variants.yarn_growth(scaling.factor, 1), 9)
        return 1.0 if scaling.factor == growth == 1 else replace(scaling, attention_factor=growth)
    return replace(scaling, beta_fast=0, beta_slow=0, attention_factor=None) if scaling.kind == "llama3" else scaling
