"""Group sequence policy optimisation (Zheng et al., 2025): a completion's ratio is its tokens' geometric mean."""

from torch import Tensor

from anyshard import Rollouts
from anyshard.alignment.algorithms.grpo import Grpo


class Gspo(Grpo):
    kl_coef = 0.0
    clip_ratio = 3e-4
    clip_asymmetry = 4 / 3

    def count(self, rollouts: Rollouts) -> float:
        return float((rollouts.lengths > 0).sum())

    def loss(self, log_probs: Tensor, rollouts: Rollouts) -> dict[str, Tensor]:
        weights = rollouts.mask / rollouts.lengths.clamp(min=1)[:, None]
        ratio = ((log_probs - rollouts.old_log_probs) * weights).sum(1, keepdim=True).exp()
        loss, clipped = self.clipped_loss(ratio, rollouts.targets["advantages"])
        if self.kl_coef:
            gap = rollouts.reference_log_probs - log_probs
            loss = loss + self.kl_coef * (gap.expm1() - gap)
        return {"loss": (loss * weights).sum(), "clip_fraction": (clipped * weights).sum()}
