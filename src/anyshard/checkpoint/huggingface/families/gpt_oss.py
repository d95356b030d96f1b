"""GPT-OSS: attention sinks, a window in every other layer, biases throughout, and experts with a clamped gate."""

from dataclasses import replace

from anyshard.checkpoint.huggingface.experts import Fused
from anyshard.checkpoint.huggingface.families.llama import LLAMA, read_llama_like
from anyshard.checkpoint.huggingface.families.qwen2 import read_window, write_window
from anyshard.checkpoint.huggingface.family import Json
from anyshard.checkpoint.huggingface.rope import write_rope
from anyshard.checkpoint.huggingface.routing import amount, layers_of, read_experts, switch, write_experts
from anyshard.config.architecture import Architecture

_SIZES = "num_local_experts", "intermediate_size"
_WINDOW, _LIMIT = 128, 7.0
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def _read(config: Json) -> Json:
    bias = switch(config, "attention_bias")
    if config.get("rope_parameters") is None:
        config = config | {"rope_parameters": _YARN}
    alternating = ["full_attention" if layer % 2 else "sliding_attention" for layer in layers_of(config)]
    return {
        **read_llama_like(config, qkv_bias=bias, attention_output_bias=bias),
        **read_window(config | {"use_sliding_window": True, "layer_types": config.get("layer_types") or alternating}),
        **read_experts(config, *_SIZES),
        "sinks": "learned",
        "mlp_bias": True,
        "activation": "quick_gelu",
        "activation_clamp": amount(config, "swiglu_limit"),
        "glu_offset": 1.0,
    }


def _write(architecture: Architecture) -> Json:
    a, rope = architecture, write_rope(architecture)
    return {
        **rope,
        # Here null stands for the release's YaRN.
        "rope_scaling": rope["rope_scaling"] or {"rope_type": "default"},
        "attention_bias": a.qkv_bias,
        "sliding_window": a.sliding_window or _WINDOW,
        "layer_types": write_window(a)["layer_types"],
        "swiglu_limit": float(a.activation_clamp or _LIMIT),
        **write_experts(a, *_SIZES),
    }


GPT_OSS = replace(
    LLAMA,
    model_type="gpt_oss",
    class_name="GptOss",
    keys={
        # The releases say that `hidden_act` is silu, and nothing reads it.
        **{key: value for key, value in LLAMA.keys.items() if key != "hidden_act"},
        "vocab_size": ("vocab_size", 201088),
        "hidden_size": ("hidden_size", 2880),
        "intermediate_size": ("ffn_hidden_size", 2880),
        "num_hidden_layers": ("num_layers", 36),
        "num_attention_heads": ("num_heads", 64),
        "num_key_value_heads": ("num_kv_heads", 8),
        "head_dim": ("head_dim", 64),
        "max_position_embeddings": ("max_positions", 131072),
        "rms_norm_eps": ("norm_eps", 1e-5),
        "rope_theta": (None, 150000.0),
        "attention_bias": (None, True),
        "sliding_window": (None, _WINDOW),
        "swiglu_limit": (None, _LIMIT),
        "num_local_experts": (None, 128),
        "num_experts_per_tok": (None, 4),
        "router_aux_loss_coef": (None, 0.001),
    },
    read=_read,
    write=_write,
    required={**LLAMA.required, "swiglu_alpha": 1.702},
    aliases={"num_experts": "num_local_experts"},
    layer_tensors={"self_attn.sinks": "sinks.weight"},
    experts=(Fused("mlp.router", transposed=True, interleaved=True),),
)
