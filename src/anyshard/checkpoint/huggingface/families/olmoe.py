"""OLMoE: experts in every layer, and norms over the whole of the query and key projections."""

from dataclasses import replace

from anyshard.checkpoint.huggingface.experts import Fused, PerExpert
from anyshard.checkpoint.huggingface.families.llama import LLAMA, read_llama_like
from anyshard.checkpoint.huggingface.families.qwen3 import QWEN3
from anyshard.checkpoint.huggingface.family import Json
from anyshard.checkpoint.huggingface.rope import write_rope
from anyshard.checkpoint.huggingface.routing import experts_of, read_experts, switch, write_experts
from anyshard.config.architecture import Architecture

_SIZES = "num_experts", "intermediate_size"


def _read(config: Json) -> Json:
    bias = switch(config, "attention_bias")
    return {
        **read_llama_like(config, qkv_bias=bias, attention_output_bias=bias),
        "qk_norm": True,
        "qk_norm_whole": True,
        "clip_qkv": config.get("clip_qkv"),
        **read_experts(config, *_SIZES, normalized=switch(config, "norm_topk_prob")),
    }


def _write(architecture: Architecture) -> Json:
    return {
        "attention_bias": architecture.qkv_bias,
        "clip_qkv": architecture.clip_qkv,
        "norm_topk_prob": experts_of(architecture).normalized,
        **write_rope(architecture),
        **write_experts(architecture, *_SIZES),
    }


OLMOE = replace(
    LLAMA,
    model_type="olmoe",
    class_name="Olmoe",
    keys={
        # Its norms are sized for heads that make up the hidden size.
        **{key: value for key, value in LLAMA.keys.items() if key != "head_dim"},
        "vocab_size": ("vocab_size", 50304),
        "hidden_size": ("hidden_size", 2048),
        "intermediate_size": ("ffn_hidden_size", 2048),
        "num_hidden_layers": ("num_layers", 16),
        "num_attention_heads": ("num_heads", 16),
        "max_position_embeddings": ("max_positions", 4096),
        "rms_norm_eps": ("norm_eps", 1e-5),
        "num_experts": (None, 64),
        "num_experts_per_tok": (None, 8),
        "router_aux_loss_coef": (None, 0.01),
    },
    read=_read,
    write=_write,
    aliases={"num_local_experts": "num_experts"},
    layer=QWEN3.layer,
    experts=(PerExpert(), Fused()),
    scores=False,
)
