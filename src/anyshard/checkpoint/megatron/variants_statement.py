"""Stating experts, latent attention, extra prediction depths and the like in Megatron-Core's arguments."""

import math

from anyshard.checkpoint.megatron.arguments import Args
from anyshard.checkpoint.megatron.variants import BALANCING_LOSSES, PLAIN_YARN, SINKS, YARN_FIELDS, yarn_growth
from anyshard.config.architecture import Architecture, RopeScaling
from anyshard.config.layers import Balancing, Experts, Latent

_SOFTMAX_TYPES = {sinks: name for name, sinks in SINKS.items()}


def variant_args(a: Architecture) -> Args:
    """Return the nearest that the arguments come to a model; none for what it does not use."""
    args: Args = {}
    if a.activation == "quick_gelu":
        args |= {"quick_geglu": a.gated, "swiglu": False}
    if a.activation_clamp is not None or a.glu_offset:
        # The fused kernels know neither.
        args |= {"activation_func_clamp_value": a.activation_clamp, "glu_linear_offset": a.glu_offset}
        args["bias_swiglu_fusion"] = False
    if a.sinks:
        args["softmax_type"] = _SOFTMAX_TYPES[a.sinks]
    if a.attention_gate:
        args["attention_output_gate"] = True
    if a.unrotated_layers and not (a.latent or a.prediction_depths):
        args["no_rope_freq"] = [int(layer in a.unrotated_layers) for layer in range(a.num_layers)]
    if a.prediction_depths:
        args |= {"mtp_num_layers": a.prediction_depths, "mtp_loss_scaling_factor": a.prediction_loss}
    if a.latent:
        args |= _latent(a, a.latent)
    elif a.positions == "rope" and a.rope_scaling and a.rope_scaling.kind == "yarn":
        args |= _yarn(a.rope_scaling)
    if a.experts:
        pattern = [int(a.block_spec(layer).feed_forward.name == "experts") for layer in range(a.num_layers)]
        args |= {"moe_layer_freq": 1 if all(pattern) else pattern} | _experts(a.experts) | _balancing(a.balancing)
    return args


def impossible_fields(a: Architecture) -> list[str]:
    """Return what the arguments could state, but Megatron-Core would refuse to build or compute in another way."""
    if not (e := a.experts):
        return []
    lacking = {
        f"experts.scores = {e.scores}": e.scores == "sqrtsoftplus",
        "an expert bias on softmax scores": e.bias and e.scores == "softmax",
        "one expert for each token, whose weight is normalised to 1": e.top_k == 1 and e.normalized,
        "a shared expert beside linear biases": e.shared_width and a.mlp_bias,
        f"groups that count their best {e.group_best} experts, not their best {e.top_k // e.top_groups}": (
            e.groups > 1 and e.group_best != e.top_k // e.top_groups
        ),
    }
    return [name for name, lacked in lacking.items() if lacked]


def remarks(a: Architecture, args: Args) -> list[str]:
    """Return what Megatron will do otherwise than the run did, unless its user takes care."""
    found = []
    if unflagged := [f"{name} = {args[name]}" for name in args if name in YARN_FIELDS or name.startswith("yarn_")]:
        found.append(f"Megatron-Core 0.16 has no flag for {', '.join(unflagged)}; set that in the model's config.")
    if a.activation == "silu" and "glu_linear_offset" in args:
        found.append("Megatron clamps and offsets a SwiGLU only with --no-bias-swiglu-fusion.")
    if a.balancing.pooled_aux_loss:
        found.append("Megatron does not have the balancing loss of transformers; give it --moe-aux-loss-coeff.")
    if a.balancing.aux_loss:
        found.append(f"Megatron's aux_loss is this run's with --micro-batch-size {a.balancing.samples} only.")
    return found


def _scale_for(growth: float, factor: float, default: float) -> float:
    """Invert `yarn_growth`."""
    return round((growth - 1) / (0.1 * math.log(factor)), 12) if factor > 1 else default


def _yarn(yarn: RopeScaling) -> Args:
    return {
        "position_embedding_type": "yarn",
        "use_rotary_position_embeddings": False,
        "yarn_rotary_scaling_factor": yarn.factor,
        "yarn_original_max_position_embeddings": yarn.original_positions,
        "yarn_beta_fast": yarn.beta_fast,
        "yarn_beta_slow": yarn.beta_slow,
        "yarn_mscale": _scale_for(yarn.attention_factor or yarn_growth(yarn.factor, 1), yarn.factor, 1.0),
        "yarn_mscale_all_dim": 0.0,
        "yarn_correction_range_round_to_int": yarn.truncate,
    }


def _latent(a: Architecture, latent: Latent) -> Args:
    yarn = a.rope_scaling if a.rope_scaling and a.rope_scaling.kind == "yarn" else None
    # Without YaRN the factor still scales the scores, and any one above 1 will do.
    factor = yarn.factor if yarn else 1.0 if a.score_scale is None else 2.0
    shrinks = 1.0 if a.score_scale is None else math.sqrt(a.score_scale * math.sqrt(a.head_dim))
    on_rotation = (yarn.attention_factor or yarn_growth(factor, 1)) if yarn else 1.0
    args: Args = {
        "multi_latent_attention": True,
        "q_lora_rank": latent.query_rank or None,
        "kv_lora_rank": latent.key_value_rank,
        "qk_head_dim": a.head_dim - latent.rotated_dim,
        "qk_pos_emb_head_dim": latent.rotated_dim,
        "v_head_dim": latent.value_dim,
        "kv_channels": latent.value_dim,
        "qk_layernorm": latent.norm_eps is not None,
        "rotary_interleaved": False,
        "rope_type": "yarn" if yarn else "rope",
        "rotary_scaling_factor": factor,
        "mscale": _scale_for(on_rotation * shrinks, factor, 1.0),
        "mscale_all_dim": _scale_for(shrinks, factor, 0.0),
    }
    for theirs, ours in YARN_FIELDS.items():
        if yarn and getattr(yarn, ours) != getattr(PLAIN_YARN, ours):
            args[theirs] = getattr(yarn, ours)
    return args


def _experts(experts: Experts) -> Args:
    grouped = experts.groups > 1
    return {
        "num_experts": experts.count,
        "moe_ffn_hidden_size": experts.width,
        "moe_router_topk": experts.top_k,
        "moe_router_score_function": experts.scores,
        "moe_router_pre_softmax": experts.scores == "softmax" and not experts.normalized,
        "moe_router_topk_scaling_factor": experts.scale if experts.scale != 1 else None,
        "moe_router_num_groups": experts.groups if grouped else None,
        "moe_router_group_topk": experts.top_groups if grouped else None,
        "moe_router_enable_expert_bias": experts.bias,
        "moe_shared_expert_intermediate_size": experts.shared_width or None,
        "moe_shared_expert_gate": experts.shared_gate,
    }


def _balancing(balancing: Balancing) -> Args:
    losses = {name: getattr(balancing, name) for name in BALANCING_LOSSES if getattr(balancing, name)} or {"none": 0.0}
    kinds, coefficients = list(losses), list(losses.values())
    args: Args = {
        "moe_router_load_balancing_type": kinds if len(kinds) > 1 else kinds[0],
        "moe_aux_loss_coeff": coefficients if len(kinds) > 1 else coefficients[0],
        "moe_z_loss_coeff": balancing.z_loss or None,
        "moe_router_bias_update_rate": balancing.bias_rate,
    }
    return args | ({"micro_batch_size": balancing.samples} if balancing.aux_loss else {})
