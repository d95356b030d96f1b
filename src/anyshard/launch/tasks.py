"""The job of a user's own model, on as many processes as its flags ask for."""

import contextlib
import os
import pickle
import sys
from pathlib import Path

from anyshard.comm.world import World
from anyshard.config.environment import Seat, seat_from_environment
from anyshard.config.planner import ProfileOptions
from anyshard.config.train import TrainConfig
from anyshard.errors import InputError
from anyshard.launch.local import local_processes, spawn
from anyshard.launch.planning import profiling_team
from anyshard.own.task import Task
from anyshard.planner.machines import this_machine
from anyshard.planner.profile import check_writable, write_profile
from anyshard.planner.task_profiler import profile_task
from anyshard.terminal import say
from anyshard.training.dry_run import dry_run
from anyshard.training.execution import REPLICAS_ONLY, Hardware
from anyshard.training.origin import Origin
from anyshard.training.task_plan import TaskPlan, check_task_flags, plan_task, with_best_layout
from anyshard.training.task_trainer import TaskTrainer


def train_task(config: TrainConfig, task: Task) -> None:
    check_task_flags(config)
    parallel = config.parallel
    if config.planner.auto_layout and not parallel.nproc_per_node:
        config = config.replace(nproc_per_node=this_machine(parallel, config.precision.dtype_name).devices_per_host)
    if config.run.dry_run:
        _dry_run(config, task)
        return
    if config.machines.profiling and not config.checkpoint.save:
        raise InputError("--profiling writes its profile under --save; give that.")
    processes = local_processes(profiling_team(config) if config.machines.profiling else config.parallel)
    if processes == 1:
        _run(config, task)
        return
    try:
        # As bytes, since multiprocessing would open a file for every tensor.
        packed = pickle.dumps(task)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise InputError(
            f"the task cannot be sent to {processes} processes ({error}); define its functions and classes at the top "
            "level of a module, or start the script with torchrun."
        ) from None
    spawn(_run_packed, processes, config, packed)


def _run_packed(config: TrainConfig, packed: bytes) -> None:
    _run(config, pickle.loads(packed))


def _run(config: TrainConfig, task: Task) -> None:
    if config.machines.profiling:
        _profile(config, task, Path(config.checkpoint.save or "", "profile.json"))
        return
    with TaskTrainer(config, task) as trainer:
        trainer.train()


def _profile(config: TrainConfig, task: Task, output: Path) -> None:
    with contextlib.closing(World(config.parallel)) as world:

        def report(text: str) -> None:
            if world.rank == 0 and not config.log.quiet:
                say(text)

        world.host.on_first(lambda: check_writable(output))
        alone = config.replace(**REPLICAS_ONLY, skip_train=True)
        plan = world.host.together(lambda: plan_task(task, alone, Origin(), Hardware(), None))
        profile = profile_task(plan.job(config), plan.model, world, ProfileOptions().seconds_per_measurement, report)
        world.host.on_first(lambda: write_profile(profile, output))
        report(f"wrote {output}; next: anyshard plan --profile-file {output} --devices N")


def _dry_run(config: TrainConfig, task: Task) -> None:
    def planner(config: TrainConfig, origin: Origin, hardware: Hardware) -> TaskPlan:
        if not config.planner.auto_layout:
            return plan_task(task, config, origin, hardware, None)
        return with_best_layout(plan_task(task, config.replace(**REPLICAS_ONLY), origin, hardware, None), hardware)

    processes = local_processes(config.parallel)
    seat = seat_from_environment(os.environ) or Seat(0, processes, 0, processes)
    if seat.rank == 0:
        sys.stdout.write(dry_run(config, seat, planner, own_model=True))
