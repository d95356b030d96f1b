"""Flags of Megatron and its forks that would change the result, and that anyshard does not implement."""

from fnmatch import fnmatchcase
from typing import Any

UNSUPPORTED = {
    "which tokens an expert drops depends on the layout, so none is dropped here; drop the flag, and balance with "
    "--moe-aux-loss-coeff or --moe-router-enable-expert-bias": (
        "moe_expert_capacity_factor moe_pad_expert_input_to_capacity moe_expert_rank_capacity_factor"
    ),
    "the router's input gets no noise here; drop the flag, and steady the router with --moe-z-loss-coeff": (
        "moe_input_jitter_eps"
    ),
    "an expert's weight scales its output here, never its input; drop the flag for a new model": (
        "moe_apply_probs_on_input"
    ),
    "experts work at the model's own width here; drop the flag, and narrow them with --moe-ffn-hidden-size": (
        "moe_latent_size"
    ),
    "it replaces the router with random numbers, which serves benchmarks alone; drop it": (
        "moe_router_force_load_balancing moe_router_force_biased"
    ),
    "the routers always choose anew; drop it": "moe_enable_routing_replay",
    "it ties the model to the layout; use --moe-router-num-groups and --moe-router-group-topk": (
        "moe_router_topk_limited_devices"
    ),
    "it belongs to Megatron-DeepSpeed's experts, which drop and sample tokens by rank; use Megatron-Core's "
    "--moe-router-topk, --moe-layer-freq, --moe-aux-loss-coeff and --ep": (
        "topk moe_loss_coeff moe_train_capacity_factor moe_eval_capacity_factor moe_min_capacity disable_moe_* "
        "expert_interval moe_expert_parallel_size ep_world_size mlp_type use_tutel create_moe_param_group "
        "enable_expert_tensor_parallelism noisy_gate_policy num_experts_*"
    ),
    "this kind of 8-bit or 4-bit training is not supported; --fp8 or --bf16 trains the same model": (
        "fp8_quantizer_factory fp8_*_attention fp4* use_bnb_optimizer"
    ),
    "encoder-decoder models such as T5 are not supported": (
        "decoder_num_layers decoder_seq_length encoder_*_parallel_size pipeline_model_parallel_split_rank "
        "relative_attention_* t5_*"
    ),
    "each prediction depth has a layer of its own here; drop it": "mtp_use_repeated_layer",
    "the depths' gradients always reach the trunk here; drop it, and lower --mtp-loss-scaling-factor": (
        "mtp_detach_heads"
    ),
    "a prediction depth is a block like the last one here; drop it": "mtp_hybrid_override_pattern",
    "state-space, hybrid and sparse-attention models are not supported": (
        "mamba_* hybrid_* is_hybrid_model dsa_* heterogeneous_layers_*"
    ),
    "retrieval and vision models are not supported": (
        "retro_* ict_* biencoder_* retriever_* vision_* dino_* img_h img_w patch_dim num_channels"
    ),
    "this variant of the transformer is not supported": (
        "spec qk_l2_norm mrope_section embedding_init_method_std use_mup mup_* "
        "bert_embedder_type output_bert_embeddings *mhc_*"
    ),
    "this variant of the optimizer is not supported": (
        "main_params_dtype exp_avg_dtype exp_avg_sq_dtype decrease_batch_size_if_needed lr_warmup_tokens"
    ),
    "clipping needs each head's largest score over the whole step, which no attention kernel here reports; "
    "--qk-layernorm also keeps scores bounded": "qk_clip*",
    "this way of building samples is not supported": (
        "fim_* curriculum_* data_efficiency_* random_ltd no_data_sharding legacy_tokenizer "
        "phase_transition_iterations multiple_validation_sets allow_ambiguous_pad_tokens"
    ),
    "put the blend on the command line or in a --config file": "data_args_path per_split_data_args_path",
    "this kind of checkpoint is not supported; see --save-interval, --keep-last and `anyshard checkpoint convert`": (
        "non_persistent_* ckpt_convert_* replication* no_use_tokenizer_model_from_checkpoint_args"
    ),
    "use --objective sft, which is the default for chats and pairs": "sft sft_tokenizer_prompt_format",
    "use --objective classification with --data-path and --valid-data-path": "task train_data valid_data",
    "it belongs to Megatron's own RL or inference; see `anyshard rl` and `anyshard generate`": (
        "rl_* grpo_* langrl_* perform_rl_step inference_* flash_decode"
    ),
    "restarts are the launcher's; see `anyshard launch`": "inprocess_* ft_* enable_ft_package calc_ft_timeouts",
    "it belongs to the launcher: `torchrun LAUNCHER_FLAGS -m anyshard train FLAGS`": (
        "nnodes node_rank master_addr master_port rdzv_* standalone"
    ),
}
"""By the reason given to the user: names, in which * stands for anything."""


_OFF = {"moe_expert_parallel_size": "1", "ep_world_size": "1", "mlp_type": "standard", "hybrid_attention_ratio": "0"}
_OFF |= dict.fromkeys(("main_params_dtype", "exp_avg_dtype", "exp_avg_sq_dtype"), "fp32")
_OFF |= dict.fromkeys(("moe_input_jitter_eps", "hybrid_mlp_ratio"), "0")


def is_off(name: str, value: Any) -> bool:
    """Whether an unsupported flag has a value that asks for nothing."""
    words = [str(word).lower().removesuffix(".0") for word in (value if isinstance(value, list) else [value])]
    return len(words) == 1 and words[0] in ("false", "none", _OFF.get(name))


def why_unsupported(name: str) -> str | None:
    for reason, patterns in UNSUPPORTED.items():
        if any(fnmatchcase(name, pattern) for pattern in patterns.split()):
            return reason
    return None
