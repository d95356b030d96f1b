"""The stored arguments that only Megatron-Core has: experts, latent attention, extra prediction depths and the like."""

import math
from collections.abc import Mapping
from typing import Any

from anyshard.checkpoint.megatron.arguments import Args, architecture_of, count, first
from anyshard.checkpoint.megatron.names import grouping_of
from anyshard.config.architecture import Architecture, RopeScaling, pattern_of
from anyshard.config.layers import Balancing, Experts, Latent
from anyshard.errors import InputError

BALANCING_LOSSES = ("aux_loss", "seq_aux_loss", "global_aux_loss")
SINKS = {"vanilla": None, "learnable": "learned", "off-by-one": "zero"}
YARN_FIELDS = {
    "original_max_position_embeddings": "original_positions",
    "beta_fast": "beta_fast",
    "beta_slow": "beta_slow",
}
"""Of latent attention's config in Megatron-Core, by their names in RopeScaling. No flag sets them."""
PLAIN_YARN = RopeScaling("yarn", 1.0, 4096)


def describe(args: Args, dialect: str, core: bool, vocab_size: int, heads: Mapping[str, Any]) -> Architecture:
    """Describe the model of any checkpoint. `heads` has the fields that only the tensors reveal."""
    return architecture_of(args, dialect, vocab_size, {**heads, **(_core_fields(args) if core else {})})


def expert_parallel_sizes(args: Args) -> tuple[int, int]:
    """Return the ranks that share the experts out, and those that split each one."""
    tp = count(args, "tensor_model_parallel_size", "model_parallel_size", default=1)
    if not isinstance(args.get("num_experts"), int):
        return 1, tp
    return count(args, "expert_model_parallel_size", default=1), count(args, "expert_tensor_parallel_size", default=tp)


def yarn_growth(factor: float, scale: float) -> float:
    return 1 + 0.1 * scale * math.log(factor) if factor > 1 else 1.0


def unmatched_arguments(args: Args) -> dict[str, str]:
    """Return the arguments that the run trained with and that no run here can, each with the reason."""
    reasons = {}
    if isinstance(args.get("num_experts"), int):
        if args.get("moe_expert_capacity_factor", -1) >= 0:
            reasons["moe_expert_capacity_factor"] = "which tokens are dropped depends on the layout"
        if "sinkhorn" in _listed(args.get("moe_router_load_balancing_type")):
            reasons["moe_router_load_balancing_type"] = "sinkhorn's choice depends on the tokens that one rank holds"
        if args.get("moe_input_jitter_eps"):
            reasons["moe_input_jitter_eps"] = "the router's input gets no noise here"
        if args.get("moe_router_force_load_balancing"):
            reasons["moe_router_force_load_balancing"] = "it replaces the router with random numbers"
    return reasons


def unmatched_updates(args: Args) -> dict[str, str]:
    """Return the same for the arguments of the optimizer."""
    reasons = {}
    if args.get("qk_clip"):
        reasons["qk_clip"] = "query and key weights are not rescaled after an update here"
    if "muon" in str(args.get("optimizer")):
        split = max(count(args, "tensor_model_parallel_size", default=1), expert_parallel_sizes(args)[1]) > 1
        if args.get("muon_tp_mode") == "blockwise" and split:
            reasons["muon_tp_mode"] = "blockwise takes each tensor rank's shard for a matrix, and here they are whole"
        if args.get("num_experts") and grouping_of(args) == "legacy":
            reasons["moe_grouped_gemm"] = "its Muon took all of a rank's experts for one matrix"
    return reasons


def _core_fields(args: Args) -> dict[str, Any]:
    layers = count(args, "num_layers", "encoder_num_layers")
    fields = _activation(args) | (_latent(args) if args.get("multi_latent_attention") else _attention(args, layers))
    if (softmax := args.get("softmax_type", "vanilla")) not in SINKS:
        raise _unsupported(f"softmax_type = {softmax!s:.60}")
    fields["sinks"] = SINKS[softmax]
    feed_forwards = ["mlp"] * layers
    if args.get("num_experts"):
        feed_forwards = ["experts" if on else "mlp" for on in _layer_pattern(args, layers)]
    if "experts" in feed_forwards:
        fields |= {"experts": _experts(args), "balancing": _balancing(args)}
    mixer = "latent" if args.get("multi_latent_attention") else "attention"
    fields["block_pattern"] = pattern_of([mixer] * layers, feed_forwards)
    return fields | (_depths(args, layers) if args.get("mtp_num_layers") else {})


def _unsupported(what: str) -> InputError:
    return InputError(f"anyshard does not support this kind of model: it has {what}.")


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _per_layer(args: Args, name: str, layers: int) -> list[bool]:
    if len(args[name]) != layers or any(entry not in (0, 1) for entry in args[name]):
        raise ValueError(f"its argument {name} is not 0 or 1 for each of {layers} layers")
    return [bool(entry) for entry in args[name]]


def _layer_pattern(args: Args, layers: int) -> list[bool]:
    if isinstance(args.get("moe_layer_freq"), list):
        return _per_layer(args, "moe_layer_freq", layers)
    return [layer % count(args, "moe_layer_freq", default=1) == 0 for layer in range(layers)]


def _activation(args: Args) -> dict[str, Any]:
    fields: dict[str, Any] = {"gated": True, "activation": "quick_gelu"} if args.get("quick_geglu") else {}
    clamp, offset = args.get("activation_func_clamp_value"), float(args.get("glu_linear_offset", 0))
    if not (fields or args.get("swiglu")) or (clamp is None and not offset):
        return fields
    if not fields and args.get("bias_swiglu_fusion"):
        raise _unsupported("activation_func_clamp_value with bias_swiglu_fusion, which only some releases apply")
    return fields | {"activation_clamp": None if clamp is None else float(clamp), "glu_offset": offset}


def _attention(args: Args, layers: int) -> dict[str, Any]:
    skipped = [False] * layers
    if isinstance(args.get("no_rope_freq"), list):
        skipped = _per_layer(args, "no_rope_freq", layers)
    elif args.get("no_rope_freq"):
        skipped = [(layer + 1) % count(args, "no_rope_freq") == 0 for layer in range(layers)]
    yarn = {"rope_scaling": _yarn(args)} if args.get("position_embedding_type") == "yarn" else {}
    return yarn | {
        "unrotated_layers": tuple(layer for layer in range(layers) if skipped[layer]),
        "attention_gate": bool(args.get("attention_output_gate")),
        "score_scale": float(args["softmax_scale"]) if "softmax_scale" in args else None,
    }


def _yarn(args: Args) -> RopeScaling:
    """That of ordinary attention, which has other arguments than latent attention's."""
    factor = float(first(args, "yarn_rotary_scaling_factor", "rotary_scaling_factor", default=1))
    scales = [first(args, f"yarn_{name}", name) for name in ("mscale", "mscale_all_dim")]
    grows, shrinks = (yarn_growth(factor, scale) for scale in ((1, 0) if None in scales else scales))
    return RopeScaling(
        "yarn",
        factor,
        count(args, "yarn_original_max_position_embeddings"),
        beta_fast=float(args.get("yarn_beta_fast", PLAIN_YARN.beta_fast)),
        beta_slow=float(args.get("yarn_beta_slow", PLAIN_YARN.beta_slow)),
        attention_factor=grows / shrinks,
        truncate=bool(args.get("yarn_correction_range_round_to_int", True)),
    )


def _latent(args: Args) -> dict[str, Any]:
    kind, positions = args.get("rope_type", "yarn"), args.get("position_embedding_type", "rope")
    refused = [name for name in ("attention_output_gate", "no_rope_freq", "rotary_interleaved") if args.get(name)]
    refused += ["rope_type"] if kind not in ("rope", "yarn") else []
    refused += ["rotary_percent"] if kind == "rope" and args.get("rotary_percent", 1) != 1 else []
    refused += ["position_embedding_type"] if positions not in ("rope", "none") else []
    if refused:
        raise _unsupported(f"multi_latent_attention with {refused[0]} = {args[refused[0]]!s:.60}")
    rotated, factor = count(args, "qk_pos_emb_head_dim", default=64), float(args.get("rotary_scaling_factor", 1))
    head_dim = count(args, "qk_head_dim", default=128) + rotated
    grows, shrinks = (yarn_growth(factor, args.get(*default)) for default in (("mscale", 1), ("mscale_all_dim", 0)))
    scaling = None
    if kind == "yarn" and factor != 1:
        given = {ours: args.get(theirs, getattr(PLAIN_YARN, ours)) for theirs, ours in YARN_FIELDS.items()}
        scaling = RopeScaling("yarn", factor, attention_factor=grows / shrinks, **given)
    epsilon = float(first(args, "norm_epsilon", "layernorm_epsilon", default=1e-5))
    latent = Latent(
        query_rank=count(args, "q_lora_rank") if "q_lora_rank" in args else 0,
        key_value_rank=count(args, "kv_lora_rank", default=32),
        rotated_dim=rotated,
        value_dim=count(args, "v_head_dim", default=128),
        norm_eps=epsilon if args.get("qk_layernorm") else None,
    )
    return {
        "latent": latent,
        "head_dim": head_dim,
        "num_kv_heads": count(args, "num_attention_heads"),
        "score_scale": shrinks**2 / math.sqrt(head_dim) if shrinks != 1 else None,
        "qk_norm": False,
        "qkv_bias": False,
        "positions": "rope",
        "rope_base": float(args.get("rotary_base", 10000)),
        "rope_scaling": scaling,
        "rotary_fraction": 1.0,
    }


def _experts(args: Args) -> Experts:
    top_k, scores = count(args, "moe_router_topk", default=2), args.get("moe_router_score_function", "softmax")
    if scores not in ("softmax", "sigmoid", "sqrtsoftplus"):
        raise _unsupported(f"moe_router_score_function = {scores!s:.60}")
    shared = args.get("moe_shared_expert_intermediate_size") and count(args, "moe_shared_expert_intermediate_size")
    fields: dict[str, Any] = {
        "count": count(args, "num_experts"),
        "top_k": top_k,
        "width": count(args, "moe_ffn_hidden_size", "ffn_hidden_size", default=4 * count(args, "hidden_size")),
        "bias": bool(args.get("moe_router_enable_expert_bias")),
        "shared_width": shared or 0,
        "shared_gate": bool(shared and args.get("moe_shared_expert_gate")),
    }
    if args.get("moe_router_load_balancing_type") == "sinkhorn":
        # This is how such a router evaluates, whatever the other arguments say.
        return Experts(**fields, scores="sigmoid" if top_k == 1 else "softmax", normalized=False)
    normalized = not args.get("moe_router_pre_softmax") if scores == "softmax" else top_k > 1
    if args.get("moe_router_group_topk"):
        groups, top_groups = count(args, "moe_router_num_groups"), count(args, "moe_router_group_topk")
        fields |= {"groups": groups, "top_groups": top_groups, "group_best": top_k // top_groups}
    scale = float(args.get("moe_router_topk_scaling_factor") or 1)
    return Experts(**fields, scores=scores, normalized=normalized, scale=scale)


def _balancing(args: Args) -> Balancing:
    kinds = _listed(args.get("moe_router_load_balancing_type", "aux_loss"))
    if strange := [kind for kind in kinds if kind not in (*BALANCING_LOSSES, "sinkhorn", "none")]:
        raise _unsupported(f"moe_router_load_balancing_type = {strange[0]!s:.60}")
    coefficients = _listed(args.get("moe_aux_loss_coeff", [0] * len(kinds)))
    if len(coefficients) != len(kinds):
        raise ValueError("its argument moe_aux_loss_coeff is not one number for each kind of balancing")
    losses = {kind: float(coefficients[kinds.index(kind)]) for kind in BALANCING_LOSSES if kind in kinds}
    rate = args.get("moe_router_bias_update_rate", 1e-3) if args.get("moe_router_enable_expert_bias") else 0
    return Balancing(
        **losses,
        samples=count(args, "micro_batch_size", default=1) if losses.get("aux_loss") else 1,
        z_loss=float(args.get("moe_z_loss_coeff", 0)),
        bias_rate=float(rate),
    )


def _depths(args: Args, layers: int) -> dict[str, Any]:
    depths, pattern = count(args, "mtp_num_layers"), args.get("window_attn_skip_freq")
    if args.get("no_rope_freq"):
        raise _unsupported("mtp_num_layers with no_rope_freq, which has no entry for the extra layers")
    if args.get("window_size") and pattern:
        # Megatron carries the pattern on through the extra depths, which here are like the last layer.
        numbers = range(layers, layers + depths + 1)
        windowed = {bool(pattern[n - 1] if isinstance(pattern, list) else n % int(pattern)) for n in numbers}
        if len(windowed) > 1:
            raise _unsupported("mtp_num_layers whose window differs from the last layer's (window_attn_skip_freq)")
    return {"prediction_depths": depths, "prediction_loss": float(args.get("mtp_loss_scaling_factor", 0.1))}
