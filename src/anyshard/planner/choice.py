"""One way to run a model, and what a micro-batch then costs in each stage."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

from anyshard.config.parallel import PLANNED, ParallelConfig, largest_divisor
from anyshard.cost.layers import Elements, LayerCost, ModelCost, PassCost
from anyshard.layout.grid import Layout

HOST_BANDWIDTH = 2.5e10
"""Bytes a second between a GPU and pinned memory, each way: PCIe 4, or PCIe 5 that two GPUs share."""


class Recompute(NamedTuple):
    """--recompute-granularity, --recompute-method, --recompute-num-layers and --activation-cpu-offload."""

    granularity: str | None = None
    method: str | None = None
    layers: int = 1
    offload: bool = False

    def __str__(self) -> str:
        return f"{self.layers} per stage" if self.method == "block" else self.granularity or "none"


@dataclass(frozen=True)
class Choice:
    layout: Layout
    micro_batch_size: int
    schedule: str = "1f1b"
    zero: int = 0
    sequence_parallel: bool = False
    recompute: Recompute = Recompute()
    shard_size: int | None = None
    keep_gathered: bool = False
    optimizer_offload: bool = False

    @classmethod
    def of(cls, config: ParallelConfig, layout: Layout, micro_batch_size: int) -> "Choice":
        recompute = Recompute(
            config.recompute, config.recompute_method, config.recompute_num_layers, config.activation_cpu_offload
        )
        schedule = config.pipeline_schedule or "1f1b"
        shards, kept = config.shards(layout.copies), bool(config.keep_gathered)
        zero = config.zero if shards > 1 else 0
        return cls(
            layout,
            micro_batch_size,
            schedule,
            zero,
            config.sequence_parallel,
            recompute,
            shards,
            kept,
            config.optimizer_cpu_offload,
        )

    @functools.cached_property
    def shards(self) -> int:
        """The ranks that share one copy of the state."""
        return (self.shard_size or self.layout.copies) if self.zero else 1

    @functools.cached_property
    def expert_shards(self) -> int:
        """The same for the routed experts, of which there are fewer copies."""
        apart = self.layout.ep_copies
        return self.shards if apart == 1 else largest_divisor(self.layout.copies // apart, max(self.shards // apart, 1))

    def micro_batches(self, global_batch_size: int) -> tuple[int, float]:
        """Return how many micro-batches the fullest replica has, and their mean size."""
        samples = -(-global_batch_size // self.layout.dp)
        count = -(-samples // self.micro_batch_size)
        return count, samples / count

    def settings(self) -> dict[str, Any]:
        """Return every flag of the layout, so that none which was given before stays in force."""
        layout = self.layout
        chosen: dict[str, Any] = {
            "tensor_model_parallel_size": layout.tp,
            "pipeline_model_parallel_size": layout.pp,
            "context_parallel_size": layout.cp,
            "expert_model_parallel_size": layout.ep,
            "nproc_per_node": layout.world_size,
            "micro_batch_size": self.micro_batch_size,
            "pipeline_schedule": self.schedule if layout.pp > 1 else None,
            "layer_split": layout.layer_split if layout.pp > 1 else (),
            "use_distributed_optimizer": self.zero == 1,
            "zero_stage": self.zero if self.zero > 1 else None,
            "sequence_parallel": self.sequence_parallel,
            "recompute_granularity": self.recompute.granularity,
            "recompute_method": self.recompute.method,
            "recompute_num_layers": self.recompute.layers,
        }
        # These only ever add to what the user has given.
        if 1 < self.shards < layout.copies:
            chosen["shard_size"] = self.shards
        offloads = {"optimizer_cpu_offload": self.optimizer_offload, "activation_cpu_offload": self.recompute.offload}
        chosen |= {name: True for name, on in offloads.items() if on}
        return chosen | {name: default for name, default in PLANNED.items() if name not in chosen}


class StageCost(NamedTuple):
    cost: PassCost
    """With the chosen recomputation counted in."""
    input_bytes: float
    parameters: int
    trainable: int
    largest: int
    largest_section: int
    """Its parameters, which ZeRO stage 3 gathers at once."""
    on_host: float
    """The bytes of a micro-batch's activations that are offloaded."""
    routed: Elements
    largest_unrouted: float
    """As `largest_section`, without the routed experts."""


def stages_of(model: ModelCost, split: tuple[int, ...], samples: float, recompute: Recompute) -> list[StageCost]:
    """Add up the sections of each stage, for a micro-batch of that many samples."""
    stages: list[StageCost] = []
    start = 0
    for index, count in enumerate(split):
        layers, start = model.layers[start : start + count], start + count
        layers += model.trailing if index == len(split) - 1 else ()
        ends = (model.first if index == 0 else None, model.last if index == len(split) - 1 else None)
        stages.append(_stage(layers, ends, stages[-1].cost.output if stages else 0.0, samples, recompute))
    return stages


@functools.lru_cache(maxsize=8192)
def _stage(
    layers: tuple[LayerCost, ...],
    ends: tuple[LayerCost | None, LayerCost | None],
    input_bytes: float,
    samples: float,
    recompute: Recompute,
) -> StageCost:
    first, last = ([section] if section else [] for section in ends)
    sections = [*first, *layers, *last]
    passes = {section: section.at(samples) for section in set(sections)}
    blocks = _recomputed([passes[section] for section in layers], recompute)
    on_host = sum(block.kept for block in blocks[:-1]) if recompute.offload else 0.0
    if on_host:
        blocks = [*map(_offloaded, blocks[:-1]), blocks[-1]]
    parts = [passes[section] for section in first] + blocks + [passes[section] for section in last]
    return StageCost(
        _joined(parts) if parts else PassCost(output=input_bytes),
        input_bytes,
        sum(section.parameters for section in sections),
        sum(section.trainable for section in sections),
        max((section.largest for section in sections), default=0),
        max((section.parameters for section in sections), default=0),
        on_host,
        Elements(*map(sum, zip(*(section.routed for section in sections)))),
        max((section.parameters - section.routed.parameters for section in sections), default=0),
    )


def _joined(parts: list[PassCost]) -> PassCost:
    total = PassCost(*map(sum, zip(*parts)))
    return total._replace(working=max(part.working for part in parts), output=parts[-1].output)


def _offloaded(block: PassCost) -> PassCost:
    """Its activations are on the device only beside those of the next block, whose passes hide their copies."""
    copy = block.kept / HOST_BANDWIDTH
    return block._replace(
        forward=max(block.forward, copy),
        backward=max(block.backward, copy),
        kept=0.0,
        working=block.working + block.kept,
    )


def _recomputed(layers: list[PassCost], recompute: Recompute) -> list[PassCost]:
    if recompute.granularity == "selective":
        return [
            p._replace(backward=p.backward + p.selective, kept=p.kept - p.freed, working=p.working + p.freed)
            for p in layers
        ]
    if recompute.granularity != "full":
        return layers
    size, count = (1, recompute.layers) if recompute.method == "block" else (recompute.layers, len(layers))
    groups = (_joined(layers[start : start + size]) for start in range(0, min(count, len(layers)), size))
    return [
        p._replace(forward=p.recompute, backward=p.forward + p.backward, kept=p.output, working=p.kept + p.working)
        for p in groups
    ] + layers[count:]
