"""DeepSeek-V3 and R1: latent attention, dense first layers, and a sigmoid router with groups and an expert bias."""

import math
from collections.abc import Callable
from dataclasses import replace

from anyshard.checkpoint.huggingface.experts import Fused, PerExpert
from anyshard.checkpoint.huggingface.families.llama import LLAMA, read_llama_like
from anyshard.checkpoint.huggingface.family import Json, Module, values_of
from anyshard.checkpoint.huggingface.rope import write_rope
from anyshard.checkpoint.huggingface.routing import amount, count_of, read_experts, switch, write_experts
from anyshard.config.architecture import Architecture, RopeScaling
from anyshard.config.layers import Latent

_SIZES = "n_routed_experts", "moe_intermediate_size"
# transformers computes these whatever the keys say. Other engines go by them, with other defaults.
_ROUTER = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
SHARED_EXPERTS = {f"mlp.shared_experts.{name}_proj": f"shared.{name}" for name in ("gate", "up", "down")}


def read_deepseek_experts(config: Json, mixer: str, is_sparse: Callable[[int], bool] | None = None) -> Json:
    groups = count_of(config, "n_group") or 1
    return read_experts(
        config,
        *_SIZES,
        is_sparse or (lambda layer: layer >= count_of(config, "first_k_dense_replace")),
        mixer,
        balanced=False,
        scores="sigmoid",
        normalized=switch(config, "norm_topk_prob"),
        scale=amount(config, "routed_scaling_factor"),
        groups=groups,
        top_groups=count_of(config, "topk_group") or groups,
        group_best=2,
        bias=True,
        shared_width=count_of(config, "n_shared_experts") * count_of(config, "moe_intermediate_size"),
    )


def write_deepseek_experts(architecture: Architecture) -> Json:
    if (experts := architecture.experts) is None:
        return {"first_k_dense_replace": architecture.num_layers}
    return {
        **write_experts(architecture, *_SIZES, balanced=False),
        **_ROUTER,
        "first_k_dense_replace": architecture.expert_layers[0],
        "norm_topk_prob": experts.normalized,
        "routed_scaling_factor": float(experts.scale),
        "n_group": experts.groups,
        "topk_group": experts.top_groups,
        "n_shared_experts": experts.shared_width // experts.width,
    }


def read_latent_attention(config: Json) -> Json:
    bias, plain = switch(config, "attention_bias"), count_of(config, "qk_nope_head_dim")
    rank, rotated, value = values_of(config, "kv_lora_rank", "qk_rope_head_dim", "v_head_dim")
    fields = read_llama_like(config, qkv_bias=bias, attention_output_bias=bias)
    latent = Latent(
        count_of(config, "q_lora_rank"), rank, rotated, value, interleaved=switch(config, "rope_interleave")
    )
    fields |= {"latent": latent, "head_dim": plain + rotated}
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if (growth := _growth(fields["rope_scaling"])) and rope.get("mscale_all_dim"):
        fields["score_scale"] = (1 + growth * amount(rope, "mscale_all_dim")) ** 2 / math.sqrt(plain + rotated)
    return fields


def write_latent_attention(architecture: Architecture) -> Json:
    a = architecture
    config = {"attention_bias": a.qkv_bias, "num_key_value_heads": a.num_heads, **write_rope(a)}
    if a.rope_scaling and (growth := _growth(a.rope_scaling)):
        # The scores grow by the square of the first factor, and the rotated channels by the second over the first.
        all_channels = math.sqrt(a.score_scale * math.sqrt(a.head_dim)) if a.score_scale else 1.0
        rotated = all_channels * (a.rope_scaling.attention_factor or 1 + growth)
        config["rope_scaling"] |= {
            "mscale_all_dim": round((all_channels - 1) / growth, 12),
            "mscale": round((rotated - 1) / growth, 12),
        }
    if latent := a.latent:
        config |= {
            "q_lora_rank": latent.query_rank or None,
            "kv_lora_rank": latent.key_value_rank,
            "qk_nope_head_dim": a.head_dim - latent.rotated_dim,
            "qk_rope_head_dim": latent.rotated_dim,
            "v_head_dim": latent.value_dim,
            "rope_interleave": latent.interleaved,
        }
    return config


def _growth(scaling: RopeScaling | None) -> float:
    """YaRN's factor for an `mscale` of x is 1 + x times this."""
    return 0.1 * math.log(max(scaling.factor, 1)) if scaling else 0.0


def _has_query_latent(architecture: Architecture) -> bool:
    return bool(architecture.latent and architecture.latent.query_rank)


DEEPSEEK_V3 = replace(
    LLAMA,
    model_type="deepseek_v3",
    class_name="DeepseekV3",
    keys={
        # Its `head_dim` is the rotated part alone, and every head has a key of its own.
        **{key: value for key, value in LLAMA.keys.items() if key not in ("head_dim", "num_key_value_heads")},
        "vocab_size": ("vocab_size", 129280),
        "hidden_size": ("hidden_size", 7168),
        "intermediate_size": ("ffn_hidden_size", 18432),
        "num_hidden_layers": ("num_layers", 61),
        "num_attention_heads": ("num_heads", 128),
        "max_position_embeddings": ("max_positions", 4096),
        "q_lora_rank": (None, 1536),
        "kv_lora_rank": (None, 512),
        "qk_nope_head_dim": (None, 128),
        "qk_rope_head_dim": (None, 64),
        "v_head_dim": (None, 128),
        "rope_interleave": (None, True),
        "first_k_dense_replace": (None, 3),
        "n_routed_experts": (None, 256),
        "num_experts_per_tok": (None, 8),
        "moe_intermediate_size": (None, 2048),
        "n_shared_experts": (None, 1),
        "n_group": (None, 8),
        "topk_group": (None, 4),
        "norm_topk_prob": (None, True),
        "routed_scaling_factor": (None, 2.5),
    },
    read=lambda config: read_latent_attention(config) | read_deepseek_experts(config, "latent"),
    write=lambda architecture: write_latent_attention(architecture) | write_deepseek_experts(architecture),
    required={**LLAMA.required, **_ROUTER},
    aliases={"num_local_experts": "n_routed_experts"},
    layer={
        "input_layernorm": "attention_norm",
        "self_attn.q_a_proj": "query_down",
        "self_attn.q_a_layernorm": "query_latent_norm",
        "self_attn.q_b_proj": Module(("query",), when=_has_query_latent),
        "self_attn.q_proj": Module(("query",), when=lambda architecture: not _has_query_latent(architecture)),
        "self_attn.kv_a_proj_with_mqa": "key_value_down",
        "self_attn.kv_a_layernorm": "key_value_latent_norm",
        "self_attn.kv_b_proj": "key_value",
        "self_attn.o_proj": "attention_output",
        "post_attention_layernorm": "mlp_norm",
        **{name: source for name, source in LLAMA.layer.items() if name.startswith("mlp.")},
        **SHARED_EXPERTS,
    },
    layer_tensors={"mlp.gate.e_score_correction_bias": "router.expert_bias"},
    experts=(PerExpert(), Fused()),
    experts_optional=True,
)
