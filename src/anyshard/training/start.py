"""From flags to a planned run and a loaded model, with all ranks agreeing on any failure."""

import dataclasses
import re
from collections.abc import Callable, Iterator

import torch

from anyshard.comm.group import Group
from anyshard.comm.world import World
from anyshard.config.environment import usable_memory
from anyshard.config.train import TrainConfig
from anyshard.data.files.cache import IN_MEMORY
from anyshard.engine.engine import Engine, build_engine
from anyshard.errors import InputError
from anyshard.run.execution import Hardware, device_memory
from anyshard.run.extensions.learning import check_own_model
from anyshard.run.kernel_choice import with_kernels
from anyshard.run.origin import Origin, candidate_origins, first_usable
from anyshard.run.plan import Planner, RunPlan


def hardware_of(world: World) -> Hardware:
    own = [device_memory(world.device, world.sharers), usable_memory() // world.seat.local_size]
    on_device, on_host = world.host.stack(torch.tensor(own)).amin(dim=0).tolist()
    return Hardware(world.size, world.device.type, on_device, host_memory_per_rank=on_host)


def engine_for(plan: RunPlan, world: World) -> Engine:
    config, optimizer = plan.execution.parallel, plan.config.optimizer if plan.trains else None
    engine = build_engine(
        plan.model, plan.execution.layout, world, config, optimizer, plan.kernels, plan.progress.unfrozen_at
    )
    engine.counts_zeros = plan.config.log.log_num_zeros_in_grad
    engine.extensions = plan.config.extensions
    return engine


def start_run(
    config: TrainConfig,
    world: World,
    warn: Callable[[str], None],
    announce: Callable[[RunPlan], None],
    planner: Planner,
    load_others: Callable[[RunPlan, Engine], None] = lambda plan, engine: None,
) -> tuple[RunPlan, Engine]:
    """Plan the run and load its models, falling back to an earlier checkpoint if any rank finds damage."""
    hardware = dataclasses.replace(hardware_of(world), must_fit=True)
    for warning in world.warnings:
        warn(warning)
    world.host.together(lambda: config.extensions.loaded)
    _check_same_objects(config, world.host)

    def load(origin: Origin) -> tuple[RunPlan, Engine]:
        world.host.together(lambda: origin.checked(world.rank, world.size))
        plan = world.host.together(lambda: planner(config, origin, hardware))
        check_own_model(config, plan.model.architecture)
        plan = with_kernels(plan, world.device, world.host)
        world.host.together(lambda: announce(plan))
        for warning in plan.kernels.warnings:
            warn(warning)
        engine = engine_for(plan, world)
        try:
            world.host.together(lambda: engine.load(plan.source, plan.load_optimizer))
            load_others(plan, engine)
        except BaseException:
            engine.mesh.close()
            raise
        return plan, engine

    return first_usable(agreed_origins(config, world.host, warn), load, warn)


def agreed_origins(config: TrainConfig, ranks: Group, warn: Callable[[str], None]) -> Iterator[Origin]:
    origins = candidate_origins(config, warn)
    while origin := _same_everywhere(ranks.together(lambda: next(origins, None)), ranks):
        yield origin


def _same_everywhere(origin: Origin | None, ranks: Group) -> Origin | None:
    """Each rank looks at the disk for itself, and hosts may see different things there."""
    stored = origin.checkpoint if origin else None
    own = "no checkpoint" if not stored else f"iteration {stored.progress.iteration}" if stored.progress else "weights"
    first = ranks.broadcast_json(own, 0)

    def compare() -> None:
        if own != first:
            raise InputError(
                f"rank 0 finds {first} to start from, but rank {ranks.rank} finds {own}; "
                "put --save and --load on a disk that all hosts share."
            )

    ranks.together(compare)
    return origin


def _check_same_objects(config: TrainConfig, ranks: Group) -> None:
    """Under torchrun each rank's script makes its own model and records, which are named by their content."""
    paths = config.model.hf_model, config.tokenizer.tokenizer_model, config.data.data_path, config.data.valid_data_path
    own = re.findall(f"{IN_MEMORY}-[0-9a-f]{{32}}", str(paths))
    if own and any(other != own for other in ranks.gather_json(own)):
        raise InputError(
            "the ranks were given different objects as model, tokenizer, train_data or valid_data; "
            "seed whatever makes them, and give every rank the whole data."
        )
