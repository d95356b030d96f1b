"""Models that wrap a text model and a vision tower. The text model trains, and all else is carried to the export."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from anyshard.checkpoint.huggingface.family import Family, Json, unsupported
from anyshard.config.architecture import Architecture

TEXT_CONFIG = "text_config"
OLD, NEW = "language_model.model.", "model.language_model."
"""The two prefixes that files give the text model's trunk."""
_OF_THE_WHOLE = (
    *("tie_word_embeddings", "quantization_config", "id2label", "num_labels"),
    *("bos_token_id", "eos_token_id", "pad_token_id"),
)
"""Keys that count for the text model too when the outer config has them."""


@dataclass(frozen=True)
class Wrapper:
    class_name: str
    text_type: str
    """The text model's `model_type`, where its config names none."""
    scores: bool = False
    """Whether it has a class for sequence classification, as a reward model needs."""
    old_names: bool = False
    """Whether transformers reads the old prefix."""
    required: Mapping[str, Any] = field(default_factory=dict)
    """Keys of the text model that it passes over, so that only one value is supported."""

    def text_config(self, config: Json) -> Json:
        """Return the text model's config, as if it stood alone."""
        text = config.get(TEXT_CONFIG) or {}
        if not isinstance(text, dict):
            raise unsupported(TEXT_CONFIG, text)
        for key, only in self.required.items():
            if text.get(key, only) != only:
                raise unsupported(f"{TEXT_CONFIG}.{key}", text[key])
        outer = {key: config[key] for key in _OF_THE_WHOLE if config.get(key) is not None}
        return {"model_type": self.text_type} | text | outer | {"architectures": config.get("architectures")}

    def outer_config(self, original: Json, text: Json, architecture: Architecture) -> Json:
        """Return the wrapper's config around that of the exported text model."""
        kind = "ForSequenceClassification" if architecture.score_head else "ForConditionalGeneration"
        # A release may spell its class otherwise than transformers does, and servers know it by that name.
        classes = [name for name in original.get("architectures") or () if str(name).endswith(kind)]
        of_heads = ("architectures", "id2label", "label2id")
        shared = {key: text[key] for key in (*_OF_THE_WHOLE, "label2id") if key in text and key in original}
        return {
            **{key: value for key, value in original.items() if key not in _OF_THE_WHOLE},
            **shared,
            **{key: text[key] for key in (*of_heads, "tie_word_embeddings", "dtype", "torch_dtype") if key in text},
            "architectures": classes or [self.class_name + kind],
            TEXT_CONFIG: {key: value for key, value in text.items() if key not in of_heads},
        }


WRAPPERS = {
    "gemma3": Wrapper("Gemma3", "gemma3_text", scores=True, old_names=True, required={"final_logit_softcapping": None}),
    "qwen3_5": Wrapper("Qwen3_5", "qwen3_5_text", scores=True),
    "qwen3_5_moe": Wrapper("Qwen3_5Moe", "qwen3_5_moe_text"),
    "kimi_k25": Wrapper("Kimi_K25", "deepseek_v3", old_names=True),
}


def wrapper_of(config: Json) -> Wrapper | None:
    return WRAPPERS.get(str(config.get("model_type")))


def text_config(config: Json) -> Json:
    """Return the config of the text model, wrapped or not."""
    wrapper = wrapper_of(config)
    return wrapper.text_config(config) if wrapper else config


def unwrapped_name(family: Family, name: str) -> str | None:
    """Return what a tensor of a wrapper is called in the text model alone; None if it is not that model's."""
    if name.removeprefix("language_model.").rpartition(".")[0] in family.heads:
        return name.removeprefix("language_model.")
    for prefix in (OLD, NEW, "language_model."):
        if name.startswith(prefix):
            # transformers 5 saves the layers of Kimi's text model under the name that its tower has for them.
            return family.base + re.sub(r"^blocks\.", f"{family.layer_prefix}.", name.removeprefix(prefix))
    return None


def in_trunk(family: Family, name: str) -> bool:
    return name.startswith(tuple(f"{family.base}{module}." for module in (*family.trunk, family.layer_prefix)))


def wrapped_name(family: Family, name: str, prefix: str) -> str:
    """The reverse of `unwrapped_name`, for one of the two prefixes. Other tensors keep their names."""
    if in_trunk(family, name):
        return prefix + name.removeprefix(family.base)
    return "language_model." + name if prefix == OLD and name.startswith("lm_head.") else name
