"""Putting users' layers into an architecture."""

import dataclasses
import json
from typing import Any

from anyshard.config.architecture import Architecture, SublayerSpec
from anyshard.config.records import write_record
from anyshard.config.train import TrainConfig
from anyshard.errors import InputError
from anyshard.extension.kinds import mistake
from anyshard.extension.layer import Layer
from anyshard.model.sublayers.extension import KIND, users_layers
from anyshard.model.users_layers import check_users_layers, describe
from anyshard.run.extensions.trials import try_layer

_SLOTS = {"attention": "mixer", "mlp": "feed_forward"}


def with_extensions(config: TrainConfig, architecture: Architecture) -> Architecture:
    """Return the model with the layers that it does not have yet. Stored ones stay where they are."""
    a = dataclasses.replace(architecture, extensions=config.extensions)
    check_users_layers(a)
    present = {own.name for layer in range(a.num_layers) for own in users_layers(a, layer)}
    for kind in config.extensions.loaded.layers:
        if kind.__name__ not in present:
            a = _with_layer(a, kind)
        places = [n for n in range(a.num_layers) if kind.__name__ in (own.name for own in users_layers(a, n))]
        if places != sorted(_blocks(kind, a.num_layers)):
            raise mistake(kind, "blocks", f"the stored model has this layer in the blocks {places}, so name those")
        try_layer(kind, a, places[0])
    return a


def _with_layer(a: Architecture, kind: type[Layer]) -> Architecture:
    name, slot = kind.__name__, _SLOTS[kind.replaces]
    if a.hosted:
        raise InputError(
            f"{name} needs the built-in model, but this one runs as a class of transformers; drop the layer, or "
            "start from a built-in family."
        )
    if a.lora:
        raise InputError(f"LoRA would freeze the new {name} layers at their random values; train without adapters.")
    blocks = [a.block_spec(layer) for layer in range(a.num_layers)]
    for layer in _blocks(kind, a.num_layers):
        if (taken := getattr(blocks[layer], slot)).name == KIND:
            raise InputError(
                f"{taken.settings['name']} and {name} both replace the {kind.replaces} of block {layer}; keep one."
            )
        settings = json.loads(json.dumps(write_record(describe(kind, a, layer))))
        changes = {slot: SublayerSpec(KIND, settings)}
        blocks[layer] = dataclasses.replace(blocks[layer], **changes)
    left = {spec.name for block in blocks for spec in (block.mixer, block.feed_forward)}
    gone: dict[str, Any] = dict.fromkeys({"experts", "latent", "delta"} - left)
    return dataclasses.replace(a, block_pattern=tuple(blocks), **gone)


def _blocks(kind: type[Layer], count: int) -> set[int]:
    numbers = range(count)[kind.blocks] if isinstance(kind.blocks, slice) else kind.blocks
    if not numbers or not all(-count <= number < count for number in numbers):
        raise mistake(kind, "blocks", f"the model has the blocks 0 to {count - 1}, so name some of those")
    return {number % count for number in numbers}
