"""Profiling a model, one section on the device at a time."""

import contextlib
import dataclasses
import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import cast

import torch

from anyshard.comm.mesh import Mesh
from anyshard.comm.world import World
from anyshard.config.parallel import ParallelConfig
from anyshard.config.records import version_needed
from anyshard.cost.layers import LayerCost, ModelCost, powers_of_two_to
from anyshard.cost.machine import Machine
from anyshard.kernels.choice import choose_kernels
from anyshard.kernels.interface import Kernels
from anyshard.layout.grid import Layout
from anyshard.model.protocol import Model
from anyshard.planner.bench import Bench
from anyshard.planner.hardware import measure_machine, release_memory
from anyshard.planner.job import Job, given_layout_flags
from anyshard.planner.machines import this_machine
from anyshard.planner.profile import Measurement, Profile

_LONGEST_PASS_SECONDS, _SHORTEST_LENGTH = 2.0, 128


def profile_model(job: Job, world: World, seconds: float, say: Callable[[str], None]) -> Profile:
    """All ranks call this together; rank 0 gets the whole profile. seconds: how long to repeat each timing for."""
    config, model = job.config, cast(Model, job.model)
    parameters = sum(spec.numel for spec in model.tensors().values())
    machine = this_machine(config.parallel, model.dtype).limited_to(config.planner.memory_gib)
    demands = dataclasses.replace(
        model.demands(), adamw=config.optimizer.name in ("adam", "muon"), precision=config.precision
    )
    kernels = choose_kernels(demands, world.device, config.parallel, world.host)
    for warning in kernels.warnings:
        say(f"warning: {warning}")
    threads, measurements = torch.get_num_threads(), []
    for ranks, tp in world.host.broadcast_json(list(teams(machine, world.seat.local_size, model.largest_tp)), 0):
        torch.set_num_threads(machine.threads(ranks) if machine.on_cpu else threads)
        with contextlib.closing(world.mesh(Layout(tp=tp, dp=ranks // tp))) as mesh:
            if mesh.member:
                bench = Bench(mesh.device, mesh.host, seconds, 16 * parameters)
                measurements.append(_Profiler(job, machine, mesh, bench, kernels).measure(model, parameters, say))
                del bench
                release_memory(world.device)
            world.host.all_reduce(torch.zeros(1))
    torch.set_num_threads(threads)
    message_bytes = max(1 << 18, 4 * min(parameters, config.parallel.ddp_bucket_size))
    machine = dataclasses.replace(measure_machine(world, machine, message_bytes), rank_memory_bytes=None)
    flags, version = given_layout_flags(config.parallel), version_needed(model.architecture)
    return Profile(job.name, job.identity(), job.global_batch_size, machine, tuple(measurements), flags, version)


def teams(machine: Machine, local_ranks: int, largest_tp: int) -> Iterator[tuple[int, int]]:
    """Yield how many ranks measure at once, and their TP. Ranks on a CPU slow each other even without talking."""
    most = min(local_ranks, machine.cores // (machine.fixed_threads or 1) if machine.on_cpu else local_ranks) or 1
    for ranks in powers_of_two_to(most):
        if ranks == 1 or machine.on_cpu:
            yield ranks, 1
        if 1 < ranks <= largest_tp:
            yield ranks, ranks


@dataclass(frozen=True)
class _Profiler:
    job: Job
    machine: Machine
    mesh: Mesh
    bench: Bench
    kernels: Kernels

    def measure(self, whole: Model, parameters: int, say: Callable[[str], None]) -> Measurement:
        ranks, tp, threads = self.mesh.layout.world_size, self.mesh.layout.tp, torch.get_num_threads()
        where = f"TP {tp}" if tp > 1 else f"{ranks} at once" if ranks > 1 else "alone"
        if self.machine.on_cpu:
            where += ", 1 thread" if threads == 1 else f", {threads} threads"
        model, sections, out_of_memory = self._affordable(whole), [], {}
        costs = self._estimate(model)
        for estimate in costs.sections:
            section, too_large = self._section(model, estimate, costs.weight_bytes)
            sections.append(section)
            if too_large:
                out_of_memory[section.name] = too_large
            say(f"{section.name} ({where}): {describe_section(section, too_large)}")
            # A parameter and the hook that collects its gradient refer to each other.
            gc.collect()
        rates = self.bench.optimizer(self.job.config.optimizer, model.demands().dtype, parameters, self.kernels)
        shortened = model.seq_length if model.seq_length != whole.seq_length else None
        return Measurement(ranks, threads, tp, tuple(sections), out_of_memory, *rates, shortened)

    def _estimate(self, model: Model) -> ModelCost:
        speeds = self.machine.speeds.times(self.machine.threads(self.mesh.layout.world_size))
        return model.costs(speeds, self.machine.on_cpu, self.mesh.layout.tp, False, [1])

    def _affordable(self, model: Model) -> Model:
        """Halve the sequence while one pass would take very long, as in a large model on a CPU."""
        while (length := model.seq_length or 0) >= 2 * _SHORTEST_LENGTH and any(
            section.at(1).forward + section.at(1).backward > _LONGEST_PASS_SECONDS
            for section in self._estimate(model).sections
        ):
            model = model.with_length(length // 2)
        return model

    def _section(self, model: Model, estimate: LayerCost, weight_bytes: int) -> tuple[LayerCost, int | None]:
        state = estimate.parameters * weight_bytes + estimate.trainable * (4 if weight_bytes == 4 else 8)
        room, subject = self.machine.memory_limit(self.mesh.layout.world_size) - state, None
        plain = ParallelConfig(tp_comm_overlap=self.job.config.parallel.tp_comm_overlap, overlap_grad_reduce=False)
        if estimate.at(1).kept + estimate.at(1).working <= room:
            subject = self.bench.attempt(lambda: model.subject(estimate.name, self.mesh, plain, self.kernels))
        sizes = self.job.with_length(model.seq_length).micro_batch_sizes(self.machine.on_cpu)
        passes, too_large = self.bench.section(subject, sizes, room) if subject else ({}, 1)
        return dataclasses.replace(estimate, passes=passes), too_large


def describe_section(section: LayerCost, too_large: int | None) -> str:
    sizes = [
        f"micro-batch {size}: {1e3 * (p.forward + p.backward):.1f} ms, {(p.kept + p.working) / 2**20:.1f} MiB"
        for size, p in section.passes.items()
    ]
    return "; ".join([*sizes, f"micro-batch {too_large}: out of memory"] if too_large else sizes)
