"""How a run is laid over its processes: the layout, the micro-batch size and the memory that they need."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from anyshard.config.environment import usable_memory
from anyshard.config.train import TrainConfig
from anyshard.layout.grid import BATCH_AXES, Layout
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


@dataclass(frozen=True)
class Execution:
    layout: Layout
    micro_batch_size: int
    memory_bytes: int
    """An estimate for the fullest rank."""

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

    def memory(size: int) -> int:
        return Job(config, model, global_batch_size).memory(Choice.of(config.parallel, layout, size), on_cpu)

    size = config.parallel.micro_batch_size
    if size is None:
        size = model.preferred_micro_batch_size(-(-global_batch_size // layout.dp), layout.pp, on_cpu)
        while size > 1 and memory(size) > _USABLE_SHARE * hardware.memory_per_rank:
            size //= 2
    return Execution(layout, size, memory(size))
