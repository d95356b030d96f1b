"""Refusing what the learner could not do with a planned run's model."""

from anyshard.config.alignment import RlConfig
from anyshard.errors import InputError
from anyshard.model.router import routed_layers
from anyshard.run.plan import RunPlan


def check_learner(config: RlConfig, plan: RunPlan) -> None:
    if not config.policy_loss.replay_routing:
        return
    if plan.architecture.hosted:
        raise InputError(
            "--replay-routing works on anyshard's own mixtures of experts, and this model runs as a class of "
            "transformers; drop the flag."
        )
    if not routed_layers(plan.architecture):
        raise InputError("--replay-routing is for a mixture of experts, and this model has none; drop it.")
