"""The plan of a run, with a word on where and when its rollouts are drawn."""

import dataclasses

from anyshard.alignment.plan import plan_rl
from anyshard.config.alignment import RlConfig
from anyshard.config.train import TrainConfig
from anyshard.run.execution import Hardware
from anyshard.run.origin import Origin
from anyshard.run.plan import RunPlan


def plan_placed(config: TrainConfig, origin: Origin, hardware: Hardware) -> RunPlan:
    """hardware: that of the ranks that train."""
    assert isinstance(config, RlConfig)
    apart, lag = config.placement.rollout_ranks, config.rollout.rollout_lag
    config.check_ranks(hardware.world_size + apart)
    plan = plan_rl(config, origin, hardware)
    when = f"{lag} step{'s' * (lag > 1)} ahead of the training" if lag else "in turns with the training"
    return dataclasses.replace(plan, remarks=(*plan.remarks, ("rollout", f"{_where(config, plan, hardware)}, {when}")))


def _where(config: RlConfig, plan: RunPlan, hardware: Hardware) -> str:
    flags, apart = config.placement, config.placement.rollout_ranks
    if flags.rollout_server:
        way = f"through {flags.rollout_server_folder}" if flags.rollout_server_folder else "by NCCL"
        return f"vLLM at {flags.rollout_server} (weights {way})"
    layout = plan.model.layout(config.parallel_of("generator"), apart or hardware.world_size)
    first, last = hardware.world_size, hardware.world_size + apart - 1
    where = "the trainer's ranks" if not apart else f"rank {first}" if apart == 1 else f"ranks {first} to {last}"
    return f"{layout} on {where}"
