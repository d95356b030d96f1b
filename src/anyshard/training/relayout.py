"""Moving a run to another layout on the same ranks, in memory."""

import dataclasses
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch

from anyshard.comm.transfer import Transfer
from anyshard.comm.world import World
from anyshard.config.fields import dashed, settings_of
from anyshard.config.flags import normalize
from anyshard.config.parallel import ParallelConfig
from anyshard.errors import InputError
from anyshard.state.flat import FlatWeights
from anyshard.state.shard import Held
from anyshard.training.companions import empty_model
from anyshard.training.engine import Engine
from anyshard.training.kernel_choice import with_kernels
from anyshard.training.plan import RunPlan
from anyshard.training.reference import Reference
from anyshard.training.start import hardware_of

_OF_THE_PROCESSES = {"nproc_per_node", "device", "distributed_backend", "distributed_timeout_minutes", "threads"}
_OF_THE_PROCESSES |= {"deterministic_mode"}
_OF_THE_STAGES = {
    "layer_split": (),
    "num_layers_per_virtual_pipeline_stage": None,
    "num_virtual_stages_per_pipeline_rank": None,
}


def plan_relayout(plan: RunPlan, world: World, flags: Mapping[str, Any]) -> RunPlan:
    """Return the run's plan with some layout flags changed. If any rank refuses them, all do."""
    hardware = hardware_of(world)

    def replan() -> RunPlan:
        changes = _canonical(flags)
        config = plan.config.replace(**(_OF_THE_STAGES | changes))
        if config.parallel.pp == plan.config.parallel.pp and not changes.keys() & _OF_THE_STAGES.keys():
            config = plan.config.replace(**changes)
        return dataclasses.replace(plan, config=config, execution=plan.execution_under(config, hardware))

    changed = world.host.together(replan)
    own = repr(changed.config.parallel)
    if world.host.all_reduce(torch.tensor([int(world.host.broadcast_json(own, 0) != own)])).item():
        raise InputError("the ranks asked for different layouts; call relayout with the same flags on all.")
    before, after = plan.config.parallel, changed.config.parallel
    if (before.kernels, before.compile) != (after.kernels, after.compile):
        return with_kernels(changed, world.device, world.host)
    return changed


def moved(old: Engine, new: Engine, world: World) -> Engine:
    """Return `new`, filled with the weights, master weights and optimizer state of an engine under another layout."""
    old.settle()
    new.dropout = old.dropout
    Transfer(world, _at_full_precision(old.flat), new.flat.everything()).run()
    return new


def release(engine: Engine) -> None:
    """Give up an engine's groups and memory now: its hooks form cycles, which no reference count would free."""
    engine.mesh.close()
    for bucket in engine.flat.buckets:
        for shard in bucket.shards:
            shard.parameter.data, shard.gradient, shard.quantized = shard.parameter.new_empty(0), None, None
        vars(bucket).clear()
    vars(engine).clear()


def follow_policy(
    reference: Reference, plan: RunPlan, old: Engine, new: Engine, world: World, resources: ExitStack
) -> None:
    """Move a reference model that has the layout of the policy `old` to that of `new`."""
    engine = new
    if (before := reference.engine) is not old:
        engine = moved(
            before, empty_model(plan, reference.companion.architecture, plan.config.parallel, world, resources), world
        )
        release(before)
    reference.engine = reference.companion.engine = engine


def _at_full_precision(flat: FlatWeights) -> list[Held]:
    """Return all that the rank holds, but for weights that are only the rounding of master weights."""
    mastered = {slot.name for bucket in flat.buckets if bucket.has_master for slot, _ in bucket.slots()}
    return [held for held in flat.everything() if held.name not in mastered or held.tensor.dtype != flat.dtype]


def _canonical(flags: Mapping[str, Any]) -> dict[str, Any]:
    names = {name: setting.name for setting in settings_of(ParallelConfig) for name in (setting.name, *setting.aliases)}
    for name in map(normalize, flags):
        if name not in names or name in _OF_THE_PROCESSES:
            raise InputError(
                f"relayout cannot change {dashed(name)}; it takes flags such as tp, pp, micro_batch_size, "
                "pipeline_schedule and use_distributed_optimizer, and the replicas are what remains of the ranks."
            )
    return {names[normalize(name)]: value for name, value in flags.items()}
