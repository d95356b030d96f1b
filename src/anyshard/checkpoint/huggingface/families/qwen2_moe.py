"""Qwen1.5-MoE and Qwen2-MoE: Qwen2 with experts, beside a shared expert that has a gate of its own."""

from dataclasses import replace

from anyshard.checkpoint.huggingface.experts import Fused, PerExpert
from anyshard.checkpoint.huggingface.families.llama import read_llama_like
from anyshard.checkpoint.huggingface.families.qwen2 import QWEN2, read_window, write_window
from anyshard.checkpoint.huggingface.family import Json, unsupported, values_of
from anyshard.checkpoint.huggingface.rope import write_rope
from anyshard.checkpoint.huggingface.routing import (
    count_of,
    dense_layers,
    experts_of,
    layers_of,
    read_experts,
    switch,
    write_experts,
)
from anyshard.config.architecture import Architecture
from anyshard.config.records import fits

_SIZES = "num_experts", "moe_intermediate_size"
SHARED_EXPERT = {
    "mlp.shared_expert.gate_proj": "shared.gate",
    "mlp.shared_expert.up_proj": "shared.up",
    "mlp.shared_expert.down_proj": "shared.down",
    "mlp.shared_expert_gate": "shared_gate",
}


def read_qwen_experts(config: Json, shared: bool) -> Json:
    (step,), dense = values_of(config, "decoder_sparse_step"), config.get("mlp_only_layers") or []
    if not (isinstance(dense, list) and all(fits(int, layer) for layer in dense)):
        raise unsupported("mlp_only_layers", dense, "Make it a list of layer numbers.")
    width = count_of(config, "shared_expert_intermediate_size") if shared else 0
    return read_experts(
        config,
        *_SIZES,
        lambda layer: layer not in dense and (layer + 1) % step == 0 and config["num_experts"] != 0,
        normalized=switch(config, "norm_topk_prob"),
        shared_width=width,
        shared_gate=width > 0,
    )


def write_qwen_experts(architecture: Architecture, shared: bool) -> Json:
    experts = experts_of(architecture)
    return {
        **write_experts(architecture, *_SIZES),
        "norm_topk_prob": experts.normalized,
        "decoder_sparse_step": 1,
        "mlp_only_layers": dense_layers(architecture),
        **({"shared_expert_intermediate_size": experts.shared_width} if shared else {}),
    }


def _read(config: Json) -> Json:
    # Unlike Qwen2, it has its windows in every other one of the first layers.
    sliding = [layer % 2 == 0 and layer < config["max_window_layers"] for layer in layers_of(config)]
    kinds = config.get("layer_types") or ["sliding_attention" if slides else "full_attention" for slides in sliding]
    attention = read_llama_like(config, qkv_bias=switch(config, "qkv_bias"))
    return attention | read_window(config | {"layer_types": kinds}) | read_qwen_experts(config, shared=True)


def _write(architecture: Architecture) -> Json:
    attention = {"qkv_bias": architecture.qkv_bias, **write_rope(architecture), **write_window(architecture)}
    return attention | write_qwen_experts(architecture, shared=True)


QWEN2_MOE = replace(
    QWEN2,
    model_type="qwen2_moe",
    class_name="Qwen2Moe",
    keys={
        **QWEN2.keys,
        "hidden_size": ("hidden_size", 2048),
        "intermediate_size": ("ffn_hidden_size", 5632),
        "num_hidden_layers": ("num_layers", 24),
        "num_attention_heads": ("num_heads", 16),
        "num_key_value_heads": ("num_kv_heads", 16),
        "qkv_bias": (None, True),
        "num_experts": (None, 60),
        "num_experts_per_tok": (None, 4),
        "moe_intermediate_size": (None, 1408),
        "shared_expert_intermediate_size": (None, 5632),
        "decoder_sparse_step": (None, 1),
        "router_aux_loss_coef": (None, 0.001),
    },
    read=_read,
    write=_write,
    layer={**QWEN2.layer, **SHARED_EXPERT},
    experts=(PerExpert(), Fused()),
)
