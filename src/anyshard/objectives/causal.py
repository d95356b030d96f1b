"""Next-token prediction, and the heads and the loss that each objective's name stands for."""

import dataclasses
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from anyshard.config.architecture import Architecture
from anyshard.data.microbatch import MicroBatch
from anyshard.engine.objective import Objective
from anyshard.errors import InputError
from anyshard.model.depths import weights_by_depth
from anyshard.model.heads import Output
from anyshard.objectives.encoder import ENCODER_OBJECTIVES, Classification, MaskedWords, with_encoder_heads

NEXT_TOKEN_OBJECTIVES = ("causal", "sft", "prefix-lm", "span-corruption")


class CrossEntropy:
    """Weighted next-token prediction. The samples' labels, weights and prefixes make it one objective or another."""

    metrics = losses = ("loss",)

    def counts(self, batch: MicroBatch) -> Mapping[str, float]:
        return {"loss": batch.weight_sum}

    def shares(
        self, output: Output, batch: MicroBatch, per: Mapping[str, Tensor], loss_scale: float
    ) -> Mapping[str, Tensor]:
        return {"loss": output.cross_entropy(batch.weights * per["loss"], loss_scale)}


class WithDepths:
    """`CrossEntropy` in a training step of a model with extra prediction depths. Their losses stay out of "loss"."""

    losses = CrossEntropy.losses

    def __init__(self, architecture: Architecture) -> None:
        self._depths = architecture.prediction_depths
        self._factor = architecture.prediction_loss / self._depths
        self.metrics = ("loss", *(f"mtp_{depth + 1}_loss" for depth in range(self._depths)))

    def counts(self, batch: MicroBatch) -> Mapping[str, float]:
        return dict(zip(self.metrics, weights_by_depth(batch, self._depths).sum(axis=1, dtype=np.float64).tolist()))

    def shares(
        self, output: Output, batch: MicroBatch, per: Mapping[str, Tensor], loss_scale: float
    ) -> Mapping[str, Tensor]:
        weights = torch.from_numpy(weights_by_depth(batch, self._depths)).to(batch.weights.device, non_blocking=True)
        factors = torch.stack([per["loss"], *(per[name] * self._factor for name in self.metrics[1:])])
        # The backward pass through the first carries the gradient of them all.
        loss, *ahead = output.cross_entropy_by_depth(weights * factors[:, None], loss_scale)
        return dict(zip(self.metrics, [loss, *(share.detach() / self._factor for share in ahead)]))


def for_training(objective: Objective, architecture: Architecture) -> Objective:
    """Return what a training step minimises, given what a validation measures."""
    return WithDepths(architecture) if architecture.prediction_depths else objective


def with_heads_for(objective: str, architecture: Architecture, num_labels: int, pairs: bool) -> Architecture:
    """Return the model with the heads that an objective reads, and no others. pairs: BERT's sentence-pair head."""
    if objective in ENCODER_OBJECTIVES:
        return with_encoder_heads(objective, architecture, num_labels, pairs)
    if not architecture.causal:
        raise InputError(f"--objective {objective} needs a decoder, but this model attends both ways.")
    if objective == "reward":
        return dataclasses.replace(architecture, lm_head=False, score_head=architecture.score_head or "linear")
    return dataclasses.replace(architecture, lm_head=True, score_head=None)


def make_objective(name: str, architecture: Architecture) -> Objective:
    if name in ENCODER_OBJECTIVES:
        return MaskedWords(architecture.sentence_head) if name == "masked-lm" else Classification()
    if name not in NEXT_TOKEN_OBJECTIVES:
        raise InputError(f"--objective {name} is not supported.")
    return CrossEntropy()
