"""Learning from pairs of answers: reward models, DPO, ORPO and SimPO. A sample's first row is the chosen one."""

import dataclasses
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshard.checkpoint.huggingface.write import exported_pad_id
from anyshard.checkpoint.stored import Checkpoint
from anyshard.config.preference import PreferenceConfig
from anyshard.data.microbatch import MicroBatch
from anyshard.engine.objective import Forward
from anyshard.model.heads import Output


class RowScorer:
    """Reads a reward model where its format does: transformers passes over the pad id, even if that ends a text."""

    def __init__(self, model: Checkpoint) -> None:
        linear = model.architecture is not None and model.architecture.score_head == "linear"
        self._pad_id = exported_pad_id(model) if linear else None

    def __call__(self, output: Output, batch: MicroBatch) -> Tensor:
        """-> [rows]"""
        if self._pad_id is None:
            return output.scores(batch.last_tokens)
        places = torch.arange(len(batch.tokens), device=batch.tokens.device) * (batch.tokens != self._pad_id)
        return output.scores(torch.maximum(places.cummax(0).values[batch.last_tokens], batch.first_tokens))


class PairwiseReward:
    """The Bradley-Terry loss, as a mean over pairs."""

    metrics, losses = ("loss", "accuracy", "margin"), ("loss",)

    def __init__(self, model: Checkpoint) -> None:
        self._scorer = RowScorer(model)

    def counts(self, batch: MicroBatch) -> Mapping[str, float]:
        return dict.fromkeys(self.metrics, len(batch.rows_per_sample))

    def shares(
        self, output: Output, batch: MicroBatch, per: Mapping[str, Tensor], loss_scale: float
    ) -> Mapping[str, Tensor]:
        chosen, rejected = self._scorer(output, batch).view(-1, 2).unbind(1)
        margin = chosen - rejected
        values = {"loss": -F.logsigmoid(margin), "accuracy": margin > 0, "margin": margin}
        return _summed(values, per)


class Dpo:
    """Direct preference optimisation, as a mean over pairs."""

    metrics, losses = ("loss", "accuracy", "margin", "chosen_reward", "rejected_reward"), ("loss",)

    def __init__(self, reference: Forward, config: PreferenceConfig) -> None:
        """reference: runs the frozen model."""
        self._reference, self._config = reference, config

    def prepare(self, batches: Sequence[MicroBatch]) -> Sequence[MicroBatch]:
        return with_reference_log_probs(self._reference, batches)

    def counts(self, batch: MicroBatch) -> Mapping[str, float]:
        return dict.fromkeys(self.metrics, len(batch.rows_per_sample))

    def shares(
        self, output: Output, batch: MicroBatch, per: Mapping[str, Tensor], loss_scale: float
    ) -> Mapping[str, Tensor]:
        sums, lengths = log_ratios(output, batch).view(-1, 2), _lengths(batch)
        return _shares(preference_loss(sums, lengths, self._config), self._config.dpo_beta * sums, per)


class _WithoutReference:
    """An answer's reward follows from its mean log-probability. The loss is a mean over pairs."""

    metrics, losses = Dpo.metrics, Dpo.losses

    def __init__(self, config: PreferenceConfig) -> None:
        self._config = config

    def counts(self, batch: MicroBatch) -> Mapping[str, float]:
        return dict.fromkeys(self.metrics, len(batch.rows_per_sample))


class Orpo(_WithoutReference):
    """Odds-ratio preference optimisation: the chosen answer's cross-entropy, and a loss on the two answers' odds."""

    def shares(
        self, output: Output, batch: MicroBatch, per: Mapping[str, Tensor], loss_scale: float
    ) -> Mapping[str, Tensor]:
        means, beta = _mean_log_probs(output, batch), self._config.orpo_beta
        # An answer that is certain would have infinite odds.
        log_odds = means - torch.log(-torch.expm1(means.clamp(max=-1e-7)))
        return _shares(-means[:, 0] - beta * F.logsigmoid(log_odds[:, 0] - log_odds[:, 1]), beta * means, per)


class SimPo(_WithoutReference):
    """Simple preference optimisation: the Bradley-Terry loss with a margin."""

    def shares(
        self, output: Output, batch: MicroBatch, per: Mapping[str, Tensor], loss_scale: float
    ) -> Mapping[str, Tensor]:
        rewards = self._config.simpo_beta * _mean_log_probs(output, batch)
        return _shares(-F.logsigmoid(rewards[:, 0] - rewards[:, 1] - self._config.simpo_gamma), rewards, per)


def with_reference_log_probs(reference: Forward, batches: Sequence[MicroBatch]) -> Sequence[MicroBatch]:
    """The reference has the policy's grid of ranks, so its results arise on just the ranks that need them."""
    prepared = []

    def note(output: Output, batch: MicroBatch) -> None:
        log_probs = output.log_probs()
        by_token = log_probs.new_zeros(len(batch.tokens)).index_copy_(0, batch.scored, log_probs)
        prepared.append(dataclasses.replace(batch, extras={**batch.extras, "reference_log_probs": by_token}))

    reference(batches, note)
    return prepared or batches


def log_ratios(output: Output, batch: MicroBatch) -> Tensor:
    """-> [rows]: the log of policy over reference, for each whole answer."""
    return _by_row(output.log_probs() - batch.extras["reference_log_probs"][batch.scored], batch)


def _by_row(values: Tensor, batch: MicroBatch) -> Tensor:
    """[scored] -> [rows]"""
    return values.new_zeros(len(batch.last_tokens)).index_add(0, batch.scored_rows, values)


def _lengths(batch: MicroBatch) -> Tensor:
    """-> [pairs, 2]"""
    return _by_row(torch.ones_like(batch.weights), batch).view(-1, 2)


def _mean_log_probs(output: Output, batch: MicroBatch) -> Tensor:
    """-> [pairs, 2]"""
    return _by_row(output.log_probs(), batch).view(-1, 2) / _lengths(batch).clamp(min=1)


def _shares(losses: Tensor, rewards: Tensor, per: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """losses: [pairs], rewards: [pairs, 2] -> the shares of `Dpo.metrics`."""
    chosen, rejected = rewards.unbind(1)
    values = {"loss": losses, "accuracy": chosen > rejected, "margin": chosen - rejected}
    values |= {"chosen_reward": chosen, "rejected_reward": rejected}
    return _summed(values, per)


def _summed(values: Mapping[str, Tensor], per: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """values: each [pairs]."""
    return {name: value.sum() * per[name] for name, value in values.items()} | {"by_sample": values["loss"].detach()}


def preference_loss(gains: Tensor, lengths: Tensor, config: PreferenceConfig) -> Tensor:
    """gains: [..., 2], the log of policy over reference for the better and the worse answer; lengths alike -> [...]."""
    beta, smoothing = config.dpo_beta, config.dpo_label_smoothing
    if config.dpo_loss == "ipo":
        # Per token, as its authors ran it: the target of 1 / (2 beta) is then the same for answers of any length.
        better, worse = (gains / lengths.clamp(min=1)).unbind(-1)
        return (better - worse - 1 / (2 * beta)).square()
    margin = beta * (gains[..., 0] - gains[..., 1])
    return -(1 - smoothing) * F.logsigmoid(margin) - smoothing * F.logsigmoid(-margin)
