"""The settings of released mixtures of experts, spelled as their config.json files spell them."""

_COMMON = {"attention_dropout": 0.0, "hidden_act": "silu", "tie_word_embeddings": False, "torch_dtype": "bfloat16"}
_FP8 = {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8", "weight_block_size": [128, 128]}
_YARN = {"type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0, "original_max_position_embeddings": 4096}
_DEEPSEEK = _COMMON | {
    "architectures": ["DeepseekV3ForCausalLM"], "auto_map": {"AutoModelForCausalLM": "modeling_deepseek.Model"},
    "attention_bias": False, "hidden_size": 7168, "intermediate_size": 18432, "moe_intermediate_size": 2048,
    "num_hidden_layers": 61, "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
    "v_head_dim": 128, "moe_layer_freq": 1, "n_shared_experts": 1, "norm_topk_prob": True, "num_experts_per_tok": 8,
    "scoring_func": "sigmoid", "topk_method": "noaux_tc", "rms_norm_eps": 1e-6, "quantization_config": _FP8,
}  # fmt: skip
RELEASES = {
    "Mixtral-8x7B": _COMMON | {
        "model_type": "mixtral", "hidden_size": 4096, "intermediate_size": 14336, "max_position_embeddings": 32768,
        "num_attention_heads": 32, "num_key_value_heads": 8, "num_hidden_layers": 32, "num_experts_per_tok": 2,
        "num_local_experts": 8, "output_router_logits": False, "router_aux_loss_coef": 0.02, "rms_norm_eps": 1e-5,
        "rope_theta": 1000000.0, "sliding_window": None, "vocab_size": 32000,
    },
    "Qwen1.5-MoE-A2.7B": _COMMON | {
        "model_type": "qwen2_moe", "hidden_size": 2048, "intermediate_size": 5632, "max_position_embeddings": 8192,
        "max_window_layers": 21, "num_attention_heads": 16, "num_key_value_heads": 16, "num_hidden_layers": 24,
        "rope_theta": 1000000.0, "sliding_window": 32768, "use_sliding_window": False, "vocab_size": 151936,
        "decoder_sparse_step": 1, "moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632,
        "num_experts_per_tok": 4, "num_experts": 60, "norm_topk_prob": False,
    },
    "Qwen3-30B-A3B": _COMMON | {
        "model_type": "qwen3_moe", "decoder_sparse_step": 1, "head_dim": 128, "hidden_size": 2048,
        "intermediate_size": 6144, "max_position_embeddings": 40960, "max_window_layers": 48, "mlp_only_layers": [],
        "moe_intermediate_size": 768, "norm_topk_prob": True, "num_attention_heads": 32, "num_experts": 128,
        "num_experts_per_tok": 8, "num_hidden_layers": 48, "num_key_value_heads": 4, "rope_scaling": None,
        "rope_theta": 1000000.0, "sliding_window": None, "use_sliding_window": False, "vocab_size": 151936,
    },
    "OLMoE-1B-7B": _COMMON | {
        "model_type": "olmoe", "clip_qkv": None, "hidden_size": 2048, "intermediate_size": 1024,
        "norm_topk_prob": False, "num_attention_heads": 16, "num_key_value_heads": 16, "num_experts": 64,
        "num_experts_per_tok": 8, "num_hidden_layers": 16, "rope_theta": 10000.0, "vocab_size": 50304,
    },
    "DeepSeek-V3": _DEEPSEEK | {
        "model_type": "deepseek_v3", "ep_size": 1, "first_k_dense_replace": 3, "max_position_embeddings": 163840,
        "n_group": 8, "topk_group": 4, "n_routed_experts": 256, "num_attention_heads": 128, "num_key_value_heads": 128,
        "num_nextn_predict_layers": 1, "rope_scaling": _YARN | {"beta_fast": 32, "beta_slow": 1, "factor": 40},
        "rope_theta": 10000, "routed_scaling_factor": 2.5, "vocab_size": 129280,
    },
    "Kimi-K2": _DEEPSEEK | {
        "model_type": "kimi_k2", "aux_loss_alpha": 0.001, "seq_aux": True, "first_k_dense_replace": 1,
        "max_position_embeddings": 131072, "n_group": 1, "topk_group": 1, "n_routed_experts": 384,
        "num_attention_heads": 64, "num_key_value_heads": 64, "num_nextn_predict_layers": 0, "rope_theta": 50000.0,
        "rope_scaling": _YARN | {"beta_fast": 1.0, "beta_slow": 1.0, "factor": 32.0}, "routed_scaling_factor": 2.827,
        "vocab_size": 163840,
    },
    "GLM-4.5-Air": _COMMON | {
        "model_type": "glm4_moe", "attention_bias": True, "first_k_dense_replace": 1, "head_dim": 128,
        "hidden_size": 4096, "intermediate_size": 10944, "moe_intermediate_size": 1408, "n_group": 1, "topk_group": 1,
        "n_routed_experts": 128, "n_shared_experts": 1, "norm_topk_prob": True, "num_attention_heads": 96,
        "num_experts_per_tok": 8, "num_hidden_layers": 46, "num_key_value_heads": 8, "num_nextn_predict_layers": 1,
        "partial_rotary_factor": 0.5, "rms_norm_eps": 1e-5, "rope_scaling": None, "rope_theta": 1000000,
        "routed_scaling_factor": 1.0, "use_qk_norm": False, "vocab_size": 151552,
    },
    "gpt-oss-20b": {
        "model_type": "gpt_oss", "attention_bias": True, "experts_per_token": 4, "head_dim": 64, "hidden_act": "silu",
        "hidden_size": 2880, "initial_context_length": 4096, "intermediate_size": 2880, "num_attention_heads": 64,
        "layer_types": ["sliding_attention", "full_attention"] * 12, "num_experts_per_tok": 4, "num_hidden_layers": 24,
        "num_key_value_heads": 8, "num_local_experts": 32, "output_router_logits": False, "router_aux_loss_coef": 0.9,
        "quantization_config": {"modules_to_not_convert": ["model.embed_tokens", "lm_head"], "quant_method": "mxfp4"},
        "rope_scaling": {
            "beta_fast": 32.0, "beta_slow": 1.0, "factor": 32.0, "original_max_position_embeddings": 4096,
            "rope_type": "yarn", "truncate": False,
        },
        "rope_theta": 150000, "sliding_window": 128, "swiglu_limit": 7.0, "vocab_size": 201088,
    },
}  # fmt: skip
