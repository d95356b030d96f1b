"""Dr. GRPO (Liu et al., 2025): GRPO that divides neither by a group's deviation nor by the lengths that were drawn."""

from torch import Tensor

from anyshard import Rollouts
from anyshard.alignment.algorithms.grpo import Grpo


class DrGrpo(Grpo):
    kl_coef = 0.0
    metrics_per_token = ("clip_fraction",)

    def prepare(self, rollouts: Rollouts) -> dict[str, Tensor]:
        centered, _ = rollouts.centered(rollouts.rewards, self.samples_per_prompt)
        return {"advantages": centered.float().view(-1, 1)}

    def count(self, rollouts: Rollouts) -> float:
        return float((rollouts.lengths > 0).sum()) * self.config.rollout.new_tokens
