"""How a run is laid over its processes: the layout, the micro-batch size and the memory that they need."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from anyshard.config.architecture import Architecture
from anyshard.config.environment import usable_memory
from anyshard.config.train import TrainConfig
from anyshard.cost.choice import Choice
from anyshard.cost.fit import estimate_memory, preferred_micro_batch_size, resolve_layout
from anyshard.cost.transformer import Workload
from anyshard.layout.grid import Layout

REPLICAS_ONLY: Mapping[str, Any] = {
    "tp": 1,
    "pp": 1,
    "layer_split": (),
    "pipeline_schedule": None,
    "num_layers_per_virtual_pipeline_stage": None,
    "num_virtual_stages_per_pipeline_rank": None,
}
"""Flags under which any number of ranks can plan a run, to learn its model and batch."""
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


def device_memory(device: torch.device, sharers: int) -> int:
    """Return one rank's share of its GPU's memory, or of its host's."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory // sharers
    return usable_memory() // sharers


def plan_execution(
    config: TrainConfig, architecture: Architecture, seq_length: int, global_batch_size: int, hardware: Hardware
) -> Execution:
    layout = resolve_layout(config.parallel, architecture, seq_length, hardware.world_size)
    workload, on_cpu = Workload.of(config, architecture, seq_length), hardware.device_type == "cpu"
    samples = -(-global_batch_size // layout.dp)

    def memory(size: int) -> int:
        return estimate_memory(workload, Choice.of(config.parallel, layout, size), global_batch_size, on_cpu)

    preferred = preferred_micro_batch_size(seq_length, architecture.hidden_size, on_cpu, layout.pp, samples)
    size = config.parallel.micro_batch_size or largest_that_fits(preferred, memory, hardware)
    return Execution(layout, size, memory(size))


def largest_that_fits(size: int, memory: Callable[[int], int], hardware: Hardware) -> int:
    """Halve a micro-batch size while a rank would lack the memory for it."""
    while size > 1 and memory(size) > _USABLE_SHARE * hardware.memory_per_rank:
        size //= 2
    return size
