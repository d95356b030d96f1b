"""Setting up the drawing where the flags put it."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import cast

from anyshard.alignment.algorithm import load_algorithm
from anyshard.alignment.collecting import Collector
from anyshard.alignment.plan import PromptData
from anyshard.alignment.server.samplers import Server
from anyshard.alignment.server.trial import check_computes_the_policy
from anyshard.alignment.supply.proxy import FirstRankQueue
from anyshard.alignment.supply.queue import LocalQueue, RolloutQueue
from anyshard.alignment.supply.samplers import Generators, Samplers, Syncs
from anyshard.comm.group import Group
from anyshard.comm.world import World
from anyshard.config.alignment import RlConfig
from anyshard.inference.sync import LiveModel
from anyshard.run.plan import RunPlan
from anyshard.training.recipe import Run
from anyshard.training.stopping import Stopper
from anyshard.training.watchdog import Watchdog

_GRACE_WITHOUT_LAG = 5.0


def grace_seconds(config: RlConfig) -> float:
    """Return how long rollouts may go on after a stop signal. Without a lag, a resume loses nothing by their loss."""
    return config.placement.rollout_grace_seconds if config.rollout.rollout_lag else _GRACE_WITHOUT_LAG


def local_queue(
    plan: RunPlan, config: RlConfig, world: World, samplers: Samplers, resources: ExitStack, stopper: Stopper
) -> LocalQueue:
    """world: the ranks that draw."""
    watchdog = Watchdog(world.timeout.total_seconds(), lambda: stopper.signalled_at, grace_seconds(config))
    collector = Collector(plan, config, load_algorithm(config), world, resources, watchdog)
    return LocalQueue(collector, samplers, cast(PromptData, plan.data).streams, world.host)


def queue_among_trainers(run: Run, config: RlConfig, source: LiveModel) -> RolloutQueue:
    """Return the queue of a job without --rollout-ranks."""
    if config.placement.rollout_server:
        return queue_for_a_server(run, config, lambda ranks: _tried_server(run, config, source, ranks))
    samplers = Generators(run.plan, config, run.world, Syncs(source, run.world), run.resources)
    return local_queue(run.plan, config, run.world, samplers, run.resources, run.stopper)


def queue_for_a_server(run: Run, config: RlConfig, make: Callable[[Group], Samplers]) -> RolloutQueue:
    """Return the queue for samplers outside the job. Rank 0 alone draws, unless a model gives rewards."""
    plan, world, resources = run.plan, run.world, run.resources
    if config.rl.reward_models:
        return local_queue(plan, config, world, make(world.host), resources, run.stopper)
    samplers, own = make(Group()), None

    def open_own() -> None:
        nonlocal own
        if first := world.part([0]):
            own = local_queue(plan, config, resources.enter_context(closing(first)), samplers, resources, run.stopper)

    world.host.together(open_own)
    return FirstRankQueue(own, samplers, world.host)


def _tried_server(run: Run, config: RlConfig, source: LiveModel, ranks: Group) -> Server:
    server = Server(run, config, source, ranks)
    check_computes_the_policy(run, config, server)
    return server
