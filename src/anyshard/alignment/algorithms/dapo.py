"""DAPO (Yu et al., 2025): GRPO with more room to raise a token than to lower it, dynamic sampling, and no KL term.

Its two ways to handle long replies, --overlong-buffer and --mask-truncated, serve every algorithm.
"""

from collections.abc import Sequence

from anyshard.alignment.algorithms.grpo import Grpo


class Dapo(Grpo):
    kl_coef = 0.0
    clip_asymmetry = 0.28 / 0.2

    def keeps(self, rewards: Sequence[float]) -> bool:
        """A group whose rewards are all equal has no gradient."""
        return len(set(rewards)) > 1
