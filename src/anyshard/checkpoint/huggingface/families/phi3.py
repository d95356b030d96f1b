"""Phi-3, 3.5 and 4: Llama with fused projections, LongRoPE, and perhaps a window and partly rotated heads."""

from dataclasses import replace

from anyshard.checkpoint.huggingface.families.llama import LLAMA
from anyshard.checkpoint.huggingface.family import Json, Module
from anyshard.checkpoint.huggingface.rope import read_rope, write_rope
from anyshard.config.architecture import Architecture


def _read(config: Json) -> Json:
    # The first releases called LongRoPE yarn.
    renamed = {
        key: rope | {"rope_type": "longrope"}
        for key in ("rope_scaling", "rope_parameters")
        if isinstance(rope := config.get(key), dict) and rope.get("rope_type", rope.get("type")) == "yarn"
    }
    biases = dict.fromkeys(("qkv_bias", "attention_output_bias", "mlp_bias"), False)
    rope = read_rope(config | renamed, fraction=config.get("partial_rotary_factor") or 1.0)
    return {"norm": "rmsnorm", "gated": True, **biases, **rope}


def _write(a: Architecture) -> Json:
    # Its config refuses every other scaling.
    scaling = a.rope_scaling if a.rope_scaling and a.rope_scaling.kind == "longrope" else None
    plain = {"original_max_position_embeddings": a.max_positions, "partial_rotary_factor": a.rotary_fraction}
    return plain | write_rope(replace(a, rope_scaling=scaling))


PHI3 = replace(
    LLAMA,
    model_type="phi3",
    class_name="Phi3",
    keys={
        **LLAMA.keys,
        "vocab_size": ("vocab_size", 32064),
        "hidden_size": ("hidden_size", 3072),
        "intermediate_size": ("ffn_hidden_size", 8192),
        "max_position_embeddings": ("max_positions", 4096),
        "original_max_position_embeddings": (None, 4096),
        "rms_norm_eps": ("norm_eps", 1e-5),
        "resid_pdrop": ("hidden_dropout", 0.0),
        "sliding_window": ("sliding_window", None),
    },
    read=_read,
    write=_write,
    layer={
        "input_layernorm": "attention_norm",
        "self_attn.qkv_proj": Module(("query", "key", "value")),
        "self_attn.o_proj": "attention_output",
        "post_attention_layernorm": "mlp_norm",
        "mlp.gate_up_proj": Module(("gate", "up")),
        "mlp.down_proj": "down",
    },
)
