"""Qwen3-Next: gated-delta layers among layers of gated attention, with Qwen2-MoE's experts."""

from dataclasses import replace

from anyshard.checkpoint.huggingface.experts import Fused, PerExpert
from anyshard.checkpoint.huggingface.families.llama import LLAMA
from anyshard.checkpoint.huggingface.families.qwen2_moe import SHARED_EXPERT, read_qwen_experts, write_qwen_experts
from anyshard.checkpoint.huggingface.family import Json, Module, unsupported, values_of
from anyshard.checkpoint.huggingface.rope import read_rope, write_rope
from anyshard.checkpoint.huggingface.routing import layers_of, switch
from anyshard.config.architecture import Architecture, pattern_of
from anyshard.config.layers import Delta

_MIXERS = {"linear_attention": "delta", "full_attention": "attention"}
_DELTA_KEYS = {
    "linear_num_key_heads": ("key_heads", 16),
    "linear_num_value_heads": ("value_heads", 32),
    "linear_key_head_dim": ("key_dim", 128),
    "linear_value_head_dim": ("value_dim", 128),
    "linear_conv_kernel_dim": ("taps", 4),
}
"""The field of `Delta` that each key gives, and the key's default."""
HYBRID_LAYER: dict[str, str | Module] = {
    **LLAMA.layer,
    "self_attn.q_proj": Module(("query", "attention_gate"), groups=lambda a: a.num_heads),
    "self_attn.q_norm": "query_norm",
    "self_attn.k_norm": "key_norm",
    "linear_attn.conv1d": Module(("delta.query_filter", "delta.key_filter", "delta.value_filter")),
    "linear_attn.out_proj": "delta.attention_output",
}
"""All but the experts, and the projections into a gated-delta layer."""


def read_hybrid(config: Json, feed_forward: Json) -> Json:
    """feed_forward: the fields of the experts, if there are any."""
    layers, bias, mixers = layers_of(config), switch(config, "attention_bias"), _mixers(config)
    pattern = feed_forward.get("block_pattern")
    kinds = [pattern[layer % len(pattern)].feed_forward.name if pattern else "mlp" for layer in layers]
    sizes = {field: size for (field, _), size in zip(_DELTA_KEYS.values(), values_of(config, *_DELTA_KEYS))}
    for key in ("hidden_act", "output_gate_type"):
        if "delta" in mixers and config.get(key) not in ("silu", "swish", None):
            raise unsupported(key, config[key], "Gated-delta layers have only silu.")
    return {
        "norm": "rmsnorm",
        "norm_plus_one": True,
        "gated": True,
        "qk_norm": True,
        "attention_gate": True,
        "qkv_bias": bias,
        "attention_output_bias": bias,
        "mlp_bias": False,
        # Text has the same position on all three axes of mrope, which is then the usual rotation.
        **read_rope(config, fraction=config.get("partial_rotary_factor") or 0.25),
        **feed_forward,
        "block_pattern": pattern_of(mixers, kinds),
        "delta": Delta(**sizes) if "delta" in mixers else None,
    }


def write_hybrid(architecture: Architecture) -> Json:
    a = architecture
    linear = [a.block_spec(layer).mixer.name == "delta" for layer in range(a.num_layers)]
    return {
        "hidden_act": "silu",
        "attention_bias": a.qkv_bias,
        "layer_types": ["linear_attention" if is_linear else "full_attention" for is_linear in linear],
        "partial_rotary_factor": a.rotary_fraction,
        **{key: getattr(a.delta, field, default) for key, (field, default) in _DELTA_KEYS.items()},
        **write_rope(a),
    }


def _mixers(config: Json) -> list[str]:
    layers, kinds = layers_of(config), config.get("layer_types")
    if kinds is None:
        (interval,) = values_of(config, "full_attention_interval")
        return ["delta" if (layer + 1) % interval else "attention" for layer in layers]
    if not isinstance(kinds, list) or len(kinds) != len(layers) or any(kind not in list(_MIXERS) for kind in kinds):
        raise unsupported("layer_types", kinds, f"Give {' or '.join(_MIXERS)} for each of the {len(layers)} layers.")
    return [_MIXERS[kind] for kind in kinds]


def _by_key_head(*names: str) -> Module:
    return Module(tuple(f"delta.{name}" for name in names), groups=lambda a: a.delta.key_heads if a.delta else 1)


QWEN3_NEXT = replace(
    LLAMA,
    model_type="qwen3_next",
    class_name="Qwen3Next",
    keys={
        **{key: value for key, value in LLAMA.keys.items() if key != "mlp_bias"},
        "vocab_size": ("vocab_size", 151936),
        "hidden_size": ("hidden_size", 2048),
        "intermediate_size": ("ffn_hidden_size", 5632),
        "num_hidden_layers": ("num_layers", 48),
        "num_attention_heads": ("num_heads", 16),
        "num_key_value_heads": ("num_kv_heads", 2),
        "head_dim": ("head_dim", 256),
        "max_position_embeddings": ("max_positions", 32768),
        "full_attention_interval": (None, 4),
        **{key: (None, default) for key, (_, default) in _DELTA_KEYS.items()},
        "num_experts": (None, 512),
        "num_experts_per_tok": (None, 10),
        "moe_intermediate_size": (None, 512),
        "shared_expert_intermediate_size": (None, 512),
        "decoder_sparse_step": (None, 1),
        "norm_topk_prob": (None, True),
        "router_aux_loss_coef": (None, 0.001),
    },
    read=lambda config: read_hybrid(config, read_qwen_experts(config, shared=True)),
    write=lambda architecture: write_hybrid(architecture) | write_qwen_experts(architecture, shared=True),
    required={"attn_output_gate": True, "use_sliding_window": False, "is_causal": True},
    layer={
        **HYBRID_LAYER,
        **SHARED_EXPERT,
        "linear_attn.in_proj_qkvz": _by_key_head("query", "key", "value", "attention_gate"),
        "linear_attn.in_proj_ba": _by_key_head("write", "decay"),
    },
    layer_tensors={
        "linear_attn.A_log": "delta.log_rate",
        "linear_attn.dt_bias": "delta.step_bias",
        "linear_attn.norm.weight": "delta.gain",
    },
    experts=(PerExpert(), Fused()),
)
