"""The values that a run starts from: stored ones, and those of what the flags add to the model."""

from anyshard.checkpoint.huggingface.read import with_carried_depths
from anyshard.checkpoint.initial import Initializer
from anyshard.checkpoint.stored import Checkpoint
from anyshard.checkpoint.upcycle import upcycled, why_it_differs
from anyshard.config.architecture import Architecture
from anyshard.config.train import TrainConfig
from anyshard.errors import InputError
from anyshard.run.origin import Origin

_NAMES_SHOWN = 8


def starting_weights(
    config: TrainConfig, origin: Origin, architecture: Architecture, seed: int, notes: list[str]
) -> Checkpoint:
    initializer = Initializer(seed, config.model.init_method_std, config.model.init_method_xavier_uniform)
    stored = origin.checkpoint
    if stored is None or not stored.pieces:
        notes += [f"{stored.path} holds no weights, so the model starts from random ones."] if stored else []
        return initializer.new_model(architecture)
    stored = initializer.with_whole_depths(_with_own_depths(stored, architecture))
    if architecture.experts and not stored.transformer.experts:
        stored, reason = upcycled(stored, architecture, initializer), why_it_differs(architecture)
        start = f"near the dense model, since {reason}" if reason else "as the same function"
        notes.append(
            f"the MLPs of {stored.path} become {architecture.experts.count} experts each, which start {start}."
        )
    source = initializer.extend(stored, architecture)
    if architecture.vocab_size > stored.transformer.vocab_size:
        notes.append(f"the vocabulary grows from {stored.transformer.vocab_size} to {architecture.vocab_size} ids.")
    if new := [name for name in source.weight_names if name not in stored.pieces and ".lora_" not in name]:
        more = f" and {len(new) - _NAMES_SHOWN} more" if len(new) > _NAMES_SHOWN else ""
        notes.append(f"{stored.path} has no {', '.join(new[:_NAMES_SHOWN])}{more}; starting from random values.")
    return source


def _with_own_depths(stored: Checkpoint, architecture: Architecture) -> Checkpoint:
    """Where the run adds prediction depths, those that the checkpoint carries come first."""
    wanted = architecture.prediction_depths
    if wanted == stored.transformer.prediction_depths:
        return stored
    stored = with_carried_depths(stored)
    found = stored.transformer.prediction_depths
    if wanted < found:
        raise InputError(
            f"--mtp-num-layers is {wanted}, but {stored.path} has {found} prediction layers; "
            f"give {found} to train them, or drop the flag to keep them as they are."
        )
    if wanted > found and architecture.lora:
        raise InputError(
            f"LoRA would freeze new prediction depths at their random values, and {stored.path} has {found}; "
            "lower --mtp-num-layers, or train without adapters."
        )
    return stored
