"""An exponential moving average of the weights. Each rank keeps that of the elements which it updates."""

import torch

from anyshard.config.optimizer import OptimizerConfig
from anyshard.layout.specs import AVERAGE
from anyshard.optim.update import Rule, Update
from anyshard.state.optimizer_state import OptimizerState


def decay_at(config: OptimizerConfig, number: int) -> float:
    """Return the share of the average that survives update `number`. Skipped steps have no number of their own."""
    assert config.ema_decay is not None
    since = number - config.ema_start
    if since <= 0:
        return 0.0
    if since % config.ema_interval:
        return 1.0
    count = since // config.ema_interval
    return min(config.ema_decay, (1 + count) / (10 + count)) if config.ema_warmup else config.ema_decay


def with_averaging(config: OptimizerConfig, rule: Rule) -> Rule:
    """Return the rule, followed by the average's move towards the new weights."""

    def update_and_average(state: OptimizerState, update: Update) -> None:
        rule(state, update)
        decay = decay_at(config, update.number)
        if decay == 1:
            return
        share = (1 - update.skip) * (1 - decay)
        for own in state.with_averages():
            average = own.state[AVERAGE]
            if decay == 0:
                torch.where(update.skip.bool(), average, own.master, out=average)
            else:
                # Each operation rounds once. A fused one would round differently at the ends of each thread's share.
                average.add_(torch.sub(own.master, average, out=own.gradients).mul_(share))

    return update_and_average


def swap_with_averages(state: OptimizerState) -> None:
    """Exchange the weights and their averages, through the gradients' memory. A second call undoes it exactly."""
    for own in state.with_averages():
        own.gradients.copy_(own.master)
        own.master.copy_(own.state[AVERAGE])
        own.state[AVERAGE].copy_(own.gradients)
        own.round_weights()
