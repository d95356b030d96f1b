"""The settings of rollouts that take several turns."""

from dataclasses import dataclass

from anyshard.config.fields import Section, dashed, flag, flatten
from anyshard.errors import InputError

DEFAULT_TIMEOUT_SECONDS = 120.0


@dataclass(frozen=True)
class EnvironmentConfig(Section):
    """Environments"""

    environment: str | None = flag(
        None, "FILE.py:NAME. NAME(record) makes an object whose step(reply) answers the model.", form="path"
    )
    max_turns: int = flag(8, "The most replies in a rollout.", low=1)
    environment_timeout: float | None = flag(
        None,
        f"Seconds that making an environment, or one step, may take. Default: {DEFAULT_TIMEOUT_SECONDS:g}, "
        "or just under --distributed-timeout-minutes if that is less.",
        low=1e-3,
    )
    max_open_environments: int = flag(1024, "The most rollouts of a step that have an environment at once.", low=1)

    def check(self) -> None:
        if not self.environment:
            for name, value in flatten(self).items():
                if value and value != getattr(EnvironmentConfig, name):
                    raise InputError(f"{dashed(name)} has no meaning without --environment; give that, or drop it.")
