"""Granite 3 MoE: Granite with experts in every layer."""

from dataclasses import replace

from anyshard.checkpoint.huggingface.experts import Fused
from anyshard.checkpoint.huggingface.families.granite import GRANITE
from anyshard.checkpoint.huggingface.family import Json
from anyshard.checkpoint.huggingface.routing import read_experts, write_experts
from anyshard.config.architecture import Architecture

_SIZES = "num_local_experts", "intermediate_size"
_BLOCK = "block_sparse_moe."


def _write(architecture: Architecture) -> Json:
    config = {key: value for key, value in GRANITE.write(architecture).items() if key != "mlp_bias"}
    return config | write_experts(architecture, *_SIZES)


GRANITEMOE = replace(
    GRANITE,
    model_type="granitemoe",
    class_name="GraniteMoe",
    keys={
        **GRANITE.keys,
        "num_local_experts": (None, 8),
        "num_experts_per_tok": (None, 2),
        "router_aux_loss_coef": (None, 0.001),
    },
    read=lambda config: GRANITE.read(config) | {"mlp_bias": False} | read_experts(config, *_SIZES),
    write=_write,
    experts=(
        Fused(_BLOCK + "router.layer", _BLOCK + "input_linear.weight", _BLOCK + "output_linear.weight"),
        Fused(_BLOCK + "router", _BLOCK + "experts.gate_up_proj", _BLOCK + "experts.down_proj"),
    ),
)
