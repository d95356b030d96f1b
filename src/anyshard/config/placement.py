"""Where the rollouts of `anyshard rl` are drawn. None of this changes a result."""

from dataclasses import dataclass

from anyshard.config.fields import Section, dashed, flag
from anyshard.errors import InputError


@dataclass(frozen=True)
class PlacementConfig(Section):
    """Where rollouts are drawn"""

    rollout_ranks: int = flag(0, "Give the job's last N ranks to the generator and the rewards; 0 shares all.", low=0)
    generator_copies: int | None = flag(
        None, "The most sets of weights that draw at once. Default: --rollout-lag + 1, as memory allows.", low=1
    )
    rollout_grace_seconds: float = flag(
        20.0, "How long a stop signal waits for the rollouts of --rollout-lag, so that they are saved.", low=0
    )

    def check_without_lag(self) -> None:
        for name in ("generator_copies", "rollout_grace_seconds"):
            if getattr(self, name) != getattr(PlacementConfig, name):
                raise InputError(f"{dashed(name)} has no meaning without --rollout-lag; give that, or drop it.")
