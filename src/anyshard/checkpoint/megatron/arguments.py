"""The `args` of a Megatron checkpoint, and the model that they describe."""

import json
import math
from collections.abc import Mapping
from typing import Any

from anyshard.checkpoint.megatron.archive import damaged, dtype_named
from anyshard.checkpoint.megatron.unpickle import Instance, attributes
from anyshard.config.architecture import Architecture, RopeScaling
from anyshard.config.records import check_version
from anyshard.errors import InputError
from anyshard.store.paths import AnyPath

Args = dict[str, Any]
"""Plain JSON values. An argument that was None, or that has no plain form, is absent."""

RECORD = "anyshard"
"""The argument in which an export keeps, as JSON, what Megatron has no argument for."""
RECORD_VERSION = 4
GATES = {"swiglu": "silu", "geglu": "gelu", "reglu": "relu", "liglu": "identity"}
_POSITIONS = {
    1: "rope",
    2: "learned",
    3: "alibi",
    "rotary": "rope",
    "absolute": "learned",
    "learned_absolute": "learned",
}
_ONLY_EPFLLM = {"num_attention_heads_kv", "use_rms_norm", "tie_embed_logits", "parallel_attn", "use_bias"}
_ONLY_BIGSCIENCE = {"embed_layernorm", "glu_activation", "pad_vocab_size_to", "pp_partition_method"}
_UNSUPPORTED = (
    "moe_latent_size",
    "moe_apply_probs_on_input",
    "moe_mlp_glu_interleave_size",
    "moe_router_topk_limited_devices",
    "mtp_use_repeated_layer",
    "mtp_detach_heads",
    "is_hybrid_model",
    "hybrid_override_pattern",
    "hybrid_layer_pattern",
    "use_mup",
    "enable_mhc_connections",
    "enable_hyper_connections",
    "experimental_attention_variant",
    "heterogeneous_layers_config_path",
    "decoder_num_layers",
    "retro_add_retriever",
    "qk_l2_norm",
)
_ONLY_IN_CORE = (
    *("num_experts", "multi_latent_attention", "mtp_num_layers", "attention_output_gate", "no_rope_freq"),
    *("quick_geglu", "glu_linear_offset", "activation_func_clamp_value"),
)
"""Megatron-DeepSpeed and the legacy models have other layers under some of these names."""
MAX_STORED_LAYERS = 4096
_LIMITS = {"num_layers": MAX_STORED_LAYERS, "num_attention_heads": 4096, "num_experts": 1 << 16, "mtp_num_layers": 64}
_LIMITS |= dict.fromkeys(("expert_model_parallel_size", "expert_tensor_parallel_size"), 4096)
_MAX_ARGS = 4096


def read_args(saved: Mapping[str, Any], path: AnyPath) -> tuple[Args, str]:
    """Return the plain arguments of a file's top-level dict, and the dialect that they are in."""
    stored = attributes(saved.get("args"))
    if not stored:
        raise InputError(
            f"{path} holds no `args`, so its number of heads and its activation are unknown; "
            "load it in Megatron and save it again."
        )
    if len(stored) > _MAX_ARGS:
        raise damaged(path, f"it has {len(stored)} arguments")
    args = {name: plain for name, value in stored.items() if (plain := _plain(value)) is not None}
    if _ONLY_EPFLLM & stored.keys():
        return args, "epfllm"
    if _ONLY_BIGSCIENCE & stored.keys():
        return args, "bigscience"
    return args, "varuna" if "varuna" in stored else "nvidia"


def _plain(value: Any, nested: bool = False) -> Any:
    if isinstance(value, Instance) and len(value.args) == 1 and isinstance(value.args[0], int | str):
        return value.args[0]  # An enum is pickled as a call with its value.
    if isinstance(value, list | tuple) and not nested and len(value) <= _MAX_ARGS:
        return [_plain(item, nested=True) for item in value]
    if dtype := dtype_named(value):
        return str(dtype).removeprefix("torch.")
    return value if isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value)) else None


def first(args: Mapping[str, Any], *names: str, default: Any = None) -> Any:
    """Return the first of several spellings that is there."""
    return next((args[name] for name in names if args.get(name) is not None), default)


def count(args: Args, *names: str, default: int | None = None) -> int:
    """Return a positive whole argument. Sizes decide how much work a file can ask for, so they are bounded."""
    value = first(args, *names, default=default)
    if type(value) is not int or not 0 < value <= _LIMITS.get(names[0], 1 << 31):
        raise ValueError(f"its argument {names[0]} is {value!r:.40}")
    return value


def parallel_sizes(args: Args) -> tuple[int, int]:
    tp = count(args, "tensor_model_parallel_size", "model_parallel_size", default=1)
    return tp, count(args, "pipeline_model_parallel_size", default=1)


def read_record(args: Args, path: AnyPath) -> dict[str, Any]:
    try:
        record: dict[str, Any] = json.loads(args.get(RECORD, "{}"))
    except RecursionError:
        raise damaged(path, f"its argument {RECORD} is nested too deeply") from None
    check_version(record.get("version", 1), RECORD_VERSION, path)
    return record


def check_supported(args: Args, path: AnyPath, core: bool = True) -> None:
    names = _UNSUPPORTED if core else _UNSUPPORTED + _ONLY_IN_CORE
    found = [name for name in names if args.get(name) and args[name] != [1]]
    usual = {} if core else {"softmax_type": "vanilla"}
    if not args.get("multi_latent_attention"):
        usual["rope_type"] = "rope"
    found += [name for name, value in usual.items() if args.get(name, value) != value]
    # YaRN's settings have not always been among the arguments.
    yarn = ("yarn",) if core and "yarn_original_max_position_embeddings" in args else ()
    if args.get("position_embedding_type", 1) not in (*_POSITIONS, "rope", "alibi", "none", *yarn):
        found.append("position_embedding_type")
    if args.get("use_post_ln") and not args.get("apply_residual_connection_post_layernorm"):
        found.append("use_post_ln")
        args = args | {"use_post_ln": "True without apply_residual_connection_post_layernorm"}
    if found:
        listed = ", ".join(f"{name} = {args[name]!s:.60}" for name in found)
        raise InputError(f"{path} holds a kind of model that anyshard does not support: it has {listed}.")


def architecture_of(args: Args, dialect: str, vocab_size: int, heads: Mapping[str, Any]) -> Architecture:
    """Describe the model. No argument tells BERT from GPT, so `heads` has the fields that overrule them."""
    width, num_heads = count(args, "hidden_size"), count(args, "num_attention_heads")
    groups = args.get("num_query_groups", 1) if args.get("group_query_attention") else num_heads
    rms = args.get("use_rms_norm") or args.get("normalization") in ("RMSNorm", "rmsnorm")
    bias = bool(first(args, "add_bias_linear", "use_bias", default=dialect != "epfllm"))
    dropout = float(args.get("hidden_dropout", 0.1))
    block = "post_norm" if args.get("use_post_ln") else "pre_norm"
    if args.get("parallel_attn"):
        block = "parallel" if args.get("parallel_layernorm") else "parallel_shared_norm"
    fields = {
        "num_layers": count(args, "num_layers", "encoder_num_layers"),
        "hidden_size": width,
        "ffn_hidden_size": count(args, "ffn_hidden_size", default=4 * width),
        "num_heads": num_heads,
        "num_kv_heads": count(args, "num_attention_heads_kv", "num_key_value_heads", default=groups),
        "head_dim": count(args, "kv_channels", default=width // num_heads),
        "vocab_size": vocab_size,
        "max_positions": count(args, "max_position_embeddings", "seq_length"),
        "norm": "rmsnorm" if rms else "layernorm",
        "norm_eps": float(first(args, "norm_epsilon", "layernorm_epsilon", default=1e-5)),
        "norm_plus_one": bool(args.get("layernorm_zero_centered_gamma") or args.get("apply_layernorm_1p")),
        "qk_norm": bool(args.get("qk_layernorm")),
        "embedding_norm": bool(args.get("embed_layernorm")),
        "block": block,
        "final_norm": block != "post_norm",
        "residual_after_norm": block != "post_norm" and bool(args.get("apply_residual_connection_post_layernorm")),
        "qkv_bias": bias or bool(args.get("add_qkv_bias")),
        "attention_output_bias": bias,
        "mlp_bias": bias,
        "tied": bool(args.get("tie_embed_logits", True)) and not args.get("untie_embeddings_and_output_weights"),
        "embedding_dropout": dropout,
        "hidden_dropout": dropout,
        "attention_dropout": float(args.get("attention_dropout", 0.1)),
        "lima_dropout": bool(args.get("lima_dropout")),
    }
    fields |= _activation(args, dialect, bias) | _positions(args, dialect) | _window(args) | dict(heads)
    fields["norm_before_positions"] = fields["embedding_norm"] and fields["positions"] == "learned"
    if fields.get("head_transform") and args.get("openai_gelu"):
        fields["head_transform"] = "gelu_tanh"
    return Architecture(**fields)  # type: ignore[arg-type]


def heads_of(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
    """Return the Architecture fields that the shapes under a model's flattened keys reveal."""
    types = shapes.get("language_model.embedding.tokentype_embeddings.weight", (0,))[0]
    fields: dict[str, Any] = {"token_types": types}
    if "pooler_head.dense2.weight" in shapes:
        fields["score_head"] = "mlp"
    if "language_model.pooler.dense.weight" in shapes:
        fields |= {"causal": False, "pooler": True, "lm_head": False, "sentence_head": "binary_head.weight" in shapes}
        fields["num_labels"] = shapes.get("classification_head.weight", (0,))[0]
    if "lm_head.dense.weight" in shapes:
        fields |= {"causal": False, "lm_head": True, "head_transform": "gelu"}
    return fields


def _activation(args: Args, dialect: str, bias: bool) -> dict[str, Any]:
    if gate := "swiglu" if args.get("swiglu") else args.get("glu_activation"):
        return {"gated": True, "activation": GATES[gate]}
    if args.get("squared_relu"):
        return {"activation": "squared_relu"}
    # Releases with --openai-gelu and no fused kernel yet computed the exact form.
    fused = args.get("bias_gelu_fusion", dialect != "epfllm" and "openai_gelu" not in args)
    return {"activation": "gelu_tanh" if args.get("openai_gelu") or (fused and bias) else "gelu"}


def _positions(args: Args, dialect: str) -> dict[str, Any]:
    kind = "rope" if args.get("use_rotary_position_embeddings") else args.get("position_embedding_type")
    kind = "rope" if kind == "yarn" else _POSITIONS.get(kind, kind)
    kind = kind or ("learned" if args.get("add_position_embedding", True) else "none")
    if kind != "rope":
        return {"positions": kind}
    linear = args.get("rope_scaling_factor" if dialect == "epfllm" else "rotary_seq_len_interpolation_factor", 1)
    scaling = RopeScaling("linear", float(linear)) if linear != 1 else None
    if args.get("use_rope_scaling"):
        if scaling:
            raise ValueError("it scales rotary positions in two ways at once")
        scaling = RopeScaling("llama3", float(args.get("rope_scaling_factor", 8)))
    return {
        "positions": "rope",
        "rope_base": float(first(args, "rotary_base", "rope_theta", default=10000)),
        "rotary_fraction": float(args.get("rotary_percent", 1)),
        "rotary_interleaved": bool(args.get("rotary_interleaved")),
        "rope_scaling": scaling,
    }


def _window(args: Args) -> dict[str, Any]:
    earlier = args["window_size"][0] if args.get("window_size") else args.get("sliding_window_size")
    if earlier is None or earlier < 0:
        return {}
    layers, pattern = range(count(args, "num_layers", "encoder_num_layers")), args.get("window_attn_skip_freq")
    if isinstance(pattern, list):
        full = tuple(layer for layer in layers if not pattern[layer])
    else:
        full = tuple(layer for layer in layers if pattern and (layer + 1) % int(pattern) == 0)
    return {"sliding_window": int(earlier) + 1, "full_attention_layers": full}
