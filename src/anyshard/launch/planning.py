"""Profiling a job, and starting it under the layout that the planner chooses. Torch is imported only when needed."""

import contextlib
import dataclasses
import functools
import math
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from anyshard.config.environment import Seat, seat_from_environment
from anyshard.config.parallel import UNSPLIT, ParallelConfig
from anyshard.config.planner import ProfileOptions
from anyshard.config.train import TrainConfig
from anyshard.errors import InputError
from anyshard.launch.local import local_processes, on_all_ranks
from anyshard.planner.machines import this_machine
from anyshard.planner.profile import check_writable, write_profile
from anyshard.store.paths import is_url
from anyshard.terminal import say, warn

if TYPE_CHECKING:
    from anyshard.planner.job import Job
    from anyshard.run.plan import Planner

Describe = Callable[[TrainConfig], "Job"]
_CPU_PROFILING_RANKS = 4


def describe_job(config: TrainConfig, processes: int | None = None) -> "Job":
    """Settle the model and its batches as `train` would on that many processes, without reading weights or data."""
    from anyshard.planner.job import Job
    from anyshard.run.plan import plan_model

    parallel = config.parallel
    replicas = max(1, (processes or parallel.nproc_per_node or parallel.fewest_ranks) // parallel.ranks_per_replica)
    return Job(config, *plan_model(config, replicas))


def profile(config: TrainConfig, output: Path, seconds: float, describe: Describe | None = None) -> None:
    """Do what `anyshard profile` does. seconds: how long to repeat each timing for."""
    seat = seat_from_environment(os.environ)
    if not seat or seat.rank == 0:
        check_writable(output)
    describe = describe or functools.partial(describe_job, processes=seat.size if seat else None)
    on_all_ranks(_profile_on_rank, profiling_team(config), config, describe, output, seconds)


def profiling_team(config: TrainConfig) -> ParallelConfig:
    """Return the flags that start the processes of a profile."""
    parallel = config.parallel
    machine = this_machine(parallel, config.precision.dtype_name)
    ranks = parallel.nproc_per_node or machine.devices_per_host or _CPU_PROFILING_RANKS
    if machine.on_cpu:
        # A link takes two ranks. More ranks than cores would measure only the scheduler.
        ranks = max(2, min(ranks, machine.cores))
    return dataclasses.replace(parallel, **UNSPLIT, nproc_per_node=ranks)


def profile_under_save(config: TrainConfig, describe: Describe | None = None) -> None:
    """Do what Varuna's --profiling asks for."""
    if not config.checkpoint.save or is_url(config.checkpoint.save):
        raise InputError("--profiling writes its profile under --save; give a local one, or use `anyshard profile`.")
    profile(config, Path(config.checkpoint.save, "profile.json"), ProfileOptions().seconds_per_measurement, describe)


def _profile_on_rank(config: TrainConfig, describe: Describe, output: Path, seconds: float) -> None:
    from anyshard.comm.world import World
    from anyshard.planner.profiler import profile_model

    with contextlib.closing(World(config.parallel)) as world:

        def report(text: str) -> None:
            if world.rank == 0 and not config.log.quiet:
                say(text)

        job = world.host.together(lambda: describe(config))
        measured = profile_model(job, world, seconds, report)
        world.host.on_first(lambda: write_profile(measured, output))
        report(f"wrote {output}; next: anyshard plan --profile-file {output} --devices N")


def print_dry_run(config: TrainConfig, planner: "Planner") -> None:
    from anyshard.training.dry_run import dry_run

    processes = local_processes(config.parallel)
    seat = seat_from_environment(os.environ) or Seat(0, processes, 0, processes)
    if seat.rank == 0:
        sys.stdout.write(dry_run(config, seat, planner))


@contextlib.contextmanager
def automatic_layout(config: TrainConfig) -> Iterator[TrainConfig]:
    """Yield the flags to run with: under --auto-layout the planner's, else those given."""
    seat = seat_from_environment(os.environ)
    if not config.planner.auto_layout:
        yield config if seat else _with_ranks_for_teacher(config)
    elif seat is None or config.run.dry_run:
        yield config.replace(**_settings(config, seat))
    else:
        from anyshard.comm.world import World
        from anyshard.training.supervision import SUPERVISOR

        if SUPERVISOR.get(None):
            # An elastic launcher chooses the layout itself.
            yield config
            return
        # Hosts may differ, so one rank chooses for all. The run then joins the process group that this makes.
        with contextlib.closing(World(config.parallel)) as world:
            chosen = world.host.together(lambda: None if world.rank else _settings(config, seat))
            yield config.replace(**world.host.broadcast_json(chosen, 0))


def _with_ranks_for_teacher(config: TrainConfig) -> TrainConfig:
    """By default a job has the fewest processes that both the student's and the teacher's layout allow."""
    flags, fewest = config.distillation, config.parallel.fewest_ranks
    ranks = math.lcm(fewest, (flags.teacher_pp or 1) * math.lcm(flags.teacher_tp or 1, flags.teacher_ep or 1))
    return config if config.parallel.nproc_per_node or ranks == fewest else config.replace(nproc_per_node=ranks)


def _settings(config: TrainConfig, seat: Seat | None) -> dict[str, Any]:
    from anyshard.planner.choose import choose_layout

    parallel = config.parallel
    gpus = this_machine(parallel, config.precision.dtype_name).devices_per_host
    devices = seat.size if seat else parallel.nproc_per_node or gpus or parallel.fewest_ranks
    job = describe_job(config, devices)
    on_hosts = config.replace(gpus_per_node=seat.local_size if seat else devices)
    settings = choose_layout(dataclasses.replace(job, config=on_hosts), devices)
    if (used := settings["nproc_per_node"]) < devices:
        problem = f"no layout of this model and batch size fits {devices} processes"
        if seat:
            raise InputError(f"{problem}; start {used}.")
        warn(f"{problem}; using {used}.")
    return settings | {"auto_layout": False}
