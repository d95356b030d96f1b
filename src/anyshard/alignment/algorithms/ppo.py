"""Proximal policy optimisation (Schulman et al., 2017), with the per-token KL penalty of Ziegler et al. (2019)."""

import torch
from torch import Tensor

from anyshard import Algorithm, Rollouts


class Ppo(Algorithm):
    kl_coef = 0.05
    metrics = ("clip_fraction",)

    def prepare(self, rollouts: Rollouts) -> dict[str, Tensor]:
        mask, values, flags = rollouts.mask, rollouts.values, self.config.value
        rewards = -self.kl_coef * (rollouts.old_log_probs - rollouts.reference_log_probs)
        rewards[torch.arange(len(mask)), mask.sum(1).long() - 1] += rollouts.rewards * mask[:, 0]

        # Past a completion's end, rewards and values are zero, and so is the advantage.
        advantages = torch.zeros_like(rewards)
        next_value = next_advantage = torch.zeros(len(mask))
        for t in reversed(range(mask.shape[1])):
            delta = rewards[:, t] + flags.gamma * next_value - values[:, t]
            advantages[:, t] = delta + flags.gamma * flags.gae_lambda * next_advantage
            next_value, next_advantage = values[:, t], advantages[:, t]

        mean = advantages.sum() / mask.sum().clamp(min=1)
        variance = ((advantages - mean).square() * mask).sum() / mask.sum().clamp(min=1)
        return {"advantages": (advantages - mean) * (variance + 1e-8).rsqrt() * mask, "returns": advantages + values}

    def loss(self, log_probs: Tensor, rollouts: Rollouts) -> dict[str, Tensor]:
        loss, clipped = self.clipped_loss((log_probs - rollouts.old_log_probs).exp(), rollouts.targets["advantages"])
        return {"loss": loss.sum(), "clip_fraction": clipped.sum()}

    def value_loss(self, values: Tensor, rollouts: Rollouts) -> Tensor:
        returns, limit = rollouts.targets["returns"], self.config.value.value_clip
        clipped = values.clamp(rollouts.values - limit, rollouts.values + limit)
        return 0.5 * ((values - returns).square().maximum((clipped - returns).square()) * rollouts.mask).sum()
