"""Moving a run to another layout on the same ranks, in memory."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from anyshard.comm.transfer import Transfer
from anyshard.comm.world import World
from anyshard.config.fields import dashed, defaults_tagged, settings_of
from anyshard.config.flags import normalize
from anyshard.config.parallel import ParallelConfig
from anyshard.engine.engine import Engine
from anyshard.errors import InputError
from anyshard.run.kernel_choice import demands_of, with_kernels
from anyshard.run.plan import RunPlan
from anyshard.state.param import Held
from anyshard.state.parameters import Parameters
from anyshard.training.start import hardware_of

_OF_THE_PROCESSES, _OF_THE_STAGES = (defaults_tagged(ParallelConfig, tag) for tag in ("process", "stages"))
_OF_SHARDING = defaults_tagged(ParallelConfig, "zero")
"""Three ways to name one stage, so that each replaces the others."""


def plan_relayout(plan: RunPlan, world: World, flags: Mapping[str, Any]) -> RunPlan:
    """Return the run's plan with some layout flags changed. If any rank refuses them, all do."""
    hardware = hardware_of(world)

    def replan() -> RunPlan:
        changes = _canonical(flags)
        if changes.keys() & _OF_SHARDING.keys():
            changes = _OF_SHARDING | changes
        config = plan.config.replace(**(_OF_THE_STAGES | changes))
        if config.parallel.pp == plan.config.parallel.pp and not changes.keys() & _OF_THE_STAGES.keys():
            config = plan.config.replace(**changes)
        return dataclasses.replace(plan, config=config, execution=plan.execution_under(config, hardware))

    changed = world.host.together(replan)
    own = repr(changed.config.parallel)
    if world.host.all_reduce(torch.tensor([int(world.host.broadcast_json(own, 0) != own)])).item():
        raise InputError("the ranks asked for different layouts; call relayout with the same flags on all.")
    before, after = plan.config.parallel, changed.config.parallel
    if (before.kernels, before.compile, demands_of(plan)) != (after.kernels, after.compile, demands_of(changed)):
        return with_kernels(changed, world.device, world.host)
    return changed


def moved(old: Engine, new: Engine, world: World) -> Engine:
    """Return `new`, filled with the weights, master weights and optimizer state of an engine under another layout."""
    old.parameters.settle()
    new.dropout = old.dropout
    Transfer(world, _at_full_precision(old.parameters), new.parameters.resident()).run()
    return new


def _at_full_precision(parameters: Parameters) -> list[Held]:
    """Return all that the rank holds, but for weights that are only the rounding of master weights."""
    mastered = {slot.name for bucket in parameters.buckets if bucket.has_master for slot, _ in bucket.slots()}
    return [
        held for held in parameters.resident() if held.name not in mastered or held.tensor.dtype != parameters.dtype
    ]


def _canonical(flags: Mapping[str, Any]) -> dict[str, Any]:
    names = {name: setting.name for setting in settings_of(ParallelConfig) for name in (setting.name, *setting.aliases)}
    for name in map(normalize, flags):
        if name not in names or name in _OF_THE_PROCESSES:
            raise InputError(
                f"relayout cannot change {dashed(name)}; it takes flags such as tp, pp, micro_batch_size, "
                "pipeline_schedule and use_distributed_optimizer, and the replicas are what remains of the ranks."
            )
    return {names[normalize(name)]: value for name, value in flags.items()}
