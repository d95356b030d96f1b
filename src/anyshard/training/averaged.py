"""Measuring the moving average of the weights, which takes their place for the time."""

from collections.abc import Sequence
from typing import Any

import torch

from anyshard.comm.group import is_shared
from anyshard.errors import StoppedError
from anyshard.optim.averaging import swap_with_averages
from anyshard.training.recipe import Recipe, Run


def averaged_metrics(run: Run, recipe: Recipe, samples: Any, numbers: Sequence[int], prefix: str) -> dict[str, float]:
    """Return "PREFIX_ema_loss" and the like, or nothing if the run keeps no average."""
    if not (run.plan.trains and run.plan.config.optimizer.ema_decay):
        return {}
    _swap(run)
    try:
        metrics = recipe.evaluate(run, samples, numbers)
    except BaseException as error:
        # Swapping takes all ranks. After an error of one alone, the weights stay marked as unfit to be saved.
        if run.world.size == 1 or isinstance(error, StoppedError) or is_shared(error):
            _swap(run)
        raise
    _swap(run)
    return {f"{prefix}_ema_{key}": value for key, value in metrics.items() if key != "tokens"}


@torch.no_grad()
def _swap(run: Run) -> None:
    parameters, away = run.engine.parameters, run.engine.changed
    run.engine.changed = True
    parameters.settle()
    parameters.update(swap_with_averages)
    run.engine.changed = not away
