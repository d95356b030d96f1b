"""On-policy distillation: the student draws, and a token's advantage is how much likelier the teacher finds it.

On average over the draws, the gradient is that of each token's KL(student, teacher).
"""

from torch import Tensor

from anyshard import Algorithm, Rollouts


class Distill(Algorithm):
    has_teacher = True
    prepare_needs = ()
    metrics = ("divergence", "clip_fraction")

    def loss(self, log_probs: Tensor, rollouts: Rollouts) -> dict[str, Tensor]:
        divergence = rollouts.old_log_probs - rollouts.teacher_log_probs
        loss, clipped = self.clipped_loss((log_probs - rollouts.old_log_probs).exp(), -divergence)
        if self.kl_coef:
            gap = rollouts.reference_log_probs - log_probs
            loss = loss + self.kl_coef * (gap.expm1() - gap)
        terms = {"loss": loss, "divergence": divergence, "clip_fraction": clipped}
        return {name: (term * rollouts.mask).sum() for name, term in terms.items()}
