"""Stored arguments that change what a model computes, though no reader here knows them."""

import re
from collections.abc import Mapping
from typing import Any

# Megatron stores all its arguments, also those that are off, so only their names and values can tell.
_OF_THE_MODEL = re.compile(
    r"(^|_)(attn|attention|norms?|\w+norm|ln|rope|rotary|yarn|alibi|nope|position|embed|embeddings?|logits?|softmax"
    r"|residual|activation|\w*[gr]e?lu|gated?|mlp|ffn|qk|qkv|kv|bias|mup|mhc|hyper|connections|sandwich|window)(_|$)"
)
_OF_EXECUTION = re.compile(
    r"fus(ed|ion)|overlap|comm|fp\d+|bf16|(^|_)(log|cpu|te|ds|cuda|moe|grad|init|wd|lr|loss|mask|ids)(_|$)|offload|flash"
    r"|recompute|checkpoint|kernel|parallel|pipeline|stage|dataloader|inference|persist|dropout|scatter|kitchen|cache"
    r"|triton|efficient|compute|freeze|clip|sync|tensorboard|wandb|profile|dino|vision|retro|mamba|mtp|muon"
)
_FACTOR = re.compile(r"(_scale|_multiplier|_mult|soft_?cap\w*)$|^scale_")
_KNOWN = {
    *("add_bias_linear", "add_qkv_bias", "use_bias", "add_position_embedding", "use_rotary_position_embeddings"),
    *("apply_layernorm_1p", "layernorm_zero_centered_gamma", "use_rms_norm", "qk_layernorm", "embed_layernorm"),
    *("apply_residual_connection_post_layernorm", "use_post_ln", "group_query_attention", "rotary_interleaved"),
    *("swiglu", "squared_relu", "openai_gelu", "gated_linear_unit", "use_rope_scaling", "pretrain_causal_attention"),
    *("untie_embeddings_and_output_weights", "share_embeddings_and_output_weights", "tie_embed_logits"),
    *("disable_bias_linear", "reweight_loss_based_on_position_frequency", "yarn_correction_range_round_to_int"),
}


def unknown_arguments(args: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the switches that are on, and the factors other than 1, whose names are about the model's maths."""
    found = []
    for name, value in args.items():
        if name in _KNOWN or _OF_EXECUTION.search(name):
            continue
        is_switch = value is True and _OF_THE_MODEL.search(name)
        is_factor = type(value) in (int, float) and value not in (0, 1) and _FACTOR.search(name)
        if is_switch or is_factor:
            found.append(name)
    return tuple(found)
