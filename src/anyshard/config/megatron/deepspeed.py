"""The settings in a DeepSpeed config file."""

import json
from pathlib import Path
from typing import Any

from anyshard.config.flags import MAX_CONFIG_BYTES
from anyshard.errors import InputError

_SAME_VALUE = {
    "train_batch_size": "global_batch_size",
    "train_micro_batch_size_per_gpu": "micro_batch_size",
    "gradient_clipping": "clip_grad",
}
_LOSS_SCALING = ("loss_scale", "loss_scale_window", "hysteresis", "min_loss_scale")
_READ = (*_SAME_VALUE, "gradient_accumulation_steps", "fp16", "bf16", "bfloat16", "zero_optimization")
_EXECUTION_ONLY = (
    *("steps_per_print", "wall_clock_breakdown", "memory_breakdown", "dump_state", "flops_profiler", "comms_logger"),
    *("tensorboard", "wandb", "csv_monitor", "activation_checkpointing", "pipeline", "checkpoint", "aio"),
    *("prescale_gradients", "gradient_predivide_factor", "sparse_gradients", "communication_data_type"),
    *("data_types", "fp32_allreduce", "disable_allgather", "zero_allow_untested_optimizer", "elasticity"),
    "zero_force_ds_cpu_optimizer",
)


def read_deepspeed_config(
    path: str, replicas: int, micro_batch_size: int | None, problems: list[str], notes: list[str]
) -> dict[str, Any]:
    """Return the file's settings under their flags' names, and append to `problems` what cannot be honoured."""
    config = _without_auto(_read_json(path))
    for key, value in config.items():
        switched_off = not value or (isinstance(value, dict) and value.get("enabled") is False)
        if key not in (*_READ, *_EXECUTION_ONLY) and not switched_off:
            problems.append(f'--deepspeed_config {path}: "{key}" is unsupported; remove it, or give it as flags.')
    settings = {name: config[key] for key, name in _SAME_VALUE.items() if key in config}
    try:
        micro = settings.get("micro_batch_size", micro_batch_size)
        if "gradient_accumulation_steps" in config and micro:
            settings.setdefault("global_batch_size", int(micro) * int(config["gradient_accumulation_steps"]) * replicas)
        if config.get("zero_optimization", {}).get("offload_param", {}).get("device") in ("cpu", "nvme"):
            notes.append(f"{path}: offload_param has no effect; a rank's share of the weights stays on its device")
        if "stage" in config.get("zero_optimization", {}):
            settings["zero_stage"] = int(config["zero_optimization"]["stage"])
        return settings | _offloading(config) | _precision(config)
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise InputError(f"--deepspeed_config {path} has a value of the wrong kind ({error}); correct it.") from None


def _offloading(config: dict[str, Any]) -> dict[str, Any]:
    """What DeepSpeed would put on a disk goes to host memory too."""
    zero, settings = config.get("zero_optimization", {}), {}
    if zero.get("cpu_offload") or zero.get("offload_optimizer", {}).get("device") in ("cpu", "nvme"):
        settings["optimizer_cpu_offload"] = True
    if isinstance(kept := config.get("activation_checkpointing"), dict) and kept.get("cpu_checkpointing"):
        settings["activation_cpu_offload"] = True
    return settings


def _precision(config: dict[str, Any]) -> dict[str, Any]:
    sections = {"fp16": config.get("fp16", {}), "bf16": config.get("bf16", config.get("bfloat16", {}))}
    settings = {name: section["enabled"] for name, section in sections.items() if "enabled" in section}
    if True in settings.values():
        settings = dict.fromkeys(sections, False) | settings
    if settings.get("fp16"):
        fp16 = sections["fp16"]
        # A loss scale of 0 asks for the dynamic one.
        settings |= {name: fp16[name] for name in _LOSS_SCALING if fp16.get(name)}
        if "initial_scale_power" in fp16:
            settings["initial_loss_scale"] = 2.0 ** fp16["initial_scale_power"]
    return settings


def _without_auto(section: dict[str, Any], nested: bool = False) -> dict[str, Any]:
    """Drop the values that leave the choice to the flags."""
    return {
        key: _without_auto(value, nested=True) if isinstance(value, dict) and not nested else value
        for key, value in section.items()
        if value not in ("auto", None)
    }


def _read_json(path: str) -> dict[str, Any]:
    try:
        with Path(path).open("rb") as file:
            config = json.loads(file.read(MAX_CONFIG_BYTES))
    except OSError as error:
        raise InputError(f"--deepspeed_config {path} cannot be read ({error.strerror}); check the path.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"--deepspeed_config {path} is not valid JSON: {error}.") from None
    if not isinstance(config, dict):
        raise InputError(f"--deepspeed_config {path} must hold one JSON object.")
    return config
