"""The one call by which a launcher gets a layout."""

import dataclasses
from typing import Any

from anyshard.config.train import TrainConfig
from anyshard.cost.machine import Machine
from anyshard.errors import InputError
from anyshard.planner.candidates import Fixed
from anyshard.planner.job import Job
from anyshard.planner.machines import this_machine
from anyshard.planner.profile import Profile, read_profile


def choose_layout(job: Job, devices: int, profile: Profile | None = None, may_offload: bool = True) -> dict[str, Any]:
    """Return the flags, for `config.replace`, of the best plan on all the devices, or else on as many as can be used.

    They replace every layout flag of the job; "nproc_per_node" is the number of devices used, over all hosts. The
    profile defaults to --profile-file, and without one the hosts are taken to be like this one. CPU ranks are taken
    to share one host unless --gpus-per-node is set. Raises `search.NothingFitsError` if the devices are too few.
    """
    config = job.config
    profile = profile or (read_profile(config.planner.profile_file) if config.planner.profile_file else None)
    machine = this_machine(config.parallel, job.model.dtype)
    if profile and profile.machine.on_cpu != machine.on_cpu:
        raise InputError(
            f"{profile.path} was measured on {profile.machine.name}, not on {machine.name}; profile again."
        )
    fixed = Fixed(may_offload=may_offload)
    plan = job.plans(as_flags_say(profile.machine if profile else machine, config), devices, profile, fixed, top=1)[0]
    return plan.choice.settings() | job.kept_flags


def as_flags_say(machine: Machine, config: TrainConfig) -> Machine:
    return dataclasses.replace(
        machine.limited_to(config.planner.memory_gib),
        devices_per_host=config.machines.gpus_per_node or machine.devices_per_host,
        fixed_threads=config.parallel.threads or machine.fixed_threads,
    )
