"""Profiling the transformer, one section at a time and on made-up tokens."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from anyshard.comm.mesh import Mesh
from anyshard.comm.world import World
from anyshard.config.parallel import ParallelConfig
from anyshard.cost.machine import Machine
from anyshard.cost.sections import Chain, Section
from anyshard.cost.transformer import Workload, block_name, estimate_chain
from anyshard.data.microbatch import MicroBatch, collate
from anyshard.data.sample import Row, Sample
from anyshard.kernels.choice import choose_kernels
from anyshard.kernels.demands import Demands
from anyshard.kernels.interface import Kernels
from anyshard.layout.grid import Layout
from anyshard.layout.tensors import count_parameters
from anyshard.model.heads import Output
from anyshard.model.placement import Placement
from anyshard.model.transformer import TransformerStage
from anyshard.planner.bench import Bench, Subject
from anyshard.planner.hardware import measure_machine, release_memory
from anyshard.planner.job import Job, given_layout_flags, micro_batch_sizes
from anyshard.planner.machines import this_machine
from anyshard.planner.profile import Measurement, Profile
from anyshard.state.flat import FlatWeights

_ONE_SECTION_EACH = (0, 1, 0)
_LONGEST_PASS_SECONDS, _SHORTEST_LENGTH = 2.0, 128


def profile_transformer(job: Job, world: World, seconds: float, say: Callable[[str], None]) -> Profile:
    """All ranks call this together; rank 0 gets the whole profile. seconds: how long to repeat each timing for."""
    config, workload = job.config, job.workload
    machine = this_machine(config.parallel, workload.dtype).limited_to(config.planner.memory_gib)
    dtype, adamw = getattr(torch, workload.dtype), workload.optimizer == "adam"
    demands = Demands(workload.architecture, dtype, workload.seq_length, adamw=adamw, precision=config.precision)
    kernels = choose_kernels(demands, world.device, config.parallel, world.host)
    for warning in kernels.warnings:
        say(f"warning: {warning}")
    threads, measurements = torch.get_num_threads(), []
    for ranks, tp in world.host.broadcast_json(list(teams(machine, world.seat.local_size, workload.largest_tp)), 0):
        torch.set_num_threads(machine.threads(ranks) if machine.on_cpu else threads)
        layout = Layout(tp=tp, dp=ranks // tp, layer_split=_ONE_SECTION_EACH)
        with contextlib.closing(world.mesh(layout)) as mesh:
            if mesh.member:
                measurements.append(_Profiler(job, machine, mesh, seconds, kernels).measure(say))
                release_memory(world.device)
            world.host.all_reduce(torch.zeros(1))
    torch.set_num_threads(threads)
    message_bytes = max(1 << 18, min(4 * count_parameters(workload.architecture), 4 * config.parallel.ddp_bucket_size))
    machine = dataclasses.replace(measure_machine(world, machine, message_bytes), rank_memory_bytes=None)
    flags = given_layout_flags(config.parallel)
    return Profile(job.name, job.identity(), job.global_batch_size, machine, tuple(measurements), flags)


def teams(machine: Machine, local_ranks: int, largest_tp: int) -> Iterator[tuple[int, int]]:
    """Yield how many ranks measure at once, and their TP. Ranks on a CPU slow each other even without talking."""
    most = min(local_ranks, machine.cores // (machine.fixed_threads or 1) if machine.on_cpu else local_ranks) or 1
    for ranks in sorted({*(1 << power for power in range(most.bit_length())), most}):
        if ranks == 1 or machine.on_cpu:
            yield ranks, 1
        if 1 < ranks <= largest_tp:
            yield ranks, ranks


@dataclass(frozen=True)
class _Profiler:
    job: Job
    machine: Machine
    mesh: Mesh
    seconds: float
    kernels: Kernels

    def measure(self, say: Callable[[str], None]) -> Measurement:
        ranks, tp, threads = self.mesh.layout.world_size, self.mesh.layout.tp, torch.get_num_threads()
        workload, parameters = self._affordable(), count_parameters(self.job.workload.architecture)
        bench = Bench(self.mesh.device, self.mesh.host, self.seconds, 16 * parameters)
        sections, out_of_memory = [], dict[str, int]()
        for estimate in self._estimate(workload).sections:
            section, too_large = self._section(bench, workload, estimate)
            sections.append(section)
            out_of_memory |= {section.name: too_large} if too_large else {}
            where = f"TP {tp}" if tp > 1 else f"{ranks} at once" if ranks > 1 else "alone"
            where += f", {threads} thread{'s' * (threads > 1)}" * self.machine.on_cpu
            say(f"{section.name} ({where}): {describe_section(section, too_large)}")
        rates = bench.optimizer(self.job.config.optimizer, getattr(torch, workload.dtype), parameters, self.kernels)
        shortened = workload.seq_length if workload != self.job.workload else None
        return Measurement(ranks, threads, tp, tuple(sections), out_of_memory, *rates, shortened)

    def _estimate(self, workload: Workload) -> Chain:
        speeds = self.machine.speeds.times(self.machine.threads(self.mesh.layout.world_size))
        return estimate_chain(workload, speeds, self.machine.on_cpu, self.mesh.layout.tp, False, [1])

    def _affordable(self) -> Workload:
        """Halve the sequence while one pass would take very long, as in a large model on a CPU."""
        workload = self.job.workload
        while workload.seq_length >= 2 * _SHORTEST_LENGTH and any(
            section.at(1).forward + section.at(1).backward > _LONGEST_PASS_SECONDS
            for section in self._estimate(workload).sections
        ):
            workload = dataclasses.replace(workload, seq_length=workload.seq_length // 2)
        return workload

    def _section(self, bench: Bench, workload: Workload, estimate: Section) -> tuple[Section, int | None]:
        state = estimate.parameters * workload.element_bytes + estimate.trainable * (
            4 + 4 * (workload.dtype != "float32")
        )
        room = self.machine.memory_limit(self.mesh.layout.world_size) - state
        fits = estimate.at(1).kept + estimate.at(1).working <= room
        subject = bench.attempt(lambda: self._subject(workload, estimate.name)) if fits else None
        sizes = micro_batch_sizes(workload, self.job.global_batch_size, self.machine.on_cpu)
        passes, too_large = bench.section(subject, sizes, room) if subject else ({}, 1)
        return dataclasses.replace(estimate, passes=passes), too_large

    def _subject(self, workload: Workload, name: str) -> Subject:
        a, device, dtype = workload.architecture, self.mesh.device, getattr(torch, workload.dtype)
        windows = {block_name(window := workload.window(layer)): window for layer in range(a.num_layers)}
        one_layer = dataclasses.replace(
            a, sliding_window=windows.get(name), full_attention_layers=(), lima_dropout=False
        )
        plain = ParallelConfig(tp_comm_overlap=self.job.config.parallel.tp_comm_overlap)
        placement = Placement(one_layer, self.mesh, plain, self.kernels)
        stage = TransformerStage(placement, {"embedding": 0, "head": 2}.get(name, 1), dtype, plain)
        for bucket in FlatWeights(placement.shards, dtype, device).buckets:
            _fill(bucket.weights, 0.02)

        def inputs(size: int) -> tuple[Tensor | None, MicroBatch]:
            batch = _made_up_batch(workload, size).to(device)
            return None if name == "embedding" else _fill(stage.empty_input(batch), 1.0), batch

        def run(hidden: Tensor | None, batch: MicroBatch) -> Tensor:
            output = stage(hidden, batch)
            if not isinstance(output, Output):
                return output
            if not a.lm_head:
                return output.hidden.float().mean()
            return output.vocabulary.cross_entropy(output.features(batch.scored), batch.labels, batch.weights)

        return Subject(run, inputs, placement.weight_gradients)


def _fill(tensor: Tensor, deviation: float) -> Tensor:
    """Repeat one run of random values: drawing all of them would take longer than the measurement."""
    values, flat = torch.randn(65521, generator=torch.Generator().manual_seed(0)) * deviation, tensor.detach().view(-1)
    whole = len(flat) - len(flat) % len(values)
    flat[:whole].view(-1, len(values)).copy_(values)
    flat[whole:].copy_(values[: len(flat) - whole])
    return tensor


def _made_up_batch(workload: Workload, size: int) -> MicroBatch:
    length, random = workload.seq_length, np.random.default_rng(0)
    weights, ones = np.full(length, 1 / (size * length), np.float32), np.ones(length, np.int64)
    ids = random.integers(workload.architecture.vocab_size, size=(size, length + 1))
    rows = [Row(row[:-1], row[1:], weights, ones, np.arange(length), 0 * ones) for row in ids]
    return collate([Sample((row,)) for row in rows], range(size))


def describe_section(section: Section, too_large: int | None) -> str:
    sizes = [
        f"micro-batch {size}: {1e3 * (p.forward + p.backward):.1f} ms, {(p.kept + p.working) / 2**20:.1f} MiB"
        for size, p in section.passes.items()
    ]
    return "; ".join(sizes + [f"micro-batch {too_large}: out of memory"] * bool(too_large))
