"""The flags that shape what any reinforcement-learning algorithm learns from."""

from dataclasses import dataclass
from typing import Literal

from anyshard.config.fields import Section, flag
from anyshard.errors import InputError


@dataclass(frozen=True, kw_only=True)
class PolicyLossConfig(Section):
    """The policy's loss"""

    clip_ratio_high: float | None = flag(
        None, "How far an update may raise a ratio. Default: --clip-ratio, times 1.4 for DAPO and 4/3 for GSPO.", low=0
    )
    entropy_coef: float = flag(0.0, "Subtracts this times the mean entropy of a token from the loss.", low=0)
    mask_truncated: bool = flag(False, "Learn nothing from a truncated rollout. Its reward still counts in its group.")
    overlong_buffer: int = flag(0, "Penalise a reply that ends within this many tokens of its limit.", low=0)
    overlong_penalty: float = flag(1.0, "That penalty at the limit. It grows evenly across the buffer.", low=0)
    importance_correction: Literal["lagged", "always", "never"] = flag(
        "lagged", "When to weight a token by the trainer's probability of it over the generator's."
    )
    importance_cap: float = flag(2.0, "The largest such weight.", low=1)
    replay_routing: bool = flag(False, "Send each token to the experts that the generator chose for it.")

    def check(self) -> None:
        if self.overlong_penalty != PolicyLossConfig.overlong_penalty and not self.overlong_buffer:
            raise InputError("--overlong-penalty has no effect without --overlong-buffer; give that too.")
        if self.importance_cap != PolicyLossConfig.importance_cap and self.importance_correction == "never":
            raise InputError("--importance-cap has no effect with --importance-correction never; drop one.")

    def check_without_lag(self) -> None:
        if self.importance_cap != PolicyLossConfig.importance_cap and not self.corrects(0):
            raise InputError(
                "--importance-cap has no effect without --rollout-lag or --importance-correction always; "
                "give one of those, or drop it."
            )

    def corrects(self, lag: int) -> bool:
        return self.importance_correction == "always" or (self.importance_correction == "lagged" and lag > 0)
