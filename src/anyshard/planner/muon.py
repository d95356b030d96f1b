"""Pricing Muon: the work on a model's matrices."""

from collections.abc import Iterable

import torch

from anyshard.config.optimizer import OptimizerConfig
from anyshard.cost.muon import MatrixWork, MuonCost
from anyshard.layout.specs import INPUT, OUTPUT, TensorSpec
from anyshard.optim.groups import muon_tensors, state_elements
from anyshard.optim.matrices import stacks_of
from anyshard.optim.newton_schulz import iteration_dtype
from anyshard.optim.sharing import ROUND_ELEMENTS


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
