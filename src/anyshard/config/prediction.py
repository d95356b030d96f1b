"""The flags of multi-token prediction."""

import dataclasses
from dataclasses import dataclass

from anyshard.config.architecture import Architecture
from anyshard.config.fields import Section, flag
from anyshard.errors import InputError

DEFAULT_FACTOR = 0.1


@dataclass(frozen=True)
class PredictionConfig(Section):
    """Multi-token prediction"""

    mtp_num_layers: int | None = flag(
        None,
        "Train this many extra depths, each predicting one token further ahead. With 0, stored ones are only kept. "
        "Default: a Hugging Face model's are only kept, and those of other checkpoints go on as they did.",
        low=0,
        high=64,
    )
    mtp_loss_scaling_factor: float | None = flag(
        None, f"The weight of their mean loss. Default: stored, or {DEFAULT_FACTOR}.", low=0
    )

    def applied_to(self, a: Architecture) -> Architecture:
        """Return the model with the depths that the flags ask for. It never loses any."""
        count, factor = self.mtp_num_layers, self.mtp_loss_scaling_factor
        if count == 0:
            return dataclasses.replace(a, prediction_loss=0.0)
        if count is None and factor is None:
            return a
        if count is None and not a.prediction_depths:
            if factor == 0:
                return a
            raise InputError("--mtp-loss-scaling-factor has no effect without --mtp-num-layers; add that, or drop it.")
        count = count or a.prediction_depths
        if count < a.prediction_depths:
            raise InputError(
                f"--mtp-num-layers is {count}, but the model has {a.prediction_depths} depths; "
                f"give {a.prediction_depths} to train them, or 0 to keep them as they are."
            )
        if factor == 0 and count > a.prediction_depths:
            raise InputError(
                "with --mtp-loss-scaling-factor 0 the depths would learn nothing; raise it, or drop --mtp-num-layers."
            )
        factor = (a.prediction_loss or DEFAULT_FACTOR) if factor is None else factor
        return dataclasses.replace(a, prediction_depths=count, prediction_loss=factor)
