"""Profiling a job, and starting it under the layout that the planner chooses. Torch is imported only when needed."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from anyshard.config.environment import Seat, seat_from_environment
from anyshard.config.parallel import ParallelConfig
from anyshard.config.planner import ProfileOptions
from anyshard.config.train import TrainConfig
from anyshard.cost.transformer import Workload
from anyshard.errors import InputError
from anyshard.launch.local import on_all_ranks
from anyshard.planner.choose import choose_layout
from anyshard.planner.job import Job
from anyshard.planner.machines import this_machine
from anyshard.planner.profile import check_writable, write_profile
from anyshard.terminal import say, warn

_CPU_PROFILING_RANKS = 4


def describe_job(config: TrainConfig, processes: int | None = None) -> Job:
    """Settle the model and its batches as `train` would on that many processes, without reading weights or data."""
    from anyshard.training.plan import plan_model

    parallel = config.parallel
    replicas = max(1, (processes or parallel.nproc_per_node or 1) // (parallel.tp * parallel.pp))
    architecture, seq_length, global_batch_size = plan_model(config, replicas)
    return Job(config, Workload.of(config, architecture, seq_length), global_batch_size)


def profile(config: TrainConfig, output: Path, seconds: float) -> None:
    """Do what `anyshard profile` does. seconds: how long to repeat each timing for."""
    seat = seat_from_environment(os.environ)
    if not seat or seat.rank == 0:
        check_writable(output)
    on_all_ranks(_profile_on_rank, profiling_team(config), config, seat.size if seat else None, output, seconds)


def profiling_team(config: TrainConfig) -> ParallelConfig:
    """Return the flags that start the processes of a profile."""
    parallel = config.parallel
    machine = this_machine(parallel, config.precision.dtype_name)
    ranks = parallel.nproc_per_node or machine.devices_per_host or _CPU_PROFILING_RANKS
    if machine.on_cpu:
        # A link takes two ranks. More ranks than cores would measure only the scheduler.
        ranks = max(2, min(ranks, machine.cores))
    return dataclasses.replace(
        parallel, tensor_model_parallel_size=1, pipeline_model_parallel_size=1, nproc_per_node=ranks
    )


def profile_under_save(config: TrainConfig) -> None:
    """Do what Varuna's --profiling asks for."""
    if not config.checkpoint.save:
        raise InputError("--profiling writes its profile under --save; give that, or use `anyshard profile`.")
    profile(config, Path(config.checkpoint.save, "profile.json"), ProfileOptions().seconds_per_measurement)


def _profile_on_rank(config: TrainConfig, launched: int | None, output: Path, seconds: float) -> None:
    from anyshard.comm.world import World
    from anyshard.planner.profiler import profile_transformer

    with contextlib.closing(World(config.parallel)) as world:

        def report(text: str) -> None:
            if world.rank == 0 and not config.log.quiet:
                say(text)

        job = world.host.together(lambda: describe_job(config, launched))
        measured = profile_transformer(job, world, seconds, report)
        world.host.on_first(lambda: write_profile(measured, output))
        report(f"wrote {output}; next: anyshard plan --profile-file {output} --devices N")


@contextlib.contextmanager
def automatic_layout(config: TrainConfig) -> Iterator[TrainConfig]:
    """Yield the flags to run with: under --auto-layout the planner's, else those given."""
    seat = seat_from_environment(os.environ)
    if not config.planner.auto_layout:
        yield config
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


def _settings(config: TrainConfig, seat: Seat | None) -> dict[str, Any]:
    parallel = config.parallel
    gpus = this_machine(parallel, config.precision.dtype_name).devices_per_host
    devices = seat.size if seat else parallel.nproc_per_node or gpus or parallel.tp * parallel.pp
    job = describe_job(config, devices)
    on_hosts = config.replace(gpus_per_node=seat.local_size if seat else devices)
    settings = choose_layout(
        on_hosts, job.workload.architecture, job.workload.seq_length, job.global_batch_size, devices
    )
    if (used := settings["nproc_per_node"]) < devices:
        problem = f"no layout of this model and batch size fits {devices} processes"
        if seat:
            raise InputError(f"{problem}; start {used}.")
        warn(f"{problem}; using {used}.")
    return settings | {"auto_layout": False}
