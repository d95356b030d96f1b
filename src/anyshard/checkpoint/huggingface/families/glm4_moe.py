"""GLM-4.5 to 4.7: DeepSeek-V3's experts, with grouped attention that rotates half of each head."""

from dataclasses import replace

from anyshard.checkpoint.huggingface.families.deepseek_v3 import (
    DEEPSEEK_V3,
    SHARED_EXPERTS,
    read_deepseek_experts,
    write_deepseek_experts,
)
from anyshard.checkpoint.huggingface.families.llama import LLAMA, read_llama_like
from anyshard.checkpoint.huggingface.families.qwen3 import QWEN3
from anyshard.checkpoint.huggingface.family import Json
from anyshard.checkpoint.huggingface.rope import write_rope
from anyshard.checkpoint.huggingface.routing import switch
from anyshard.config.architecture import Architecture


def _read(config: Json) -> Json:
    bias, fraction = switch(config, "attention_bias"), config["partial_rotary_factor"] or 1.0
    return {
        **read_llama_like(config, qkv_bias=bias, rotary_fraction=fraction),
        "qk_norm": switch(config, "use_qk_norm"),
        **read_deepseek_experts(config, "attention"),
    }


def _write(architecture: Architecture) -> Json:
    return {
        "attention_bias": architecture.qkv_bias,
        "use_qk_norm": architecture.qk_norm,
        "partial_rotary_factor": architecture.rotary_fraction,
        **write_rope(architecture),
        **write_deepseek_experts(architecture),
    }


GLM4_MOE = replace(
    DEEPSEEK_V3,
    model_type="glm4_moe",
    class_name="Glm4Moe",
    keys={
        **LLAMA.keys,
        "vocab_size": ("vocab_size", 151552),
        "intermediate_size": ("ffn_hidden_size", 10944),
        "num_hidden_layers": ("num_layers", 46),
        "num_attention_heads": ("num_heads", 96),
        "num_key_value_heads": ("num_kv_heads", 8),
        "max_position_embeddings": ("max_positions", 131072),
        "rms_norm_eps": ("norm_eps", 1e-5),
        "partial_rotary_factor": (None, 0.5),
        "first_k_dense_replace": (None, 1),
        "n_routed_experts": (None, 128),
        "num_experts_per_tok": (None, 8),
        "moe_intermediate_size": (None, 1408),
        "n_shared_experts": (None, 1),
        "n_group": (None, 1),
        "topk_group": (None, 1),
        "norm_topk_prob": (None, True),
        "routed_scaling_factor": (None, 1.0),
    },
    read=_read,
    write=_write,
    layer={**QWEN3.layer, **SHARED_EXPERTS},
    experts_optional=False,
    scores=False,
)
