"""Next-token prediction, and the heads and the loss that each objective's name stands for."""

import dataclasses
from collections.abc import Mapping

from torch import Tensor

from anyshard.config.architecture import Architecture
from anyshard.data.microbatch import MicroBatch
from anyshard.engine.objective import Objective
from anyshard.errors import InputError
from anyshard.model.heads import Output
from anyshard.objectives.encoder import ENCODER_OBJECTIVES, Classification, MaskedWords, with_encoder_heads


class CrossEntropy:
    """Weighted next-token prediction. The samples' labels, weights and prefixes make it one objective or another."""

    metrics = losses = ("loss",)

    def counts(self, batch: MicroBatch) -> Mapping[str, float]:
        return {"loss": batch.weight_sum}

    def shares(
        self, output: Output, batch: MicroBatch, per: Mapping[str, Tensor], loss_scale: float
    ) -> Mapping[str, Tensor]:
        return {"loss": output.cross_entropy(batch.weights * per["loss"], loss_scale)}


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
    if name not in ("causal", "sft", "prefix-lm", "span-corruption"):
        raise InputError(f"--objective {name} is not supported.")
    return CrossEntropy()
