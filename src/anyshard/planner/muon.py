"""Pricing Muon: the work on a model's matrices, and the time that a rank's share of it takes."""

from collections.abc import Iterable

import torch

from anyshard.config.optimizer import OptimizerConfig
from anyshard.cost.layers import ModelCost
from anyshard.cost.machine import Machine
from anyshard.cost.muon import MatrixWork, MuonCost
from anyshard.layout.specs import INPUT, OUTPUT, TensorSpec
from anyshard.optim.groups import muon_tensors, state_elements
from anyshard.optim.matrices import stacks_of
from anyshard.optim.newton_schulz import iteration_dtype
from anyshard.optim.sharing import ROUND_ELEMENTS
from anyshard.planner.choice import Choice

_EXTRA_BYTES = 76
"""What Muon's unfused operations move for each element, beyond what AdamW's kernel does."""
_FLOAT32_SLOWDOWN = 15
"""Of a recent GPU's products, against 16-bit ones."""


def muon_cost(config: OptimizerConfig, specs: Iterable[TensorSpec], dtype: str) -> MuonCost:
    in_layers = [spec for spec in specs if spec.trainable and not {INPUT, OUTPUT} & set(spec.used_in)]
    layers = [MatrixWork()] * (1 + max((spec.used_in[0] for spec in in_layers), default=0))
    for stack in stacks_of(muon_tensors(config, in_layers), config):
        flops, elements = config.muon_num_ns_steps * stack.flops, stack.experts * stack.elements
        dense, routed = (0, elements) if stack.of_experts else (elements, 0)
        widest = 3 * stack.elements + 2 * stack.each * min(stack.rows, stack.columns) ** 2
        layer = stack.specs[0].used_in[0]
        layers[layer] = layers[layer].plus(MatrixWork(stack.experts * flops, dense, routed, flops, widest))
    state = 4 * state_elements(config, in_layers) / max(sum(spec.numel for spec in in_layers), 1)
    return MuonCost(tuple(layers), iteration_dtype(config, getattr(torch, dtype)).itemsize, ROUND_ELEMENTS, state)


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
