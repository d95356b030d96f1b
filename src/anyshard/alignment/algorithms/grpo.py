"""Group relative policy optimisation (Shao et al., 2024), averaged over the tokens of the whole batch."""

from torch import Tensor

from anyshard import Algorithm, Rollouts


class Grpo(Algorithm):
    samples_per_prompt = 8
    kl_coef = 0.04
    compares_samples = True
    prepare_needs = ()
    metrics = ("clip_fraction",)

    def prepare(self, rollouts: Rollouts) -> dict[str, Tensor]:
        centered, count = rollouts.centered(rollouts.rewards, self.samples_per_prompt)
        deviation = (centered.square().sum(1, keepdim=True) / (count - 1).clamp(min=1)).sqrt()
        return {"advantages": (centered / (deviation + 1e-4)).float().view(-1, 1)}

    def loss(self, log_probs: Tensor, rollouts: Rollouts) -> dict[str, Tensor]:
        ratio = (log_probs - rollouts.old_log_probs).exp()
        loss, clipped = self.clipped_loss(ratio, rollouts.targets["advantages"])
        if self.kl_coef:
            gap = rollouts.reference_log_probs - log_probs
            loss = loss + self.kl_coef * (gap.expm1() - gap)
        return {"loss": (loss * rollouts.mask).sum(), "clip_fraction": (clipped * rollouts.mask).sum()}
