"""The job of a user's own model, on as many processes as its flags ask for."""

import pickle
from functools import partial

from anyshard.comm.group import Group
from anyshard.config.parallel import UNSPLIT, ParallelConfig
from anyshard.config.train import TrainConfig
from anyshard.errors import InputError
from anyshard.launch.local import local_processes, on_all_ranks
from anyshard.launch.planning import print_dry_run, profile_under_save, profiling_team
from anyshard.own.model import check_task_flags
from anyshard.own.task import Task
from anyshard.planner.job import Job
from anyshard.planner.machines import this_machine
from anyshard.run.execution import Hardware
from anyshard.run.origin import Origin
from anyshard.run.task_plan import plan_task
from anyshard.training.task_trainer import TaskRecipe, TaskTrainer


def train_task(config: TrainConfig, task: Task) -> None:
    check_task_flags(config, task)
    parallel = config.parallel
    if config.planner.auto_layout and not parallel.nproc_per_node:
        config = config.replace(nproc_per_node=this_machine(parallel, config.precision.dtype_name).devices_per_host)
    if config.run.dry_run:
        print_dry_run(config, partial(TaskRecipe(task).plan, ranks=Group()))
    elif config.machines.profiling:
        profile_under_save(config, partial(_describe, _packed(task, profiling_team(config))))
    else:
        on_all_ranks(_train, config.parallel, config, _packed(task, config.parallel))


def _packed(task: Task, parallel: ParallelConfig) -> Task | bytes:
    """For other processes it goes as bytes, since multiprocessing would open a file for every tensor."""
    if (processes := local_processes(parallel)) == 1:
        return task
    try:
        return pickle.dumps(task)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise InputError(
            f"the task cannot be sent to {processes} processes ({error}); define its functions and classes at the top "
            "level of a module, or start the script with torchrun."
        ) from None


def _unpacked(task: Task | bytes) -> Task:
    return task if isinstance(task, Task) else pickle.loads(task)


def _train(config: TrainConfig, task: Task | bytes) -> None:
    with TaskTrainer(config, _unpacked(task)) as trainer:
        trainer.train()


def _describe(task: Task | bytes, config: TrainConfig) -> Job:
    return plan_task(_unpacked(task), config.replace(**UNSPLIT, skip_train=True), Origin(), Hardware(), None).job(
        config
    )
