"""The moving average of the weights that a checkpoint holds beside them."""

import dataclasses

from anyshard.checkpoint.stored import Checkpoint, Piece
from anyshard.errors import InputError
from anyshard.layout.specs import AVERAGE, state_name


def has_average(checkpoint: Checkpoint) -> bool:
    return any(name.startswith(state_name(AVERAGE, "")) for name in checkpoint.pieces)


def averaged_weights(checkpoint: Checkpoint) -> Checkpoint:
    """Return it without optimizer state, and with the values of its average in each tensor that was trained."""
    if not has_average(checkpoint):
        raise InputError(
            f"{checkpoint.path} holds no moving average of its weights; drop --use-ema, or train with --ema-decay."
        )
    pieces = {
        name: renamed(checkpoint.pieces.get(state_name(AVERAGE, name), checkpoint.pieces[name]), name)
        for name in checkpoint.weight_names
    }
    progress = checkpoint.progress and dataclasses.replace(checkpoint.progress, optimizer=None, unfrozen_at=None)
    return dataclasses.replace(checkpoint, pieces=pieces | checkpoint.carried, progress=progress)


def without_average(checkpoint: Checkpoint) -> Checkpoint:
    pieces = {name: held for name, held in checkpoint.pieces.items() if not name.startswith(state_name(AVERAGE, ""))}
    return dataclasses.replace(checkpoint, pieces=pieces)


def renamed(pieces: list[Piece], name: str) -> list[Piece]:
    return [dataclasses.replace(piece, name=name) for piece in pieces]
