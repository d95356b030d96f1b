"""Whole jobs, on as many processes as their flags ask for."""

import functools
import pickle
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from anyshard.config.train import Extension, TrainConfig
from anyshard.errors import InputError
from anyshard.extension.bundle import Callback
from anyshard.launch.in_memory import with_objects
from anyshard.launch.local import local_processes, on_all_ranks
from anyshard.launch.planning import automatic_layout, print_dry_run, profile_under_save
from anyshard.launch.trained_object import weights_returning

if TYPE_CHECKING:
    from anyshard.own.task import Task


def train(
    config: TrainConfig | Mapping[str, Any],
    task: "Task | None" = None,
    *,
    extensions: Sequence[Extension] = (),
    callbacks: Sequence[Callback] = (),
    model: Any = None,
    tokenizer: Any = None,
    train_data: Any = None,
    valid_data: Any = None,
) -> None:
    """Do what `anyshard train` does, starting local processes if the layout needs several.

    With a task, its model and data take the place of those that the flags would describe.
    `model` and `tokenizer`, of transformers, stand for --hf-model, and `model` gets the trained weights.
    `train_data` and `valid_data`, lists of records or Datasets, stand for --data-path and --valid-data-path.
    """
    config = config if isinstance(config, TrainConfig) else TrainConfig.from_dict(config)
    config = config.with_extensions(extensions, callbacks)
    _check_sendable(config)
    if task is not None:
        if any(given is not None for given in (model, tokenizer, train_data, valid_data)):
            raise InputError("a task has its own model and data; drop model, tokenizer, train_data and valid_data.")
        from anyshard.launch.tasks import train_task

        train_task(config, task)
        return
    config = with_objects(config, model, tokenizer, train_data, valid_data)
    if config.machines.profiling and not config.run.dry_run:
        profile_under_save(config)
        return
    with automatic_layout(config) as laid_out, weights_returning(laid_out, model) as export:
        _train(laid_out, export)


def _train(config: TrainConfig, export: Path | None) -> None:
    if config.run.dry_run:
        _dry_run(config, whole=False)
    else:
        _check_sendable(config)
        on_all_ranks(_train_on_rank, config.parallel, config, export)


def _dry_run(config: TrainConfig, whole: bool) -> None:
    from anyshard.data.dataset import check_paths
    from anyshard.run.plan import plan_run
    from anyshard.training.evaluation import for_evaluation

    check_paths(config.data)
    print_dry_run(for_evaluation(config) if whole else config, functools.partial(plan_run, whole=whole))


def evaluate(
    config: TrainConfig | Mapping[str, Any],
    *,
    extensions: Sequence[Extension] = (),
    model: Any = None,
    tokenizer: Any = None,
    data: Any = None,
) -> dict[str, float] | None:
    """Do what `anyshard eval` does. Under torchrun or srun, only rank 0 gets the metrics."""
    config = config if isinstance(config, TrainConfig) else TrainConfig.from_dict(config)
    config = with_objects(config.with_extensions(extensions), model, tokenizer, data, None)
    with automatic_layout(config) as laid_out:
        if laid_out.run.dry_run:
            _dry_run(laid_out, whole=True)
            return None
        _check_sendable(laid_out)
        return on_all_ranks(_evaluate_on_rank, laid_out.parallel, laid_out)


def _check_sendable(config: TrainConfig) -> None:
    """Other processes get classes and functions by name, and import them."""
    if (processes := local_processes(config.parallel)) == 1:
        return
    for each in (*config.extensions.classes, *config.extensions.callbacks):
        try:
            pickle.dumps(each)
            if getattr(each, "__module__", None) == "__main__" and not hasattr(sys.modules["__main__"], "__file__"):
                raise TypeError("it is defined in a notebook or at a prompt")
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise InputError(
                f"{getattr(each, '__name__', type(each).__name__)} cannot be sent to {processes} processes ({error}); "
                "define it at the top level of a file."
            ) from None


def _train_on_rank(config: TrainConfig, export: Path | None) -> None:
    """export: where the weights go for the caller's model object, also after an early stop."""
    from anyshard.training.trainer import Trainer

    with Trainer(config) as trainer:
        trainer.train()
        if export:
            trainer.export_hf(export)


def _evaluate_on_rank(config: TrainConfig) -> dict[str, float] | None:
    from anyshard.training.evaluation import evaluate_everything

    return evaluate_everything(config)
