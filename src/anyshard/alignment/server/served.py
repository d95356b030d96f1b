"""Comparing the config.json of the model that a server was started with to the policy's."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_DECISIVE = (
    *("model_type", "vocab_size", "hidden_size", "num_hidden_layers", "intermediate_size", "tie_word_embeddings"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "n_embd", "n_layer", "n_head", "rms_norm_eps"),
    *("num_experts", "num_local_experts", "n_routed_experts", "num_experts_per_tok", "moe_intermediate_size"),
    *("rope_theta", "rope_factor"),
)


def served_config(name: str, settings: Mapping[str, Any]) -> dict[str, Any] | None:
    """The server tells only the name. Return None unless this host has that folder, or that model in its cache.

    settings: the server's "model_config".
    """
    from huggingface_hub import try_to_load_from_cache

    name = settings.get("hf_config_path") or name
    try:
        # A relative path starts in the server's own working directory.
        if Path(name).is_absolute():
            file = Path(name) / "config.json"
        elif isinstance(cached := try_to_load_from_cache(name, "config.json", revision=settings.get("revision")), str):
            file = Path(cached)
        else:
            return None
        return dict(json.loads(file.read_bytes())) | dict(settings.get("hf_overrides") or {})
    except (OSError, ValueError, TypeError):
        return None


def differences(served: Mapping[str, Any], own: Mapping[str, Any]) -> list[str]:
    """A key that either leaves to its class's default is not compared."""
    theirs, ours = _flat(served), _flat(own)
    return [
        f"its {key} is {theirs[key]!r:.40}, and the policy's {ours[key]!r}"
        for key in _DECISIVE
        if theirs.get(key) is not None and ours.get(key) is not None and theirs[key] != ours[key]
    ]


def _flat(config: Mapping[str, Any]) -> dict[str, Any]:
    """Versions of transformers keep the rotary settings in different places."""
    text = dict(config["text_config"] if isinstance(config.get("text_config"), dict) else config)
    rope = text.get("rope_scaling") or text.get("rope_parameters")
    rope = rope if isinstance(rope, dict) else {}
    factor = rope.get("factor") if rope.get("rope_type", rope.get("type", "default")) != "default" else 1
    return text | {"rope_theta": rope.get("rope_theta", text.get("rope_theta")), "rope_factor": factor}
