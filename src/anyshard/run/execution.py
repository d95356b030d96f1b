"""How a run is laid over its processes: the layout, the micro-batch size and the memory that they need."""

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from anyshard.config.environment import usable_memory
from anyshard.config.parallel import ParallelConfig
from anyshard.config.train import TrainConfig
from anyshard.errors import InputError
from anyshard.layout.grid import BATCH_AXES, Layout
from anyshard.model.hosted.model import HostedModel
from anyshard.model.protocol import Model
from anyshard.planner.choice import Choice
from anyshard.planner.job import Job

_USABLE_SHARE = 0.85


@dataclass(frozen=True)
class Hardware:
    """What all ranks agree on about the job's devices."""

    world_size: int = 1
    device_type: str = "cpu"
    memory_per_rank: int = 1 << 62
    must_fit: bool = False
    """Whether a plan is about to run, and is not just being looked at."""
    host_memory_per_rank: int = 1 << 62


@dataclass(frozen=True)
class Execution:
    layout: Layout
    micro_batch_size: int
    memory_bytes: int
    """An estimate for the fullest rank."""
    parallel: ParallelConfig
    """The layout's flags, as far as the model and the ranks allow them, and with their defaults settled."""
    notes: tuple[str, ...] = ()
    host_bytes: int = 0
    """What a GPU's rank offloads."""
    granule: int = 1
    """Consecutive samples that stay in one micro-batch, so that a balancing loss over them needs no extra pass."""

    def rounds(self, numbers: Sequence[int]) -> list[Sequence[int]]:
        """Cut an evaluation's samples into parts that each keep the pipelines busy."""
        size = 4 * self.micro_batch_size * self.layout.size("pp", *BATCH_AXES)
        return [numbers[start : start + size] for start in range(0, len(numbers), size)]


def device_memory(device: torch.device, sharers: int) -> int:
    """Return one rank's share of its GPU's memory, or of its host's."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory // sharers
    return usable_memory() // sharers


def plan_execution(config: TrainConfig, model: Model, global_batch_size: int, hardware: Hardware) -> Execution:
    layout, on_cpu = model.layout(config.parallel, hardware.world_size), hardware.device_type == "cpu"
    parallel, notes = _as_far_as_allowed(config.parallel, model, layout)

    job = Job(config, model, global_batch_size)
    if on_cpu and (parallel.optimizer_cpu_offload or parallel.activation_cpu_offload):
        notes.append("offloading saves nothing on a CPU, whose memory is the host's.")

    if not on_cpu and parallel.zero >= 2 and os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS") == "1":
        notes.append("CUDA_DEVICE_MAX_CONNECTIONS=1 can keep sharding's traffic from running beside compute; unset it.")

    def memory(flags: ParallelConfig, size: int) -> int:
        return job.memory(Choice.of(flags, layout, size), on_cpu)[0]

    together = model.survey_free_size or 1
    size, usable = parallel.micro_batch_size or job.fixed_micro_batch_size, _USABLE_SHARE * hardware.memory_per_rank
    if size is None:
        size = model.preferred_micro_batch_size(-(-global_batch_size // layout.dp), layout.pp, on_cpu)
        size = max(size, together)
        while size > 1 and memory(parallel, size) > usable:
            size //= 2
        size -= size % together if size > together else 0
    if parallel.zero >= 2 and parallel.keep_gathered is None and layout.pp > 1:
        # A pipeline has many small micro-batches, which could not hide the traffic.
        kept = dataclasses.replace(parallel, keep_gathered=True)
        parallel = kept if memory(kept, size) <= usable else parallel
    micro_batches = -(-global_batch_size // size)
    if parallel.bitwise and micro_batches < layout.dp:
        notes.append(
            f"--bitwise keeps micro-batches whole, so {layout.dp - micro_batches} of the {layout.dp} replicas have no "
            "work; a smaller --micro-batch-size gives them some."
        )
    on_device, on_host = job.memory(Choice.of(parallel, layout, size), on_cpu)
    granule = 1 if size % together else together
    if granule < together:
        notes.append(
            f"the balancing loss spans {together} samples, which micro-batches of {size} cut. So each step first "
            f"counts the routers' choices in an extra forward pass; a --micro-batch-size of {together} saves that."
        )
    return Execution(layout, size, on_device, parallel, tuple(notes), on_host, granule)


def _as_far_as_allowed(config: ParallelConfig, model: Model, layout: Layout) -> tuple[ParallelConfig, list[str]]:
    notes = []
    if layout.cp < config.cp:
        why = (
            f"{model.name} cannot share out its tokens"
            if model.largest_cp == 1
            else f"it needs a multiple of {config.ranks_per_replica} processes, and the job has {layout.world_size}"
        )
        if config.bitwise:
            raise InputError(f"--bitwise must keep --cp {config.cp}, but {why}; change one of them.")
        notes.append(f"--cp {config.cp} becomes {layout.cp}: {why}.")
    if layout.ep < config.ep:
        experts, why = model.largest_ep, f"it must divide the {layout.tp * layout.copies} ranks of a pipeline stage"
        if experts < config.ep:
            why = f"{model.name} has {experts if experts > 1 else 'no'} experts"
        if model.architecture and model.architecture.hosted:
            why = "only the built-in layers can deal out their experts; --fsdp shards those of any model"
        if config.bitwise and experts > 1:
            raise InputError(f"--bitwise must keep --ep {config.ep}, but {why}; change one of them.")
        notes.append(f"--ep {config.ep} becomes {layout.ep}: {why}.")
    if isinstance(model, HostedModel) and (whole := model.left_whole(layout.tp)):
        notes.append(f"--tp {layout.tp} leaves {', '.join(whole)} whole on every rank: split, the result differs.")
    if config.activation_cpu_offload and model.architecture is None:
        notes.append(f"--activation-cpu-offload has no effect on {model.name}, which is not the built-in transformer.")
    if config.zero >= 2 and layout.copies == 1:
        notes.append(f"ZeRO stage {config.zero} has no effect with one replica; --nproc-per-node starts more.")
    elif config.shard_size and not config.zero:
        notes.append("--shard-size has no effect without --zero-stage.")
    elif config.shard_size not in (None, shards := config.shards(layout.copies)):
        notes.append(
            f"--shard-size {config.shard_size} does not divide the {layout.copies} ranks with the same weights; "
            f"using {shards}."
        )
    if config.keep_gathered and config.zero < 2:
        notes.append("--keep-gathered has no effect below ZeRO stage 2.")
    return config, notes
