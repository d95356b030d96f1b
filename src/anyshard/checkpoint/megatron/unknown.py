"""Stored arguments that change what a model computes, though no reader here knows them."""

import re
from collections.abc import Mapping
from typing import Any

from anyshard.config.megatron.execution import ALWAYS_ON, SWITCHES

# Megatron stores all its arguments, also those that are off, so only their names and values can tell.
_OF_THE_MODEL = re.compile(
    r"(^|_)(attn|attention|norms?|\w+norm|ln|rope|rotary|yarn|alibi|nope|position|embed|embeddings?|logits?|softmax"
    r"|residual|activation|\w*[gr]e?lu|gated?|mlp|ffn|qk|qkv|kv|bias|mup|mhc|hyper|connections|sandwich|window"
    r"|moe|mtp|mla|router|experts?)(_|$)"
)
_OF_EXECUTION = re.compile(
    r"fus(ed|ion)|overlap|comm|fp\d+|bf16|(^|_)(log|cpu|te|ds|cuda|grad|init|wd|lr|loss|mask|ids)(_|$)|offload|flash"
    r"|recompute|checkpoint|kernel|parallel|pipeline|stage|dataloader|inference|persist|dropout|scatter|kitchen|cache"
    r"|triton|efficient|compute|freeze|clip|sync|tensorboard|wandb|profile|dino|vision|retro|mamba|muon"
)
_FACTOR = re.compile(r"(_scale|_multiplier|_mult|soft_?cap\w*)$|^scale_")
_KNOWN = {
    *("add_bias_linear", "add_qkv_bias", "use_bias", "add_position_embedding", "use_rotary_position_embeddings"),
    *("apply_layernorm_1p", "layernorm_zero_centered_gamma", "use_rms_norm", "qk_layernorm", "embed_layernorm"),
    *("apply_residual_connection_post_layernorm", "use_post_ln", "group_query_attention", "rotary_interleaved"),
    *("swiglu", "squared_relu", "openai_gelu", "gated_linear_unit", "use_rope_scaling", "pretrain_causal_attention"),
    *("untie_embeddings_and_output_weights", "share_embeddings_and_output_weights", "tie_embed_logits"),
    *("multi_latent_attention", "attention_output_gate", "quick_geglu", "softmax_scale", "apply_wd_to_qk_layernorm"),
    *("moe_router_pre_softmax", "moe_router_enable_expert_bias", "moe_shared_expert_gate", "moe_use_upcycling"),
    *("moe_router_force_load_balancing", "moe_pad_expert_input_to_capacity", "moe_enable_routing_replay"),
    *(name for name in (*SWITCHES, *ALWAYS_ON) if name.startswith(("moe_", "mtp_"))),
    *("disable_bias_linear", "reweight_loss_based_on_position_frequency", "yarn_correction_range_round_to_int"),
}


def unknown_arguments(args: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the switches that are on, and the factors other than 1, whose names are about the model's maths."""
    found, absent = [], set[str]()
    if not isinstance(args.get("num_experts"), int):
        absent |= {"moe", "router", "expert", "experts"}
    absent |= {
        word for word, name in (("mtp", "mtp_num_layers"), ("mla", "multi_latent_attention")) if not args.get(name)
    }
    for name, value in args.items():
        if name in _KNOWN or _OF_EXECUTION.search(name) or absent.intersection(name.split("_")):
            continue
        is_switch = value is True and _OF_THE_MODEL.search(name)
        is_factor = type(value) in (int, float) and value not in (0, 1) and _FACTOR.search(name)
        if is_switch or is_factor:
            found.append(name)
    return tuple(found)
