"""Taking a stored model as --model-impl asks: with the built-in layers, or with those of `transformers`."""

import dataclasses
from collections.abc import Sequence

from anyshard.checkpoint.huggingface.read import from_stored
from anyshard.checkpoint.huggingface.tensors import Stored
from anyshard.checkpoint.huggingface.write import exported
from anyshard.checkpoint.lora import merged
from anyshard.checkpoint.stored import Checkpoint
from anyshard.config.hosted import Implementation, Trusted
from anyshard.errors import InputError


def as_implemented(checkpoint: Checkpoint, implementation: Implementation) -> Checkpoint:
    """The two implementations name and cut their weights differently, so they change by way of the export's form."""
    a, wanted = checkpoint.architecture, implementation.model_impl
    if a is None or wanted == "auto" or (wanted == "transformers") == (a.hosted is not None):
        return checkpoint
    if a.lora:
        raise InputError(
            f"the adapters of {checkpoint.path} belong to the other implementation; drop --model-impl, "
            "or merge them first with `anyshard checkpoint convert --merge-lora`."
        )
    try:
        tensors, config = exported(checkpoint, None)
        stored = {name: Stored(checkpoint.path, tuple(t.shape), t.dtype, t.copy_to) for name, t in tensors.items()}
        other = from_stored(checkpoint.path, config, stored, implementation)
    except InputError as error:
        raise InputError(f"--model-impl {wanted} cannot take the model in {checkpoint.path}: {error}") from None
    reason = f"it belongs to the other implementation, which is kept without --model-impl {wanted}"
    return dataclasses.replace(
        checkpoint,
        architecture=other.architecture,
        pieces=other.pieces,
        base=None,
        unreadable_state=checkpoint.unreadable_state or (reason if checkpoint.has_optimizer else None),
    )


def with_trust(checkpoint: Checkpoint, trusted: bool) -> Checkpoint:
    """trusted: whether this command has --trust-remote-code."""
    a = checkpoint.architecture
    if not (trusted and a and a.hosted and a.hosted.remote_code):
        return checkpoint
    hosted = Trusted(a.hosted.config, a.hosted.remote_code)
    return dataclasses.replace(checkpoint, architecture=dataclasses.replace(a, hosted=hosted))


def implementation_of(checkpoint: Checkpoint) -> Implementation:
    """Return the one under which its base, or its companions, fit it."""
    if (a := checkpoint.architecture) is None:
        return Implementation()
    return Implementation(
        "transformers" if a.hosted else "native", isinstance(a.hosted, Trusted), a.extensions.files, a.extensions
    )


def alike(checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
    """Return them with the same names for their weights, so that they can be compared or averaged."""
    hosted = [bool(each.architecture and each.architecture.hosted) for each in checkpoints]
    if all(hosted) or not any(hosted):
        return list(checkpoints)
    return [as_implemented(merged(each), Implementation("transformers")) for each in checkpoints]
