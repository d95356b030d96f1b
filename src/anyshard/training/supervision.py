"""The seam by which an elastic launcher has a say in every trainer of a process, such as one in a user's script."""

from contextvars import ContextVar
from typing import Any

from anyshard.comm.group import Group
from anyshard.config.train import TrainConfig
from anyshard.run.plan import Planner


class RoundOver(BaseException):
    """Ends a worker whose job goes on in another round. No `except Exception` in a script can swallow it."""


class Supervisor:
    """This one, for a trainer that no such launcher started, changes nothing. All ranks make each call together."""

    def admit(self, config: TrainConfig) -> TrainConfig:
        return config

    def fitting(self, planner: Planner, ranks: Group) -> Planner:
        """Return a planner that makes the layout suit the ranks that there are."""
        return planner

    def before_step(self) -> None:
        pass

    def wants_pause(self) -> bool:
        """This rank's vote. If any says yes, the trainer saves and reports a stop before its next step."""
        return False

    def pause(self) -> None:
        """Vote yes from now on, for a rank that has no vote of its own."""

    def observe(self, record: dict[str, Any]) -> None:
        """See a record after all callbacks have. On a stop, it may end the process by raising."""


SUPERVISOR: ContextVar[Supervisor] = ContextVar("supervisor")
