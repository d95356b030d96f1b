"""Where a run's moving average of the weights starts."""

import dataclasses

from anyshard.checkpoint.ema import has_average, renamed, without_average
from anyshard.checkpoint.stored import Checkpoint
from anyshard.config.train import TrainConfig
from anyshard.errors import InputError
from anyshard.layout.specs import AVERAGE, state_name
from anyshard.model.protocol import Model
from anyshard.run.origin import Origin


def with_average(
    config: TrainConfig, origin: Origin, model: Model, source: Checkpoint, load_optimizer: bool, notes: list[str]
) -> Checkpoint:
    """Return the start with an average for each tensor: the stored one if the run goes on, or else the weights."""
    stored, flags = origin.checkpoint, config.optimizer
    goes_on = bool(stored and origin.progress and has_average(stored))
    if config.checkpoint.use_ema and not (config.checkpoint.finetune or config.checkpoint.pretrained_checkpoint):
        raise InputError("a run cannot go on from the moving average, but a new one can start there; add --finetune.")
    if not flags.ema_decay:
        if config.checkpoint.export_ema:
            raise InputError("--export-ema needs a moving average to export; add --ema-decay, such as 0.999.")
        if stored and goes_on:
            notes.append(f"without --ema-decay, the moving average in {stored.path} is not carried on.")
        return without_average(source)
    if origin.progress and not (goes_on and load_optimizer):
        notes.append("the moving average starts from the weights as they are now.")
    pieces = dict(without_average(source).pieces)
    for spec in model.tensors().values():
        name = state_name(AVERAGE, spec.name)
        kept = stored and goes_on and load_optimizer and name in stored.pieces
        # Rows that a larger vocabulary adds start as their weights do, like a tensor that was frozen until now.
        known = stored.pieces[name] if stored and kept else []
        pieces[name] = known + renamed(source.pieces[spec.name], name)
    return dataclasses.replace(source, pieces=pieces)
