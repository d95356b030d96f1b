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
    layout = plan.model.layout(config.parallel_of("generator"), apart or hardware.world_size)
    first, last = hardware.world_size, hardware.world_size + apart - 1
    where = "the trainer's ranks" if not apart else f"rank {first}" if apart == 1 else f"ranks {first} to {last}"
    when = f"{lag} step{'s' * (lag > 1)} ahead of the training" if lag else "in turns with the training"
    return dataclasses.replace(plan, remarks=(*plan.remarks, ("rollout", f"{layout} on {where}, {when}")))
