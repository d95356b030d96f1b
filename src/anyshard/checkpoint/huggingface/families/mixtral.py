"""Mixtral: Mistral with experts in every layer."""

from dataclasses import replace

from anyshard.checkpoint.huggingface.experts import Fused, PerExpert
from anyshard.checkpoint.huggingface.families.llama import read_llama_like
from anyshard.checkpoint.huggingface.families.mistral import MISTRAL
from anyshard.checkpoint.huggingface.family import Json, unsupported
from anyshard.checkpoint.huggingface.rope import write_rope
from anyshard.checkpoint.huggingface.routing import read_experts, write_experts

_SIZES = "num_local_experts", "intermediate_size"


def _read(config: Json) -> Json:
    if jitter := config.get("router_jitter_noise"):
        raise unsupported("router_jitter_noise", jitter, "It only adds noise in training; set it to 0.")
    return read_llama_like(config) | read_experts(config, *_SIZES)


MIXTRAL = replace(
    MISTRAL,
    model_type="mixtral",
    class_name="Mixtral",
    keys={
        **MISTRAL.keys,
        "rms_norm_eps": ("norm_eps", 1e-5),
        "sliding_window": ("sliding_window", None),
        "rope_theta": (None, 1e6),
        "num_local_experts": (None, 8),
        "num_experts_per_tok": (None, 2),
        "router_aux_loss_coef": (None, 0.001),
    },
    read=_read,
    write=lambda architecture: write_rope(architecture) | write_experts(architecture, *_SIZES),
    aliases={"num_experts": "num_local_experts"},
    experts=(PerExpert("block_sparse_moe.gate", "block_sparse_moe.experts", gate="w1", up="w3", down="w2"), Fused()),
)
