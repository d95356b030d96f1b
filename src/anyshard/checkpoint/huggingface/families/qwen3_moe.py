"""Qwen3-MoE: Qwen3 with experts, and no shared one."""

from dataclasses import replace

from anyshard.checkpoint.huggingface.experts import Fused, PerExpert
from anyshard.checkpoint.huggingface.families.llama import read_llama_like
from anyshard.checkpoint.huggingface.families.qwen2_moe import read_qwen_experts, write_qwen_experts
from anyshard.checkpoint.huggingface.families.qwen3 import QWEN3
from anyshard.checkpoint.huggingface.family import Json
from anyshard.checkpoint.huggingface.rope import write_rope
from anyshard.checkpoint.huggingface.routing import switch
from anyshard.config.architecture import Architecture


def _read(config: Json) -> Json:
    bias = switch(config, "attention_bias")
    return {
        **read_llama_like(config, qkv_bias=bias, attention_output_bias=bias),
        "qk_norm": True,
        "sliding_window": config["sliding_window"] if switch(config, "use_sliding_window") else None,
        **read_qwen_experts(config, shared=False),
    }


def _write(architecture: Architecture) -> Json:
    return {
        "attention_bias": architecture.qkv_bias,
        "use_sliding_window": architecture.sliding_window is not None,
        "sliding_window": architecture.sliding_window,
        **write_rope(architecture),
        **write_qwen_experts(architecture, shared=False),
    }


QWEN3_MOE = replace(
    QWEN3,
    model_type="qwen3_moe",
    class_name="Qwen3Moe",
    keys={
        **QWEN3.keys,
        "hidden_size": ("hidden_size", 2048),
        "intermediate_size": ("ffn_hidden_size", 6144),
        "num_hidden_layers": ("num_layers", 24),
        "num_key_value_heads": ("num_kv_heads", 4),
        "head_dim": ("head_dim", None),
        "num_experts": (None, 128),
        "num_experts_per_tok": (None, 8),
        "moe_intermediate_size": (None, 768),
        "decoder_sparse_step": (None, 1),
        "router_aux_loss_coef": (None, 0.001),
    },
    read=_read,
    write=_write,
    aliases={"num_local_experts": "num_experts"},
    experts=(PerExpert(), Fused()),
)
