"""The layout for however many ranks a round has."""

from typing import Any

from anyshard.config.alignment import ROLES, RlConfig
from anyshard.config.fields import defaults_tagged
from anyshard.config.train import TrainConfig
from anyshard.planner.choose import choose_layout
from anyshard.planner.search import NothingFitsError
from anyshard.run.plan import RunPlan


def unfit_roles(config: TrainConfig, ranks: int) -> dict[str, Any]:
    """Return the flags that give each other model of an RL run the policy's ranks or layout, if its own do not fit."""
    if not isinstance(config, RlConfig):
        return {}
    changes: dict[str, Any] = {}
    if ranks <= config.placement.rollout_ranks:
        changes["rollout_ranks"] = 0
        config = config.replace(rollout_ranks=0, nproc_per_node=None)
    for role in ROLES:
        own = config.ranks_apart(role) or ranks - config.placement.rollout_ranks
        if (sizes := config.layouts.sizes(role)) and own % (sizes[0] * sizes[1]):
            changes |= {f"{role}_tp": None, f"{role}_pp": None}
    return changes


def layout_for(config: TrainConfig, plan: RunPlan, ranks: int) -> dict[str, Any]:
    """Return the planner's flags. "nproc_per_node" is the ranks that they use; if 0, "why" explains.

    What the user has asked for to save memory stays, since they may know better than an estimate.
    """
    given = config.parallel
    if given.bitwise and ranks < given.fewest_ranks // given.pp:
        experts = f" and --ep {given.ep}" if given.ep > 1 else ""
        return {"nproc_per_node": 0, "why": f"--bitwise keeps --tp {given.tp} x --cp {given.cp}{experts}."}
    job = plan.job(config)
    try:
        # Hosts may lack the memory for offloading, so a job rather waits for more machines.
        flags = choose_layout(job, ranks, may_offload=False)
    except NothingFitsError as error:
        return {"nproc_per_node": 0, "why": str(error)}
    if given.micro_batch_size:
        flags["micro_batch_size"] = min(flags["micro_batch_size"], given.micro_batch_size)
    if given.recompute == "full" or (given.recompute and not flags["recompute_granularity"]):
        flags |= {name: getattr(given, name) for name in defaults_tagged(given, "recompute")}
    flags["use_distributed_optimizer"] |= given.zero == 1
    if given.zero > 1 and not given.shard_size:
        flags.pop("shard_size", None)
    if given.zero > (flags["zero_stage"] or 1):
        flags["zero_stage"] = given.zero
    return flags
