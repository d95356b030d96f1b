"""GLM-4.7-Flash: DeepSeek-V3 with a list that says which layers have experts."""

from dataclasses import replace

from anyshard.checkpoint.huggingface.families.deepseek_v3 import (
    DEEPSEEK_V3,
    read_deepseek_experts,
    read_latent_attention,
)
from anyshard.checkpoint.huggingface.family import Json, unsupported
from anyshard.checkpoint.huggingface.routing import dense_layers, layers_of
from anyshard.config.architecture import Architecture


def _read(config: Json) -> Json:
    layers = layers_of(config)
    kinds = config.get("mlp_layer_types") or ["sparse" if layer else "dense" for layer in layers]
    if len(kinds) != len(layers) or set(kinds) - {"dense", "sparse"}:
        raise unsupported("mlp_layer_types", kinds, f'Give "dense" or "sparse" for each of the {len(layers)} layers.')
    experts = read_deepseek_experts(config, "latent", lambda layer: kinds[layer] == "sparse")
    return read_latent_attention(config) | experts


def _write(architecture: Architecture) -> Json:
    dense = dense_layers(architecture)
    kinds = ["dense" if layer in dense else "sparse" for layer in range(architecture.num_layers)]
    return DEEPSEEK_V3.write(architecture) | {"mlp_layer_types": kinds}


GLM4_MOE_LITE = replace(
    DEEPSEEK_V3,
    model_type="glm4_moe_lite",
    class_name="Glm4MoeLite",
    keys={
        **DEEPSEEK_V3.keys,
        "vocab_size": ("vocab_size", 154880),
        "hidden_size": ("hidden_size", 2048),
        "intermediate_size": ("ffn_hidden_size", 10240),
        "num_hidden_layers": ("num_layers", 47),
        "num_attention_heads": ("num_heads", 20),
        "max_position_embeddings": ("max_positions", 202752),
        "rms_norm_eps": ("norm_eps", 1e-5),
        "q_lora_rank": (None, 768),
        "qk_nope_head_dim": (None, 192),
        "v_head_dim": (None, 256),
        "n_routed_experts": (None, 64),
        "num_experts_per_tok": (None, 4),
        "moe_intermediate_size": (None, 1536),
        "n_group": (None, 1),
        "topk_group": (None, 1),
        "routed_scaling_factor": (None, 1.8),
    },
    read=_read,
    write=_write,
    aliases={**DEEPSEEK_V3.aliases, "head_dim": "qk_rope_head_dim"},
    scores=False,
)
