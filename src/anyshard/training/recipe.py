"""What a run learns from. The trainer's loop is the same for every recipe."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, TypeVar

from anyshard.checkpoint.stored import Base
from anyshard.comm.group import Group
from anyshard.comm.world import World
from anyshard.config.progress import Progress
from anyshard.config.train import TrainConfig
from anyshard.data.dataset import check_paths
from anyshard.engine.ballot import Ballot
from anyshard.engine.engine import Engine
from anyshard.engine.objective import Objective
from anyshard.engine.updates import Updater
from anyshard.errors import StoppedError
from anyshard.objectives.z_loss import with_z_loss
from anyshard.run.execution import Hardware
from anyshard.run.origin import Origin
from anyshard.run.plan import RunPlan
from anyshard.training.companions import Companion
from anyshard.training.stopping import Stopper
from anyshard.training.watchdog import Watchdog

T = TypeVar("T")
Figures = dict[str, Any]
"""A line of the metrics file."""
Attachments = Mapping[str, Callable[[], bytes]]
"""Further files of a checkpoint, by name. Rank 0 calls each function, perhaps in another thread."""


@dataclass
class Run:
    """What the trainer shares with its recipe. A change of layout replaces `plan` and `engine`."""

    plan: RunPlan
    engine: Engine
    progress: Progress
    world: World
    resources: ExitStack
    ballot: Ballot
    updater: Updater
    stopper: Stopper
    watchdog: Watchdog
    emit: Callable[[Figures], None]

    def numbers_from(self, consumed: int) -> range:
        """Return the global numbers of the samples in the step that follows that many."""
        return range(consumed, consumed + self.plan.batch_sizes.at(consumed))

    def update(self, batches: Sequence[Any], objective: Objective, samples: int) -> Figures:
        objective = with_z_loss(objective, self.plan.config.losses.z_loss_coeff)
        self.progress, figures = self.updater.update(self.engine, self.progress, batches, objective, samples)
        return figures

    def load_round(self, load: Callable[[], T]) -> T:
        """Load the next part of a validation, unless a signal has asked for a stop."""
        self.ballot.expire()
        if self.ballot.carried("signal"):
            raise StoppedError("a stop signal has cut the validation short.")
        return self.world.host.together(load, users_code=True)


class Recipe:
    """All ranks make each call together."""

    def check(self, config: TrainConfig) -> None:
        """Refuse what can be refused before a model is fetched."""
        check_paths(config.data)

    def plan(self, config: TrainConfig, origin: Origin, hardware: Hardware, ranks: Group) -> RunPlan:
        raise NotImplementedError

    def open(self, run: Run) -> tuple[Base | None, Mapping[str, Companion]]:
        """Set up what learning needs beside the model. It is called again if a checkpoint proves damaged.

        Returns where the model's frozen weights lie, if they need no saving, and the further models to save.
        """
        raise NotImplementedError

    def step(self, run: Run, numbers: range) -> Figures:
        """Update the model from the samples with these global numbers."""
        raise NotImplementedError

    def evaluate(self, run: Run, samples: Any, numbers: Sequence[int]) -> dict[str, float]:
        raise NotImplementedError

    def attachments(self, run: Run) -> Attachments:
        """Return what a checkpoint must hold beside tensors, for a resume to go on as this run would."""
        return {}

    def moved(self, run: Run, old: Engine) -> None:
        """Follow the model from the engine `old` to the run's."""

    def lacks_next_batch(self) -> bool:
        """This rank's vote, so that all learn of a load that failed in the background."""
        return False
