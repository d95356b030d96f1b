"""The settings in which a resumed run differs from its checkpoint."""

import dataclasses
from typing import Any

from anyshard.config.architecture import Architecture
from anyshard.config.experts import LOSSES
from anyshard.config.fields import dashed, defaults_tagged, flatten
from anyshard.config.losses import TEACHER_LAYOUT_FLAGS
from anyshard.config.train import TrainConfig
from anyshard.run.origin import Origin

_NO_EFFECT_ON_RESULTS = ("parallel", "layouts", "placement", "planner", "machines", "checkpoint", "log")
_ANNOUNCED_OR_IDLE = {
    *TEACHER_LAYOUT_FLAGS,
    *("train_iters", "train_samples", "epochs", "global_batch_size", "seed", "data_order", "dialect"),
    *("exit_interval", "exit_duration_in_mins", "kill_switch_path", "dry_run", "data_cache_path"),
    *("override_opt_param_scheduler", "use_checkpoint_opt_param_scheduler", "log_completions"),
    *("num_labels", "label_names", "generator_batch_size", "generator_cache_gib"),
}
_CHANGING_BITS = (
    *("bitwise", "tensor_model_parallel_size", "context_parallel_size", "micro_batch_size", "sequence_parallel"),
    *("expert_model_parallel_size", "threads", "kernels", "compile", "teacher_tp", "teacher_ep"),
)
_MODEL_FLAGS = {"max_positions": "max_position_embeddings", "rope_base": "rotary_base", "rope_scaling": "rope_type"}
_BALANCING_FLAGS = {
    **{kind: f"moe_aux_loss_coeff of {kind}" for kind in LOSSES},
    "samples": "moe_aux_loss_samples",
    "z_loss": "moe_z_loss_coeff",
    "bias_rate": "moe_router_bias_update_rate",
}


def differences(config: TrainConfig, origin: Origin, architecture: Architecture | None) -> list[str]:
    """Return a warning that lists them, if there are any. The layout counts only under --bitwise."""
    stored = origin.checkpoint
    if not (stored and origin.progress):
        return []
    settings = dict(stored.settings) | {"seq_length": origin.progress.seq_length}
    pairs = {name: (settings[name], value) for name, value in _compared(config).items() if name in settings}
    if settings.get("bitwise"):
        flags = flatten(config)
        pairs |= {name: (settings[name], flags[name]) for name in _CHANGING_BITS if name in settings}
    if architecture and stored.architecture:
        before, now = _adjustable(stored.architecture), _adjustable(architecture)
        pairs |= {name: (before[name], now[name]) for name in now}
    changed = {name: (_shown(a), _shown(b)) for name, (a, b) in pairs.items() if _plain(a) != _plain(b)}
    if not changed:
        return []
    listed = "; ".join(f"{dashed(name)} was {before} and is {now}" for name, (before, now) in changed.items())
    leak = " Samples that were held out may now be trained on." if "split" in changed else ""
    return [f"these settings differ from those of {stored.path}: {listed}.{leak}"]


def _compared(config: TrainConfig) -> dict[str, Any]:
    flags = flatten(config)
    for section in (*_NO_EFFECT_ON_RESULTS, "model"):
        if hasattr(config, section):
            for name in flatten(getattr(config, section)):
                del flags[name]
    # Where these are not given, the checkpoint's hold.
    kept = {*flatten(config.schedule), *flatten(config.tokenizer), "seq_length"} - {"chat_template_kwargs"}
    kept.add("teacher_model")
    return {
        name: value
        for name, value in flags.items()
        if name not in _ANNOUNCED_OR_IDLE and not (name in kept and _plain(value) is None)
    }


def _adjustable(architecture: Architecture) -> dict[str, Any]:
    # The embedding's dropout has no flag of its own.
    fields = [name for name in defaults_tagged(Architecture, "dropout", "context") if name != "embedding_dropout"]
    lora = dataclasses.asdict(architecture.lora) if architecture.lora else {}
    values = {_MODEL_FLAGS.get(name, name): getattr(architecture, name) for name in fields}
    values |= {
        "mtp_num_layers": architecture.prediction_depths,
        "mtp_loss_scaling_factor": architecture.prediction_loss,
    }
    values |= {flag: getattr(architecture.balancing, name) for name, flag in _BALANCING_FLAGS.items()}
    return values | {f"lora_{name}": lora.get(name) for name in ("rank", "alpha", "dropout", "base_bits")}


def _plain(value: Any) -> Any:
    """A setting may have come back from JSON."""
    value = list(value) if isinstance(value, tuple) else value
    return None if value is False or value == [] else value


def _shown(value: Any) -> str:
    value = _plain(value)
    text = " ".join(map(str, value)) if isinstance(value, list) else "on" if value is True else str(value)
    return "not given" if value is None else text if len(text) <= 120 else f"{text[:120]}..."
