"""The time that a rank's share of Muon's work takes."""

from anyshard.cost.layers import ModelCost
from anyshard.cost.machine import Machine
from anyshard.planner.choice import Choice

_EXTRA_BYTES = 76
"""What Muon's unfused operations move for each element, beyond what AdamW's kernel does."""
_FLOAT32_SLOWDOWN = 15
"""Of a recent GPU's products, against 16-bit ones."""


def muon_seconds(model: ModelCost, choice: Choice, machine: Machine, pp_rank: int) -> float:
    """Return what Muon adds to the update of a pipeline rank."""
    if model.muon is None:
        return 0.0
    layout, size = choice.layout, model.muon.element_bytes
    work, ranks = model.muon.of_rank(layout, pp_rank), layout.tp * layout.copies
    speeds = machine.speeds.times(min(machine.threads(layout.world_size), machine.cores))
    slowdown = 1 if machine.on_cpu else _FLOAT32_SLOWDOWN ** ((size - model.weight_bytes) // 2)
    dense, routed = (
        work.dense / (layout.tp * choice.shards),
        work.routed / (layout.ep * layout.etp * choice.expert_shards),
    )
    seconds = slowdown * max(work.flops / ranks, work.longest) / speeds.flops
    seconds += (dense + routed) * _EXTRA_BYTES / speeds.memory_bandwidth
    # Results go to all that update an element. An expert that has one holder stays there.
    received = (dense if ranks > 1 else 0) + (routed if ranks > layout.ep else 0)
    gathered = min(received, (work.dense + work.routed) / ranks)
    return seconds + (machine.all_to_all(size * (gathered + received), ranks, 1, layout.world_size) if received else 0)
