"""Megatron's curves for the learning rate and the weight decay."""

import math

from anyshard.config.progress import Schedule
from anyshard.optim.update import Rates

_SHAPES = {
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "exponential": lambda done: 2 * 0.5**done - 1,
    "minus_sqrt": lambda done: 1 - math.sqrt(done),
}


def rates_at(schedule: Schedule, clock: int) -> Rates:
    """clock: the samples in all earlier updates."""
    curve = _varuna_rate if schedule.varuna_batch_size else _rate
    lr = decoupled = curve(schedule, clock, schedule.lr, schedule.min_lr)
    if schedule.decoupled_lr is not None:
        floor = schedule.min_lr if schedule.decoupled_min_lr is None else schedule.decoupled_min_lr
        decoupled = curve(schedule, clock, schedule.decoupled_lr, floor)
    left = 0.0
    if schedule.weight_decay_style != "constant" and clock < schedule.total_samples:
        left = _SHAPES[schedule.weight_decay_style](clock / schedule.total_samples)
    return Rates(
        lr, decoupled, schedule.end_weight_decay + (schedule.start_weight_decay - schedule.end_weight_decay) * left
    )


def _rate(schedule: Schedule, clock: int, high: float, low: float) -> float:
    warmup, decay = schedule.warmup_samples, schedule.decay_samples
    if warmup > 0 and clock <= warmup:
        return schedule.warmup_init + (high - schedule.warmup_init) * clock / warmup
    if schedule.style == "constant":
        return high
    if clock > decay:
        return low
    if schedule.style == "inverse-square-root":
        return max(low, high * math.sqrt(max(warmup, 1) / max(clock, 1)))
    if schedule.style == "WSD":
        length = schedule.wsd_decay_samples or 1
        done = max(0.0, (clock - decay + length) / length)
        return low + (high - low) * _SHAPES[schedule.wsd_style](done)
    return low + (high - low) * _SHAPES[schedule.style]((clock - warmup) / (decay - warmup))


def _varuna_rate(schedule: Schedule, clock: int, high: float, low: float) -> float:
    warmup, decay = schedule.warmup_samples, schedule.decay_samples
    if warmup > 0 and clock <= warmup:
        return high * clock / warmup
    done = (min(clock, decay - warmup) - warmup) / decay
    if schedule.style == "exponential":
        return max(low, high * math.exp(-0.693 * done))
    return max(low, high * _SHAPES[schedule.style](done)) if schedule.style in _SHAPES else high
