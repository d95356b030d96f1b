"""adapter_config.json. Every key is followed, known to leave the saved model alone, or refused."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from anyshard.checkpoint.huggingface.files import read_json
from anyshard.config.lora import ALL_LINEAR
from anyshard.config.records import fits
from anyshard.errors import InputError
from anyshard.store.paths import AnyPath

ADAPTER_CONFIG = "adapter_config.json"
_MERGE = "Merge it with PEFT's merge_and_unload, and give the result."
_TASKS = (None, "CAUSAL_LM", "SEQ_CLS", "FEATURE_EXTRACTION")
_IDLE = {
    *("peft_version", "auto_mapping", "inference_mode", "runtime_config", "megatron_config", "megatron_core"),
    # PEFT corrects it from the kind of each module.
    "fan_in_fan_out",
    # These count only with an initialisation or a variant that is checked by its own key.
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config", "qalora_group_size"),
    # VeLoRA changes only how PEFT keeps activations for the backward pass.
    "velora_config",
}
_VARIANTS = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "lora_bias": "a bias on each adapter",
    "layer_replication": "repeated layers",
    "alora_invocation_tokens": "activated LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow's routing",
    "monteclora_config": "MonteCLoRA",
    "kasa_config": "KaSA",
}
_STARTS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
Names = str | list[str] | None


@dataclass(frozen=True)
class PeftConfig:
    """The keys that are followed, with PEFT's defaults."""

    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: int = 8
    lora_alpha: float = 8
    lora_dropout: float = 0.0
    use_rslora: bool = False
    rank_pattern: Mapping[str, int] = field(default_factory=dict)
    alpha_pattern: Mapping[str, float] = field(default_factory=dict)
    target_modules: Names = None
    exclude_modules: Names = None
    target_parameters: Names = None
    layers_to_transform: int | list[int] | None = None
    layers_pattern: Names = None
    modules_to_save: Names = None
    bias: str = "none"
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None
    ensure_weight_tying: bool = False

    def rank_and_alpha(self, name: str) -> tuple[int, float]:
        """name: of a module, or of a parameter that has an adapter of its own."""
        rank, alpha = _first_match(self.rank_pattern, name), _first_match(self.alpha_pattern, name)
        return self.r if rank is None else rank, self.lora_alpha if alpha is None else alpha

    def aims_at_parameter(self, name: str) -> bool:
        return _names(self.target_parameters, name)

    def aims_at_module(self, name: str) -> bool:
        targets, layers = self.target_modules, self.layers_to_transform
        if _names(self.exclude_modules, name):
            return False
        if not targets or (isinstance(targets, str) and targets.lower() == ALL_LINEAR):
            # Without targets, PEFT has a list for each family. The stored adapters are then that list.
            return bool(targets) or not self.target_parameters
        if not _names(targets, name):
            return False
        if isinstance(targets, str) or name in targets or layers in (None, []):
            return True
        return self._layer_of(name) in _listed(layers)

    def saves(self, tensor: str) -> bool:
        """Whether the tensor belongs to a module that trains whole."""
        words = tensor.split(".")
        modules = (".".join(words[:count]) for count in range(1, len(words)))
        return any(module.endswith(tuple(_listed(self.modules_to_save))) for module in modules)

    def token_ids(self, table: str) -> list[int]:
        """Return the ids whose rows train in this module."""
        ids = self.trainable_token_indices
        if isinstance(ids, dict):
            return next((own for name, own in ids.items() if table.endswith(name)), [])
        return ids or []

    def _layer_of(self, name: str) -> int | None:
        for pattern in _listed(self.layers_pattern) or [r"[^.]*"]:
            if found := re.search(rf"(?:^|\.)(?:{pattern})\.(?P<layer>\d+)\.", name):
                return int(found["layer"])
        return None


def read_config(folder: AnyPath) -> PeftConfig:
    path = folder / ADAPTER_CONFIG
    values = {key: value for key, value in read_json(path).items() if value is not None}
    if (kind := values.pop("peft_type", None)) != "LORA":
        raise InputError(f"{path}: peft_type is {kind!r:.60}, and anyshard has only LORA. {_MERGE}")
    if (task := values.pop("task_type", None)) not in _TASKS:
        raise InputError(f"{path}: task_type is {task!r:.60}; anyshard reads {', '.join(map(str, _TASKS[1:]))}.")
    if (start := values.pop("init_lora_weights", True)) not in _STARTS_THAT_KEEP_THE_BASE:
        raise InputError(
            f"{path}: init_lora_weights is {start!r:.60}, so the adapters belong to a base that PEFT has changed. "
            f"{_MERGE} Or save them with path_initial_model_for_weight_conversion."
        )
    followed = {each.name for each in fields(PeftConfig)}
    rest = {key: value for key, value in values.items() if key not in followed and key not in _IDLE}
    for key, value in rest.items():
        if value:
            what = (
                f"asks for {_VARIANTS[key]}, which anyshard lacks" if key in _VARIANTS else "is not known to anyshard"
            )
            raise InputError(f"{path}: {key:.80} ({value!r:.80}) {what}. {_MERGE}")
    if unknown := [key for key in rest if key not in _VARIANTS]:
        logging.getLogger(__name__).warning(
            f"note: {path} has {', '.join(unknown):.200}, which anyshard does not know, and takes to be switched off."
        )
    own = {key: value for key, value in values.items() if key in followed}
    for key, value in own.items():
        if not _is_valid(key, value):
            raise InputError(f"{path}: {key} cannot be {value!r:.120}; correct it.")
    return PeftConfig(**own)


def _is_valid(key: str, value: Any) -> bool:
    if key in ("rank_pattern", "alpha_pattern"):
        each = "r" if key == "rank_pattern" else "lora_alpha"
        return isinstance(value, dict) and all(_is_regex(k) and _is_valid(each, v) for k, v in value.items())
    if key == "trainable_token_indices":
        lists = value.values() if isinstance(value, dict) else [value]
        return all(isinstance(ids, list) and all(fits(int, number) for number in ids) for ids in lists)
    if key == "layers_to_transform":
        return all(fits(int, layer) for layer in _listed(value))
    if key in ("target_modules", "exclude_modules", "target_parameters", "layers_pattern", "modules_to_save"):
        are_patterns = isinstance(value, str) or key == "layers_pattern"
        return all(_is_regex(name) if are_patterns else isinstance(name, str) for name in _listed(value))
    if key == "bias":
        return value in ("none", "all", "lora_only")
    if key == "r":
        return fits(int, value) and value > 0
    if key in ("lora_alpha", "lora_dropout"):
        return fits(float, value) and (key == "lora_alpha" or value < 1)
    return isinstance(value, bool if key in ("use_rslora", "ensure_weight_tying") else str)


def _is_regex(pattern: Any) -> bool:
    try:
        re.compile(f"(?:{pattern})")
    except re.error:
        return False
    return isinstance(pattern, str)


def _listed(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]


def _names(targets: Names, name: str) -> bool:
    """A string is a regular expression for the whole name; a list has its last words."""
    if isinstance(targets, str):
        return re.fullmatch(targets, name) is not None
    return any(f".{name}".endswith(f".{target}") for target in targets or ())


def _first_match(patterns: Mapping[str, Any], name: str) -> Any:
    return next((value for pattern, value in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", name)), None)
