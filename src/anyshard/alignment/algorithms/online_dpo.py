"""Online DPO (Guo et al., 2024). With more than two samples, each prompt averages over its strictly ranked pairs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshard import Algorithm, InputError, RlConfig, Rollouts


class OnlineDpo(Algorithm):
    samples_per_prompt = 2
    compares_samples = whole_groups = True
    prepare_needs = ()
    metrics = ("accuracy",)

    def __init__(self, config: RlConfig) -> None:
        super().__init__(config)
        if self.kl_coef or config.rl.no_reference:
            raise InputError("online DPO is held to its reference by --dpo-beta; drop --kl-coef and --no-reference.")
        if config.policy_loss.clip_ratio_high is not None:
            raise InputError("online DPO has no ratio to clip; drop --clip-ratio-high.")

    def count(self, rollouts: Rollouts) -> float:
        """Prompts whose completions all tie teach nothing, and do not count."""
        return float(self._ranked(rollouts).any(dim=(1, 2)).sum())

    def loss(self, log_probs: Tensor, rollouts: Rollouts) -> dict[str, Tensor]:
        flags, ranked = self.config.preference, self._ranked(rollouts)
        gains = (log_probs - rollouts.reference_log_probs).sum(1).view(-1, self.samples_per_prompt)
        margins = gains[:, :, None] - gains[:, None, :]
        beta, smoothing = flags.dpo_beta, flags.dpo_label_smoothing
        if flags.dpo_loss == "ipo":
            losses = (margins - 1 / (2 * beta)).square()
        else:
            losses = -torch.lerp(F.logsigmoid(beta * margins), F.logsigmoid(-beta * margins), smoothing)
        weights = ranked / ranked.sum(dim=(1, 2), keepdim=True).clamp(min=1)
        return {"loss": (losses * weights).sum(), "accuracy": ((margins > 0) * weights).sum()}

    def _ranked(self, rollouts: Rollouts) -> Tensor:
        """-> [prompts, samples, samples]: whether the first completion has the higher reward."""
        rewards = rollouts.rewards.view(-1, self.samples_per_prompt)
        learned = rollouts.lengths.view_as(rewards) > 0
        return (rewards[:, :, None] > rewards[:, None, :]) & learned[:, :, None] & learned[:, None, :]
