"""A tiny random model of every causal type in the installed transformers, with weights large enough to show a mistake.

`tiny_model("cohere2")` gives the model, and `saved("cohere2", folder)` its folder. Nothing here reaches the network.
"""

import dataclasses
import zlib

import torch

VOCAB_SIZE, WIDTH, LAYERS, POSITIONS = 131, 32, 4, 64

NOT_TEXT_DECODERS = {
    **dict.fromkeys(
        (
            *("bart", "bigbird_pegasus", "blenderbot", "blenderbot-small", "marian", "mbart", "mvp", "pegasus"),
            *("plbart", "prophetnet", "trocr", "whisper"),
        ),
        "the decoder half of an encoder-decoder",
    ),
    **dict.fromkeys(
        (
            *("bert", "bert-generation", "big_bird", "camembert", "data2vec-text", "electra", "ernie", "megatron-bert"),
            *("rembert", "roberta", "roberta-prelayernorm", "roc_bert", "roformer", "xlm", "xlm-roberta"),
            *("xlm-roberta-xl", "xlnet", "xmod"),
        ),
        "an encoder that can also be run as a decoder",
    ),
    **dict.fromkeys(("musicgen", "musicgen_melody"), "a model of audio codes"),
    **dict.fromkeys(("gemma4_assistant", "gemma4_unified_assistant"), "a draft model that reads another's states"),
}
"""Types that transformers lists as causal language models, and that are no decoder-only models of text."""


def _same(value, names):
    return dict.fromkeys(names.split(), value)


# A config takes those of these that it has, unless it leaves them None.
_SIZES = {
    **_same(VOCAB_SIZE, "vocab_size vocab_size_per_layer_input unpadded_vocab_size decoder_vocab_size"),
    **_same(WIDTH, "hidden_size n_embd d_model emb_dim embedding_dim embedding_size word_embed_proj_dim lru_width"),
    **_same(LAYERS, "num_hidden_layers n_layer n_layers num_layers num_blocks decoder_layers max_window_layers"),
    **_same(1, "encoder_layers depth first_k_dense_replace num_dense_layers n_shared_experts num_shared_experts"),
    **_same(POSITIONS, "max_position_embeddings n_positions n_ctx max_seq_len context_length model_max_length"),
    **_same(4, "num_attention_heads n_head n_heads num_heads attention_heads swa_num_attention_heads"),
    **_same(4, "decoder_attention_heads encoder_attention_heads linear_num_heads linear_num_value_heads"),
    **_same(2, "num_key_value_heads swa_num_key_value_heads linear_num_key_heads index_n_heads indexer_n_heads"),
    **_same(8, "head_dim kv_channels dim_head d_head swa_head_dim global_head_dim attention_head_size v_head_dim"),
    **_same(8, "linear_head_dim linear_key_head_dim linear_value_head_dim index_head_dim indexer_head_dim"),
    **_same(4, "qk_nope_head_dim qk_rope_head_dim rotary_dim"),
    **_same(40, "intermediate_size ffn_dim ffn_hidden_size dff dim_ff d_inner feed_forward_size intermediate_size_mlp"),
    **_same(40, "dense_intermediate_size first_dense_intermediate_size mlp_only_intermediate_size"),
    **_same(40, "decoder_ffn_dim encoder_ffn_dim"),
    **_same(16, "moe_intermediate_size expert_ffn_hidden_size shared_intermediate_size router_hidden_size"),
    **_same(16, "shared_expert_intermediate_size shared_experts_intermediate_size moe_shared_expert_intermediate_size"),
    **_same(4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    **_same(2, "num_experts_per_tok num_experts_per_token moe_k moe_topk moe_top_k zero_expert_num"),
    **_same(1, "n_group topk_group num_expert_group n_groups mamba_n_groups"),
    **_same(12, "q_lora_rank kv_lora_rank o_lora_rank hc_lowrank adapter_rank laurel_rank loop_gate_rank"),
    **_same(5, "sliding_window sliding_window_size window_size attention_window_size attention_chunk_size"),
    **_same(4, "mamba_d_state state_size ssm_state_size"),
    **_same(8, "mamba_chunk_size chunk_size hidden_size_per_layer_input query_pre_attn_scalar"),
    **_same(8, "mamba_n_heads mamba_num_heads mamba_head_dim mamba_d_head"),
    **_same(0, "num_nextn_predict_layers num_kv_shared_layers"),
    **_same(0, "pad_token_id"),
    **_same(1, "bos_token_id"),
    **_same(2, "eos_token_id"),
}
_BY_LAYER = ("layer_types", "mlp_layer_types", "layers_block_type")
_HEADS = {"head_dim": 8, "num_key_value_heads": 2}
# With few heads, many of an indexer's scores are 0, and torch.topk chooses among equals by the length of the row.
_INDEXER = {"indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_head_dim": 8, "indexer_budget": 8}
_OWN = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "blt": {"encoder_hash_byte_group_vocab": 50, "encoder_hash_byte_group_size": [3, 4]},
    **_same({"hidden_size_global": WIDTH}, "blt_local_encoder blt_local_decoder"),
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1},
    "dots3_note": {
        "vision_config": {"adapter_in_dim": WIDTH, "adapter_out_dim": WIDTH},
        "audio_config": {"adapter_input_size": WIDTH, "adapter_out_dim": WIDTH, "downsample_hidden_size": 8},
    },
    "dots3_note_text": {
        **_same(4, "swa_num_attention_heads swa_num_key_value_heads swa_qk_nope_head_dim"),
        **_same(8, "swa_q_lora_rank swa_kv_lora_rank swa_head_dim swa_v_head_dim"),
        "sliding_window": 5,
    },
    "emu3": {
        "vocabulary_map": {"<|extra_200|>": 125, "<image>": 126, "<|visual token 000000|>": 127},
        "vq_config": {"codebook_size": 8, "base_channels": 32, "channel_multiplier": [1], "num_res_blocks": 1},
    },
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma3n_text": {"num_kv_shared_layers": 2},
    "got_ocr2": {"vision_config": {"output_channels": 8, "mlp_dim": 40, "image_size": 64}},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    **_same(_HEADS, "hunyuan_v1_dense ministral nemotron"),
    "hunyuan_v1_moe": {**_HEADS, "num_experts": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 2},
    **_same({"layer_types": ["conv", "full_attention"] * 2}, "lfm2 lfm2_moe"),
    "llama4": {"vision_config": _same(40, "vision_output_dim projector_input_dim projector_output_dim")},
    "longcat_flash": {"head_dim": 4},
    "mamba2": {"num_heads": 8},
    "phi4_multimodal": {
        "audio_config": _same(WIDTH, "ext_pw_out_channel depthwise_separable_out_channel nemo_conv_channels")
    },
    "qwen4_exp_text": {**_INDEXER, "indexer_compress_ratio": 2},
    "reformer": {"is_decoder": True, "axial_pos_embds": False, "attn_layers": ["local"] * LAYERS},
    "zaya": {"num_experts_per_tok": 1},
}


def causal_types():
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def decoder_types():
    """Every decoder-only text type. Those with a vision or an audio tower count, since their text model trains."""
    return [name for name in causal_types() if name not in NOT_TEXT_DECODERS]


def _shrunk(full):
    """Return the arguments that make a config like `full` tiny, with every kind of layer and no dropout."""
    declared = {field.name: field.default for field in dataclasses.fields(full)}
    values = {}
    for name, default in declared.items():
        if name in _SIZES and ((type(default) is int and default > 0) or (name.endswith("token_id") and default)):
            values[name] = _SIZES[name]
        elif isinstance(default, float) and any(word in name for word in ("drop", "jitter")):
            values[name] = 0.0
        elif name.endswith(("_token_id", "_token_index")) and type(default) is int:
            values[name] = VOCAB_SIZE - 1
        elif name in _BY_LAYER and (kinds := list(dict.fromkeys(getattr(full, name) or ()))):
            repeated = kinds + kinds[-1:] * LAYERS if name == "mlp_layer_types" else kinds * LAYERS
            values[name] = repeated[:LAYERS]
    if "qk_rope_head_dim" in values:
        values.pop("head_dim", None)
        values |= {"num_key_value_heads": 4} if "num_key_value_heads" in declared else {}
    for name in full.sub_configs:
        if (inner := getattr(full, name, None)) is not None:
            values[name] = {"model_type": inner.model_type} if inner.model_type else {}
            values[name] |= _shrunk(inner)
            if name not in ("text_config", "attn_config", "ffn_config"):
                values[name] |= {"num_hidden_layers": 1} if "num_hidden_layers" in values[name] else {}
    for name, value in _OWN.get(full.model_type, {}).items():
        values[name] = values[name] | value if name in full.sub_configs else value
    return values


def tiny_config(model_type, **changes):
    from transformers import CONFIG_MAPPING

    kind = CONFIG_MAPPING[model_type]
    return kind(**(_shrunk(kind()) | changes))


def auto_class(config):
    """Return the class that a release is saved by: with its towers, if it has any."""
    from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText

    return AutoModelForImageTextToText if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING else AutoModelForCausalLM


def tiny_model(model_type, seed=0, **changes):
    """Return the model in float32, in evaluation mode. `changes` go to its config."""
    torch.manual_seed(seed)
    config = tiny_config(model_type, **changes)
    model = auto_class(config).from_config(config, dtype=torch.float32)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and tensor.numel():
            noise = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(seed + zlib.crc32(name.encode())))
            if isinstance(tensor, torch.nn.Parameter) and tensor.ndim > 1 and not name.endswith("A_log"):
                tensor.data.copy_(0.15 * noise)
            elif isinstance(tensor, torch.nn.Parameter) or name.endswith("bias"):
                tensor.data.add_(0.1 * noise)
    return model.eval()


def saved(model_type, folder, seed=0, **changes):
    """Save the model as transformers does, and return the folder."""
    tiny_model(model_type, seed, **changes).save_pretrained(folder)
    return folder
