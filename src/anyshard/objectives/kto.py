"""Kahneman-Tversky optimisation: learning from single answers that are marked as good or bad."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from anyshard.config.preference import PreferenceConfig
from anyshard.data.microbatch import MicroBatch
from anyshard.data.samples.verdicts import DESIRABLE
from anyshard.engine.objective import Forward, Objective
from anyshard.model.heads import Output
from anyshard.objectives.preferences import log_ratios, with_reference_log_probs


class _AgainstReference:
    metrics: tuple[str, ...]

    def __init__(self, reference: Forward) -> None:
        self._reference = reference

    def prepare(self, batches: Sequence[MicroBatch]) -> Sequence[MicroBatch]:
        return with_reference_log_probs(self._reference, batches)

    def counts(self, batch: MicroBatch) -> Mapping[str, float]:
        return dict.fromkeys(self.metrics, len(batch.rows_per_sample))


class _Survey(_AgainstReference):
    metrics, losses = ("log_ratio", "desirable"), ("log_ratio",)

    def shares(
        self, output: Output, batch: MicroBatch, per: Mapping[str, Tensor], loss_scale: float
    ) -> Mapping[str, Tensor]:
        values = log_ratios(output, batch), batch.fields[DESIRABLE].float()
        return {name: value.sum() * per[name] for name, value in zip(self.metrics, values)}


class Kto(_AgainstReference):
    """A mean over answers. Each step, and each validation, begins with a `survey`."""

    metrics, losses = ("loss", "kl", "margin", "chosen_reward", "rejected_reward"), ("loss",)

    def __init__(self, reference: Forward, config: PreferenceConfig) -> None:
        super().__init__(reference)
        self._config, self._baseline, self._good_share = config, 0.0, 0.0

    def survey(self, measure: Callable[[Objective], Mapping[str, float]]) -> None:
        """Estimate the policy's KL from the reference, which is the baseline that an answer must beat.

        measure: evaluates an objective on all the samples to come, each with another's answer (see `Mismatched`).
        """
        means = measure(_Survey(self._reference))
        self._baseline, self._good_share = max(means["log_ratio"], 0.0), means["desirable"]

    def shares(
        self, output: Output, batch: MicroBatch, per: Mapping[str, Tensor], loss_scale: float
    ) -> Mapping[str, Tensor]:
        flags, good = self._config, batch.fields[DESIRABLE].bool()
        rewards, baseline = flags.kto_beta * log_ratios(output, batch), flags.kto_beta * self._baseline
        losses = torch.where(
            good,
            flags.kto_desirable_weight * torch.sigmoid(baseline - rewards),
            flags.kto_undesirable_weight * torch.sigmoid(rewards - baseline),
        )
        # Over its share of the answers, a mean over all of them becomes the mean over one kind.
        chosen, rejected = rewards * good / (self._good_share or 1), rewards * ~good / ((1 - self._good_share) or 1)
        values = losses, torch.full_like(losses, self._baseline), chosen - rejected, chosen, rejected
        shares = {name: value.sum() * per[name] for name, value in zip(self.metrics, values)}
        return shares | {"by_sample": losses.detach()}
