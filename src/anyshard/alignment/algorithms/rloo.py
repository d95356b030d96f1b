"""REINFORCE leave-one-out (Ahmadian et al., 2024). A completion is one action, with a ratio clipped as in TRL."""

from torch import Tensor

from anyshard import Algorithm, Rollouts


class Rloo(Algorithm):
    samples_per_prompt = 4
    kl_coef = 0.05
    compares_samples = True
    metrics = ("clip_fraction",)

    def prepare(self, rollouts: Rollouts) -> dict[str, Tensor]:
        kl = (rollouts.old_log_probs - rollouts.reference_log_probs).sum(1)
        centered, count = rollouts.centered(rollouts.rewards - self.kl_coef * kl, self.samples_per_prompt)
        # This is a reward less the mean of the others.
        return {"advantages": (centered * count / (count - 1).clamp(min=1)).float().flatten()}

    def count(self, rollouts: Rollouts) -> float:
        return float((rollouts.lengths > 0).sum())

    def loss(self, log_probs: Tensor, rollouts: Rollouts) -> dict[str, Tensor]:
        # A sum over thousands of tokens could overflow the exponential.
        ratio = (log_probs - rollouts.old_log_probs).sum(1).clamp(max=20).exp()
        loss, clipped = self.clipped_loss(ratio, rollouts.targets["advantages"])
        learned = rollouts.lengths > 0
        return {"loss": (loss * learned).sum(), "clip_fraction": (clipped * learned).sum()}
