"""The parallel layout that an export is written for: its arguments, and what Megatron demands of it."""

import math
from typing import Any

from anyshard.checkpoint.megatron.arguments import Args
from anyshard.checkpoint.megatron.stages import layer_split
from anyshard.config.architecture import Architecture
from anyshard.config.convert import ConvertConfig
from anyshard.errors import InputError


def layout_args(architecture: Architecture, config: ConvertConfig, divisible_by: int) -> Args:
    per_stage, multiple = config.num_layers_per_virtual_pipeline_stage, divisible_by * config.tp
    if per_stage and (config.pp == 1 or architecture.num_layers % (config.pp * per_stage)):
        raise InputError(
            f"--num-layers-per-virtual-pipeline-stage {per_stage} needs a --pp above 1, and their product must "
            f"divide the {architecture.num_layers} layers."
        )
    chunks = architecture.num_layers // (config.pp * per_stage) if per_stage else 1
    return {
        "tensor_model_parallel_size": config.tp,
        "pipeline_model_parallel_size": config.pp,
        "virtual_pipeline_model_parallel_size": chunks if chunks > 1 else None,
        "num_layers_per_virtual_pipeline_stage": per_stage if chunks > 1 else None,
        "decoder_first_pipeline_num_layers": config.decoder_first_pipeline_num_layers,
        "decoder_last_pipeline_num_layers": config.decoder_last_pipeline_num_layers,
        "data_parallel_size": 1,
        "world_size": config.tp * config.pp,
        "padded_vocab_size": -(-architecture.vocab_size // multiple) * multiple,
    }


def checked_split(args: Args) -> list[int]:
    layers, pp = args["num_layers"], args["pipeline_model_parallel_size"]
    split = layer_split(args) if pp <= layers else [0]
    if sum(split) != layers or min(split) < 1:
        raise InputError(
            f"--pp {pp} does not deal the {layers} layers out evenly, as Megatron requires; choose a divisor. For "
            "Megatron-Core, --decoder-first-pipeline-num-layers and --decoder-last-pipeline-num-layers take the rest."
        )
    return split


def expert_args(architecture: Architecture, config: ConvertConfig, settings: dict[str, Any]) -> Args:
    assert architecture.experts
    experts, has_biases = architecture.experts, architecture.mlp_bias
    etp = config.expert_tensor_parallel_size or (1 if has_biases else config.tp)
    if experts.count % config.ep:
        raise InputError(
            f"--ep {config.ep} does not divide the {experts.count} experts, as Megatron requires; choose a divisor."
        )
    if experts.width % etp or (has_biases and etp > 1):
        why = "with biases" if has_biases else f"of {experts.width} channels"
        raise InputError(
            f"Megatron cannot split an expert {why} over {etp} ranks; set --expert-tensor-parallel-size 1."
        )
    ranks = math.lcm(config.tp, etp * config.ep)
    args: Args = {
        "expert_model_parallel_size": config.ep,
        "expert_tensor_parallel_size": etp,
        "data_parallel_size": ranks // config.tp,
        "world_size": ranks * config.pp,
        "moe_grouped_gemm": bool(settings.get("moe_grouped_gemm")),
    }
    if "[" in str(settings.get("moe_layer_freq")):
        # A line with a list looks for numbered layers, even if they are all alike.
        args["moe_layer_freq"] = [int(layer in architecture.expert_layers) for layer in range(architecture.num_layers)]
    return args


def check_divisible(architecture: Architecture, config: ConvertConfig, whole_latents: bool) -> None:
    a = architecture
    sizes = {"key-value heads": a.num_kv_heads}
    if any(a.block_spec(layer).feed_forward.name == "mlp" for layer in range(a.num_layers)):
        sizes["MLP channels"] = a.ffn_hidden_size
    if a.experts:
        sizes["channels of the shared expert"] = a.experts.shared_width
    elif config.ep > 1 or config.expert_tensor_parallel_size or config.moe_grouped_gemm:
        raise InputError("the model has no experts; drop --ep, --expert-tensor-parallel-size and --moe-grouped-gemm.")
    if a.latent and not whole_latents:
        sizes["channels of the queries' latent"] = a.latent.query_rank
        sizes["channels of the keys' latent"] = a.latent.key_value_rank + a.latent.rotated_dim
    if a.prediction_depths:
        sizes["hidden channels"] = a.hidden_size
    if uneven := [f"{size} {name}" for name, size in sizes.items() if size % config.tp]:
        fitting = [tp for tp in range(1, a.num_kv_heads + 1) if not any(n % tp for n in sizes.values())]
        raise InputError(
            f"--tp {config.tp} does not divide the model's {' and '.join(uneven)}, as Megatron requires; "
            f"choose from {', '.join(map(str, fitting))}."
        )
