"""Gemma 2: gains stored minus one, norms on both sides of each branch, soft caps, and a window in every other layer."""

from dataclasses import replace

from anyshard.checkpoint.huggingface.families.llama import LLAMA, read_llama_like
from anyshard.checkpoint.huggingface.family import Json, positive
from anyshard.checkpoint.huggingface.layer_types import read_layer_types, write_layer_types
from anyshard.checkpoint.huggingface.rope import write_rope
from anyshard.config.architecture import Architecture


def read_gemma_like(config: Json) -> Json:
    bias, scalar = config["attention_bias"], positive(config, "query_pre_attn_scalar")
    return read_llama_like(config, qkv_bias=bias, attention_output_bias=bias) | {
        "norm_plus_one": True,
        "output_norms": True,
        "embedding_scale": positive(config, "hidden_size") ** 0.5,
        "score_scale": None if scalar == config["head_dim"] else scalar**-0.5,
        "score_cap": config["attn_logit_softcapping"],
        "logit_cap": config["final_logit_softcapping"],
    }


def write_gemma_like(a: Architecture) -> Json:
    config: Json = {
        "attention_bias": a.qkv_bias,
        "query_pre_attn_scalar": max(round(a.score_scale**-2), 1) if a.score_scale else a.head_dim,
        "attn_logit_softcapping": a.score_cap and float(a.score_cap),
        "final_logit_softcapping": a.logit_cap and float(a.logit_cap),
    }
    if a.activation == "gelu_tanh":
        # Inference servers accept only this of its names.
        config |= dict.fromkeys(("hidden_activation", "hidden_act"), "gelu_pytorch_tanh")
    return config | write_layer_types(a)


GEMMA2 = replace(
    LLAMA,
    model_type="gemma2",
    class_name="Gemma2",
    keys={
        **{key: value for key, value in LLAMA.keys.items() if key != "hidden_act"},
        "vocab_size": ("vocab_size", 256000),
        "hidden_size": ("hidden_size", 2304),
        "intermediate_size": ("ffn_hidden_size", 9216),
        "num_hidden_layers": ("num_layers", 26),
        "num_attention_heads": ("num_heads", 8),
        "num_key_value_heads": ("num_kv_heads", 4),
        "head_dim": ("head_dim", 256),
        "hidden_activation": ("activation", "gelu_pytorch_tanh"),
        "max_position_embeddings": ("max_positions", 8192),
        "tie_word_embeddings": ("tied", True),
        "query_pre_attn_scalar": (None, 256),
        "sliding_window": (None, 4096),
        "attn_logit_softcapping": (None, 50.0),
        "final_logit_softcapping": (None, 30.0),
    },
    read=lambda config: read_gemma_like(config) | read_layer_types(config, lambda layer: layer % 2 == 0),
    write=lambda a: write_gemma_like(a) | write_rope(a),
    required={**LLAMA.required, "use_bidirectional_attention": False},
    layer={
        **LLAMA.layer,
        "post_attention_layernorm": "attention_output_norm",
        "pre_feedforward_layernorm": "mlp_norm",
        "post_feedforward_layernorm": "mlp_output_norm",
    },
)
