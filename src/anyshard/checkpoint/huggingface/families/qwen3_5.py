"""Qwen3.5, dense and with experts: Qwen3-Next with the projections into a gated-delta layer stored apart."""

from dataclasses import replace

from anyshard.checkpoint.huggingface.families.qwen2_moe import SHARED_EXPERT, read_qwen_experts
from anyshard.checkpoint.huggingface.families.qwen3_next import HYBRID_LAYER, QWEN3_NEXT, read_hybrid, write_hybrid
from anyshard.checkpoint.huggingface.family import Json, Module
from anyshard.checkpoint.huggingface.routing import experts_of, write_experts
from anyshard.config.architecture import Architecture

_LAYER = {
    **HYBRID_LAYER,
    "linear_attn.in_proj_qkv": Module(("delta.query", "delta.key", "delta.value")),
    "linear_attn.in_proj_z": "delta.attention_gate",
    "linear_attn.in_proj_b": "delta.write",
    "linear_attn.in_proj_a": "delta.decay",
}
_FIXED_ROUTING = {"decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": True}
"""Qwen3-Next's keys that this family has only one value of."""


def _read_with_experts(config: Json) -> Json:
    return read_hybrid(config, read_qwen_experts(config | _FIXED_ROUTING, shared=True))


def _write_with_experts(architecture: Architecture) -> Json:
    return {
        **write_hybrid(architecture),
        **write_experts(architecture, "num_experts", "moe_intermediate_size"),
        "shared_expert_intermediate_size": experts_of(architecture).shared_width,
    }


QWEN3_5_MOE_TEXT = replace(
    QWEN3_NEXT,
    model_type="qwen3_5_moe_text",
    class_name="Qwen3_5Moe",
    keys={
        **{key: value for key, value in QWEN3_NEXT.keys.items() if key not in ("intermediate_size", *_FIXED_ROUTING)},
        "vocab_size": ("vocab_size", 248320),
        "num_hidden_layers": ("num_layers", 40),
        "num_experts": (None, 256),
        "num_experts_per_tok": (None, 8),
    },
    read=_read_with_experts,
    write=_write_with_experts,
    required={**QWEN3_NEXT.required, **_FIXED_ROUTING},
    layer={**_LAYER, **SHARED_EXPERT},
    scores=False,
)
QWEN3_5_TEXT = replace(
    QWEN3_NEXT,
    model_type="qwen3_5_text",
    class_name="Qwen3_5",
    keys={
        **QWEN3_5_MOE_TEXT.keys,
        "hidden_size": ("hidden_size", 4096),
        "intermediate_size": ("ffn_hidden_size", 12288),
        "num_hidden_layers": ("num_layers", 32),
        "num_key_value_heads": ("num_kv_heads", 4),
    },
    read=lambda config: read_hybrid(config, {}),
    write=write_hybrid,
    layer=_LAYER,
    experts=(),
)
