"""A model's course through its updates: the schedule's clock, the loss scale, and steps that are skipped."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from anyshard.config.progress import Progress
from anyshard.config.train import TrainConfig
from anyshard.engine.ballot import Ballot
from anyshard.engine.engine import Engine
from anyshard.engine.objective import Objective
from anyshard.errors import TrainingError
from anyshard.optim.loss_scale import can_still_adapt, next_scale
from anyshard.optim.schedule import rates_at


class Updater:
    def __init__(self, config: TrainConfig, ballot: Ballot | None = None) -> None:
        self._config, self._ballot, self._failures, self._updates = config, ballot, 0, 0
        self.diverged = False

    def update(
        self, engine: Engine, progress: Progress, batches: Sequence[Any], objective: Objective, samples: int
    ) -> tuple[Progress, dict[str, Any]]:
        """Train on one global batch of `samples`. Returns the optimizer's new progress, and what to report."""
        assert progress.schedule is not None
        rates, scaling = rates_at(progress.schedule, progress.schedule_clock), progress.loss_scale
        result = engine.train_step(
            batches, objective, rates, progress.optimizer_steps + 1, scaling.scale if scaling else 1, self._ballot
        )
        record = {**result.metrics, "grad_norm": result.grad_norm, "learning_rate": rates.lr, "tokens": result.tokens}
        record |= {"loss_scale": scaling.scale} if scaling else {}
        progress = dataclasses.replace(progress, loss_scale=next_scale(self._config.precision, scaling, result.skipped))
        if result.skipped:
            self._failures += not can_still_adapt(self._config.precision, scaling)
            return progress, record | {"skipped": True}
        self._failures, self._updates = 0, self._updates + 1
        clock = progress.schedule_clock + samples
        return dataclasses.replace(progress, optimizer_steps=progress.optimizer_steps + 1, schedule_clock=clock), record

    def check_health(self, finished: bool = False) -> None:
        """Raise if too many steps in a row were not finite, or if the run has ended with no other kind."""
        if self._failures >= self._config.optimizer.max_skipped_steps or (
            finished and self._failures and not self._updates
        ):
            self.diverged = True
            raise TrainingError(
                f"the loss or the gradient was not finite in {self._failures} steps in a row. None of them reached the "
                "weights or a checkpoint. Lower --lr, or check the data and the starting weights."
            )
