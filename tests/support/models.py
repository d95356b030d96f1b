"""Tiny random transformers models of every family, with weights large enough for a mistake to show."""

import copy

import torch

VOCAB_SIZE = 131
_SIZES = {"hidden_size": 48, "num_hidden_layers": 3, "num_attention_heads": 6, "max_position_embeddings": 64}
_LLAMA = {**_SIZES, "num_key_value_heads": 2, "intermediate_size": 52}
_BERT = {**_SIZES, "intermediate_size": 52, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
_YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 16}
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.5], "long_factor": [1.2, 4.0, 9.0]}
_GEMMA = {**_LLAMA, "head_dim": 12, "query_pre_attn_scalar": 7}

_MOE = {**_LLAMA, "num_experts_per_tok": 2}
_QWEN_MOE = {**_MOE, "num_experts": 5, "moe_intermediate_size": 20}
_SIGMOID_MOE = {
    **_MOE,
    "n_routed_experts": 9,
    "moe_intermediate_size": 20,
    "first_k_dense_replace": 1,
    "num_nextn_predict_layers": 0,
}
_LATENT = {
    "num_key_value_heads": 6,
    "q_lora_rank": 14,
    "kv_lora_rank": 10,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 4,
    "v_head_dim": 8,
}
_DEEPSEEK = {**_SIGMOID_MOE, **_LATENT, "n_group": 3, "topk_group": 2, "num_experts_per_tok": 3}
_GPT_OSS = {
    **_MOE,
    "num_local_experts": 5,
    "intermediate_size": 20,
    "head_dim": 8,
    "sliding_window": 5,
    "swiglu_limit": 1.5,
}
_HYBRID = {
    **_LLAMA,
    "head_dim": 16,
    # A head's first output can be near 0. With 1e-6 here, its norm takes transformers itself 2e-4 away from float64.
    "rms_norm_eps": 1e-3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    # At TP 2, each rank has one and a half of the key heads' groups.
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 10,
}
_HYBRID_MOE = {**_QWEN_MOE, **_HYBRID, "shared_expert_intermediate_size": 28}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5, "mrope_section": [3, 1, 0]}

# Name: (model_type, config). All have a vocabulary of 131 and no dropout.
CLASSIC = {
    "llama": ("llama", {**_LLAMA, "tie_word_embeddings": True}),
    "llama3": ("llama", {**_LLAMA, "num_attention_heads": 8, "head_dim": 8, "rope_parameters": _LLAMA3_ROPE}),
    "llama-biased": ("llama", {**_LLAMA, "attention_bias": True, "mlp_bias": True, "rope_parameters": _YARN}),
    "mistral": ("mistral", {**_LLAMA, "sliding_window": 5}),
    "qwen2": ("qwen2", {**_LLAMA, "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    "qwen3": ("qwen3", {**_LLAMA, "head_dim": 12, "tie_word_embeddings": True}),
    "gpt2": ("gpt2", {**_SIZES, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}),
    "pythia": ("gpt_neox", {**_SIZES, "intermediate_size": 52, "rotary_pct": 0.5}),
    "neox-serial": ("gpt_neox", {**_SIZES, "intermediate_size": 52, "use_parallel_residual": False}),
    "falcon-7b": ("falcon", _SIZES),
    "falcon-40b": ("falcon", {**_SIZES, "new_decoder_architecture": True, "num_kv_heads": 2}),
    "falcon-11b": (
        "falcon",
        {**_SIZES, "new_decoder_architecture": True, "num_kv_heads": 3, "num_ln_in_parallel_attn": 1},
    ),
    "falcon-serial": ("falcon", {**_SIZES, "parallel_attn": False, "multi_query": False, "bias": True}),
    "bloom": ("bloom", {"hidden_size": 48, "n_layer": 3, "n_head": 6}),
}
# One model for each later family, with all that sets the family apart. tests/model/test_later_families.py runs them.
LATER = {
    "gemma2": (
        "gemma2",
        {**_GEMMA, "sliding_window": 5, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0},
    ),
    "gemma3": (
        "gemma3_text",
        {**_GEMMA, "sliding_window": 5, "sliding_window_pattern": 2, "rope_local_base_freq": 50.0}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "phi3": (
        "phi3",
        {**_LLAMA, "sliding_window": 5, "partial_rotary_factor": 0.75, "original_max_position_embeddings": 32}
        | {"rope_parameters": _LONGROPE},
    ),
    "olmo3": (
        "olmo3",
        {**_LLAMA, "sliding_window": 5, "num_hidden_layers": 4, "rope_scaling": _YARN},
    ),
    "smollm3": ("smollm3", {**_LLAMA, "no_rope_layer_interval": 2}),
    "mixtral": ("mixtral", {**_MOE, "num_local_experts": 5, "intermediate_size": 20, "sliding_window": 5}),
    "qwen2-moe": (
        "qwen2_moe",
        {**_QWEN_MOE, "shared_expert_intermediate_size": 28, "decoder_sparse_step": 2, "use_sliding_window": True}
        | {"sliding_window": 5},
    ),
    "qwen3-moe": ("qwen3_moe", {**_QWEN_MOE, "head_dim": 12, "norm_topk_prob": True, "mlp_only_layers": [1]}),
    "olmoe": ("olmoe", {**_MOE, "num_experts": 5, "intermediate_size": 20, "clip_qkv": 1.5}),
    "granitemoe": (
        "granitemoe",
        {**_MOE, "num_local_experts": 5, "intermediate_size": 20, "tie_word_embeddings": True, "logits_scaling": 3.0}
        | {"embedding_multiplier": 2.0, "residual_multiplier": 0.7, "attention_multiplier": 0.2},
    ),
    "deepseek-v3": ("deepseek_v3", {**_DEEPSEEK, "rope_parameters": {**_YARN, "mscale": 1.0, "mscale_all_dim": 0.707}}),
    "glm4-moe": ("glm4_moe", {**_SIGMOID_MOE, "attention_bias": True, "use_qk_norm": True, "n_shared_experts": 2}),
    "gpt-oss": ("gpt_oss", {**_GPT_OSS, "rope_parameters": {**_YARN, "truncate": False}}),
    "qwen3-next": ("qwen3_next", {**_HYBRID_MOE, "mlp_only_layers": [1]}),
    "qwen3.5": ("qwen3_5_text", {**_HYBRID, "rope_parameters": _MROPE, "tie_word_embeddings": True}),
}
# For the slow tests: families that add nothing to those above, and other settings.
VARIANTS = {
    "olmo2": ("olmo2", _LLAMA),
    "granite": (
        "granite",
        {**_LLAMA, "embedding_multiplier": 12.0, "residual_multiplier": 0.22, "attention_multiplier": 0.1}
        | {"logits_scaling": 1.9, "tie_word_embeddings": True},
    ),
    "qwen3.5-moe": ("qwen3_5_moe_text", {**_HYBRID_MOE, "linear_conv_kernel_dim": 3, "linear_num_key_heads": 2}),
    "qwen2-moe-unbiased": (
        "qwen2_moe",
        {**_QWEN_MOE, "shared_expert_intermediate_size": 12, "qkv_bias": False, "norm_topk_prob": True},
    ),
    "qwen3-moe-window": (
        "qwen3_moe",
        {**_QWEN_MOE, "attention_bias": True, "use_sliding_window": True, "sliding_window": 5},
    ),
    "moonlight": (
        "deepseek_v3",
        {**_DEEPSEEK, "q_lora_rank": None, "rope_interleave": False, "attention_bias": True, "norm_topk_prob": False}
        | {"n_group": 1, "topk_group": 1, "n_shared_experts": 0, "first_k_dense_replace": 0},
    ),
    "deepseek-dense": ("deepseek_v3", {**_DEEPSEEK, "first_k_dense_replace": 3, "rope_parameters": _YARN}),
    "glm4-moe-lite": ("glm4_moe_lite", {**_DEEPSEEK}),
    "gpt-oss-unscaled": ("gpt_oss", {**_GPT_OSS, "rope_parameters": {"rope_type": "default"}, "attention_bias": False}),
    "gemma2-plain": (
        "gemma2",
        {**_GEMMA, "attention_bias": True, "attn_logit_softcapping": None, "tie_word_embeddings": False},
    ),
    "smollm3-windows": (
        "smollm3",
        {**_LLAMA, "no_rope_layers": [0, 1, 0], "use_sliding_window": True, "sliding_window": 5}
        | {
            "rope_parameters": _YARN
            | {"truncate": False, "beta_fast": 2.0, "beta_slow": 0.3, "mscale": 1.3, "mscale_all_dim": 0.6}
        },
    ),
}
DECODERS = CLASSIC | LATER | VARIANTS
ENCODERS = {"bert": ("bert", _BERT), "megatron-bert": ("megatron-bert", _BERT)}
MODELS = DECODERS | ENCODERS


def tiny_model(name, head=None, seed=0, **changes):
    """Return a model in eval mode. `head` ends an Auto class's name; by default CausalLM, or PreTraining for BERT."""
    import transformers

    model_type, settings = MODELS[name]
    if layers := changes.get("num_hidden_layers"):
        by_layer = settings.keys() & {"layer_types", "no_rope_layers"}
        settings = settings | {key: (settings[key] * layers)[:layers] for key in by_layer}
    no_special_ids = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    settings = {"vocab_size": VOCAB_SIZE, **no_special_ids, **settings, **changes}
    # A config fills its defaults into the dictionaries that it is given.
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings))
    auto = getattr(transformers, "AutoModelFor" + (head or ("CausalLM" if name in DECODERS else "PreTraining")))
    model = auto.from_config(config, attn_implementation="eager", experts_implementation="eager").eval()
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter_name, parameter in model.named_parameters():
            is_gain = parameter.ndim == 1 and parameter_name.endswith("weight")
            if "linear_num_key_heads" in settings:
                # Most gains of these are stored minus one. Applied gains of 2 would magnify rounding beyond any bound.
                is_gain = parameter_name.endswith("linear_attn.norm.weight")
            parameter.normal_(float(is_gain), 0.2, generator=generator)
        for buffer_name, buffer in model.named_buffers():
            if buffer_name.endswith("e_score_correction_bias"):
                buffer.normal_(0, 0.1, generator=generator)
    return model


def save_tiny_model(name, folder, head=None, seed=0, **changes):
    """Write `tiny_model` to a folder, without a tokenizer, and return the model."""
    model = tiny_model(name, head, seed, **changes)
    model.save_pretrained(folder)
    return model
