"""What the flags may change of a model whose layers are those of `transformers`, and what they may not."""

import dataclasses
from typing import Any

from anyshard.config.architecture import Architecture
from anyshard.config.fields import dashed, flatten
from anyshard.config.model import ModelConfig
from anyshard.errors import InputError
from anyshard.model.hosted.anatomy import anatomy_of
from anyshard.model.hosted.classes import config_of

_SIZES = {
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "ffn_hidden_size": "intermediate_size",
    "num_attention_heads": "num_attention_heads",
    "kv_channels": "head_dim",
}
"""Flags that may repeat what the config says, each with its key there."""
_ACCEPTED = (
    *("hf_model", "model_impl", "trust_remote_code", "score_head", "init_method_std", "make_vocab_size_divisible_by"),
    *("attention_dropout", "hidden_dropout", "max_position_embeddings", "extension"),
)
_OF_TRAINING = ("moe_aux_", "moe_z_", "moe_router_bias_", "moe_router_load_", "moe_use_upcycling", "mtp_")
"""Starts of the flags that --use-checkpoint-args does not set aside, since they ask for more than a shape."""


def adapted(flags: ModelConfig, stored: Architecture, source: str, stored_wins: bool) -> Architecture:
    """Apply the flags to the model. Only dropout, the reach of positions, a score head and adapters may change it."""
    assert stored.hosted is not None
    config, defaults = config_of(stored.hosted), flatten(ModelConfig())
    given = {name: value for name, value in flatten(flags).items() if value != defaults[name]}
    coefficients = flags.experts.moe_aux_loss_coeff
    unbalanced = bool(coefficients) and not any(coefficients)
    if unbalanced:
        del given["moe_aux_loss_coeff"]
    refused = [
        dashed(name)
        for name, value in given.items()
        if not (name in _ACCEPTED or name.startswith("lora_") or value == getattr(config, _SIZES.get(name, ""), None))
        if name.startswith(_OF_TRAINING) or not stored_wins
    ]
    if refused:
        raise InputError(
            f"{', '.join(refused)} cannot change the model in {source}, whose layers are those of transformers' "
            f"{anatomy_of(stored.hosted).class_name}; drop {'it' if len(refused) == 1 else 'them'}, and edit "
            "config.json for another model."
        )
    changes = _dropout(flags, config)
    if unbalanced and getattr(config, "output_router_logits", False):
        changes["output_router_logits"] = False
    if "init_method_std" in given:
        changes |= {key: flags.init_method_std for key in ("initializer_range", "init_std") if hasattr(config, key)}
    positions = flags.max_position_embeddings or stored.max_positions
    if positions != stored.max_positions:
        changes[config.attribute_map.get("max_position_embeddings", "max_position_embeddings")] = positions
    hosted = dataclasses.replace(stored.hosted, config={**stored.hosted.config, **changes})
    if positions != stored.max_positions and anatomy_of(hosted).weights != anatomy_of(stored.hosted).weights:
        raise InputError(
            f"the model in {source} has learned {stored.max_positions} positions; drop --max-position-embeddings."
        )
    score_head = flags.score_head or stored.score_head
    return flags.with_adapters(
        dataclasses.replace(stored, hosted=hosted, max_positions=positions, score_head=score_head)
    )


def _dropout(flags: ModelConfig, config: Any) -> dict[str, Any]:
    """Return the keys of the config that the two dropout flags change. Each class has names of its own for them."""
    rates = {
        key: rate
        for key, rate in config.to_dict().items()
        if "drop" in key and type(rate) in (int, float) and not key.startswith(("summary", "classifier", "layerdrop"))
    }
    changes: dict[str, Any] = {}
    for name in ("attention_dropout", "hidden_dropout"):
        rate = getattr(flags, name)
        keys = [key for key in rates if ("att" in key) == (name == "attention_dropout")]
        if rate and not keys:
            raise InputError(f"the config of a {config.model_type} model has no setting for {dashed(name)}; drop it.")
        changes |= {key: rate for key in keys if rate is not None and rate != rates[key]}
    return changes
