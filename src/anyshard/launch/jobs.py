"""Whole jobs, on as many processes as their flags ask for."""

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from anyshard.config.train import TrainConfig
from anyshard.launch.local import on_all_ranks
from anyshard.launch.planning import automatic_layout, print_dry_run, profile_under_save

if TYPE_CHECKING:
    from anyshard.own.task import Task


def train(config: TrainConfig | Mapping[str, Any], task: "Task | None" = None) -> None:
    """Do what `anyshard train` does, starting local processes if the layout needs several.

    With a task, its model and data take the place of those that the flags would describe.
    """
    config = config if isinstance(config, TrainConfig) else TrainConfig.from_dict(config)
    if task is not None:
        from anyshard.launch.tasks import train_task

        train_task(config, task)
        return
    if config.machines.profiling and not config.run.dry_run:
        profile_under_save(config)
        return
    with automatic_layout(config) as laid_out:
        _train(laid_out)


def _train(config: TrainConfig) -> None:
    if config.run.dry_run:
        _dry_run(config, whole=False)
    else:
        on_all_ranks(_train_on_rank, config.parallel, config)


def _dry_run(config: TrainConfig, whole: bool) -> None:
    from anyshard.data.dataset import check_paths
    from anyshard.run.plan import plan_run
    from anyshard.training.evaluation import for_evaluation

    check_paths(config.data)
    print_dry_run(for_evaluation(config) if whole else config, functools.partial(plan_run, whole=whole))


def evaluate(config: TrainConfig | Mapping[str, Any]) -> dict[str, float] | None:
    """Do what `anyshard eval` does. Under torchrun or srun, only rank 0 gets the metrics."""
    config = config if isinstance(config, TrainConfig) else TrainConfig.from_dict(config)
    with automatic_layout(config) as laid_out:
        if laid_out.run.dry_run:
            _dry_run(laid_out, whole=True)
            return None
        return on_all_ranks(_evaluate_on_rank, laid_out.parallel, laid_out)


def _train_on_rank(config: TrainConfig) -> None:
    from anyshard.training.trainer import Trainer

    with Trainer(config) as trainer:
        trainer.train()


def _evaluate_on_rank(config: TrainConfig) -> dict[str, float] | None:
    from anyshard.training.evaluation import evaluate_everything

    return evaluate_everything(config)
