"""Profiling a user's own model, one section on the device at a time."""

import contextlib
import dataclasses
import gc
from collections.abc import Callable

import torch
from torch import Tensor

from anyshard.comm.mesh import Mesh
from anyshard.comm.world import World
from anyshard.cost.machine import Machine
from anyshard.cost.sections import Section
from anyshard.kernels.choice import choose_kernels
from anyshard.kernels.demands import Demands
from anyshard.layout.grid import Layout
from anyshard.own.batches import Batch, Examples
from anyshard.own.model import OwnModel
from anyshard.own.stages import OwnStages
from anyshard.planner.bench import Bench, Subject
from anyshard.planner.hardware import measure_machine, release_memory
from anyshard.planner.job import given_layout_flags
from anyshard.planner.machines import this_machine
from anyshard.planner.profile import Measurement, Profile
from anyshard.planner.profiler import describe_section, teams
from anyshard.planner.task_job import TaskJob
from anyshard.state.flat import FlatWeights


def profile_task(job: TaskJob, model: OwnModel, world: World, seconds: float, say: Callable[[str], None]) -> Profile:
    """All ranks call this together; rank 0 gets the whole profile. seconds: how long to repeat each timing for."""
    config, threads, measurements = job.config, torch.get_num_threads(), []
    machine = this_machine(config.parallel, config.precision.dtype_name).limited_to(config.planner.memory_gib)
    for ranks, _ in world.host.broadcast_json(list(teams(machine, world.seat.local_size, largest_tp=1)), 0):
        torch.set_num_threads(machine.threads(ranks) if machine.on_cpu else threads)
        with contextlib.closing(world.mesh(Layout(dp=ranks))) as team:
            if team.member:
                measurements.append(_measure(job, model, machine, team, seconds, say))
                release_memory(world.device)
            world.host.all_reduce(torch.zeros(1))
    torch.set_num_threads(threads)
    machine = dataclasses.replace(measure_machine(world, machine, 4 << 20), rank_memory_bytes=None)
    flags = given_layout_flags(config.parallel)
    return Profile(job.name, job.identity, job.global_batch_size, machine, tuple(measurements), flags)


def _measure(
    job: TaskJob, model: OwnModel, machine: Machine, team: Mesh, seconds: float, say: Callable[[str], None]
) -> Measurement:
    ranks, estimates = team.layout.dp, job.chain(machine, team.layout.dp).layers
    parameters = sum(section.parameters for section in estimates)
    bench = Bench(team.device, team.host, seconds, 16 * parameters)
    sections: list[Section] = []
    out_of_memory: dict[str, int] = {}
    for index, estimate in enumerate(estimates):
        room = machine.memory_limit(ranks) - 4 * (estimate.parameters + estimate.trainable)
        subject = bench.attempt(lambda index=index: _subject(job, model, index, team.device))  # type: ignore[misc]
        passes, too_large = bench.section(subject, job.micro_batch_sizes, room) if subject else ({}, 1)
        sections.append(dataclasses.replace(estimate, passes=passes))
        out_of_memory |= {estimate.name: too_large} if too_large else {}
        say(f"{estimate.name} ({ranks} at once): {describe_section(sections[-1], too_large)}")
        del subject
        # A parameter and the hook that collects its gradient refer to each other.
        gc.collect()
    demands = Demands(None, torch.float32, adamw=job.config.optimizer.name == "adam")
    kernels = choose_kernels(demands, team.device, job.config.parallel, team.host)
    rates = bench.optimizer(job.config.optimizer, torch.float32, parameters, kernels)
    return Measurement(ranks, torch.get_num_threads(), 1, tuple(sections), out_of_memory, *rates)


def _subject(job: TaskJob, model: OwnModel, index: int, device: torch.device) -> Subject:
    count, section = len(model.anatomy.sections), range(index, index + 1)
    mesh, dtype = Mesh(Layout(layer_split=(count,)), device), getattr(torch, job.config.precision.dtype_name)
    stages = OwnStages(model, mesh, dtype, job.config.parallel, only=section)
    source = model.starting_weights(None, False, [])
    for name, box, tensor in FlatWeights(stages.shards, torch.float32, device).weights():
        source.read_into(name, box, tensor)
    examples = Examples(model.task, model.task.dataset, 0, shuffle=False)

    def inputs(size: int) -> tuple[Tensor | None, Batch]:
        batch = examples.batch(range(size)).to(device)
        return stages.wire(index, True, batch).made_up(device) if index else None, batch

    def run(hidden: Tensor | None, batch: Batch) -> Tensor:
        output = stages.run(section, True, batch, hidden)
        return output[0] if index == count - 1 else output

    return Subject(run, inputs, stages.weight_gradients)
