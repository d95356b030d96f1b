"""A run's length and its learning-rate schedule, from the flags and from what a checkpoint holds."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from anyshard.config.fields import dashed
from anyshard.config.progress import Progress, Schedule
from anyshard.config.train import TrainConfig
from anyshard.errors import InputError
from anyshard.run.length import BatchSizes
from anyshard.run.origin import Origin, run_identity

LENGTH_FLAGS = ("train_iters", "train_samples", "epochs")
_SAME_VALUE = {
    "lr": "lr",
    "min_lr": "min_lr",
    "lr_decay_style": "style",
    "lr_decay_samples": "decay_samples",
    "lr_warmup_samples": "warmup_samples",
    "lr_warmup_init": "warmup_init",
    "lr_wsd_decay_samples": "wsd_decay_samples",
    "lr_wsd_decay_style": "wsd_style",
    "decoupled_lr": "decoupled_lr",
    "decoupled_min_lr": "decoupled_min_lr",
    "start_weight_decay": "start_weight_decay",
    "end_weight_decay": "end_weight_decay",
    "weight_decay_incr_style": "weight_decay_style",
}
_IN_STEPS = {
    "lr_decay_iters": "decay_samples",
    "lr_warmup_iters": "warmup_samples",
    "lr_wsd_decay_iters": "wsd_decay_samples",
}


def check_length(config: TrainConfig) -> None:
    if all(getattr(config.run, name) is None for name in LENGTH_FLAGS):
        raise InputError("the run has no length; set --train-iters, --train-samples or --epochs.")


def with_schedule(
    config: TrainConfig,
    origin: Origin,
    progress: Progress,
    sizes: BatchSizes,
    samples_per_epoch: int,
    fingerprint: Sequence[str],
    notes: list[str],
) -> tuple[Progress, int]:
    """Return the progress with the run's schedule and identity, and the run's last iteration."""
    last_iteration, total = _length(config, progress, sizes, samples_per_epoch)
    schedule = resolve_schedule(config, origin, progress, total, notes)
    progress = dataclasses.replace(progress, schedule=schedule, run=run_identity(config, origin, fingerprint))
    return progress, last_iteration


def _length(config: TrainConfig, progress: Progress, sizes: BatchSizes, samples_per_epoch: int) -> tuple[int, int]:
    """Return the run's last iteration, and the samples that its schedule spans."""
    run, done, consumed = config.run, progress.iteration, progress.consumed_samples
    if run.train_samples is not None:
        return done + sizes.steps_until(consumed, run.train_samples, finish=False), run.train_samples
    last = run.train_iters
    if last is None:
        last = done + sizes.steps_until(consumed, (run.epochs or 0) * samples_per_epoch, finish=True)
    return last, sizes.samples_after(consumed, last - done)


def resolve_schedule(config: TrainConfig, origin: Origin, progress: Progress, total: int, notes: list[str]) -> Schedule:
    """total: the samples of the whole run. What the flags leave open comes from the stored schedule."""
    flags, stored, size = config.schedule, progress.schedule, progress.global_batch_size or 1
    if stored and flags.use_checkpoint_opt_param_scheduler:
        return stored
    if not stored and flags.lr is None:
        raise InputError("no learning rate is given; set --lr, such as 3e-4 to pretrain or 5e-5 to fine-tune.")
    given: dict[str, tuple[Any, str]] = {f: (getattr(flags, name), name) for name, f in _SAME_VALUE.items()}
    given |= {f: (steps * size, name) for name, f in _IN_STEPS.items() if (steps := getattr(flags, name)) is not None}
    if flags.start_weight_decay is None:
        given |= dict.fromkeys(("start_weight_decay", "end_weight_decay"), (flags.weight_decay, "weight_decay"))
    given = {field: stated for field, stated in given.items() if stated[0] is not None}
    derived: dict[str, Any] = {"total_samples": max(total, 1)}
    if not stored or stored.decay_samples == stored.total_samples:
        derived["decay_samples"] = max(total, 1)
    if config.run.dialect == "varuna":
        derived["varuna_batch_size"] = size
    schedule = dataclasses.replace(stored or Schedule(0.0), **(derived | {f: value for f, (value, _) in given.items()}))
    lengthened = stored is not None and stored.total_samples != schedule.total_samples
    if flags.lr_warmup_fraction is not None:
        schedule = dataclasses.replace(schedule, warmup_samples=flags.lr_warmup_fraction * schedule.decay_samples)
        if not lengthened:
            given["warmup_samples"] = schedule.warmup_samples, "lr_warmup_fraction"
    if stored and lengthened:
        stretched = "; the learning rate now decays over that" if schedule.decay_samples != stored.decay_samples else ""
        notes.append(
            f"the run's length (--train-iters) changes from {stored.total_samples:.0f} to {total} samples{stretched}."
        )
        if schedule.decay_samples == total:
            given.pop("decay_samples", None)
    if stored and origin.load_optimizer and not flags.override_opt_param_scheduler:
        _check_unchanged(stored, given)
    _check_schedule(schedule, total)
    return schedule


def _check_unchanged(stored: Schedule, given: dict[str, tuple[Any, str]]) -> None:
    changed = {
        f"{dashed(name)} gives {value} where it has {old}": None
        for field, (value, name) in given.items()
        if (old := getattr(stored, field)) != value and not (isinstance(old, int | float) and math.isclose(old, value))
    }
    if changed:
        raise InputError(
            f"the schedule differs from the checkpoint's (lengths count samples): {'; '.join(changed)}. Add "
            "--override-opt-param-scheduler to use the flags, or --use-checkpoint-opt-param-scheduler to keep it."
        )


def _check_schedule(schedule: Schedule, total: int) -> None:
    if total and schedule.warmup_samples >= schedule.decay_samples and schedule.style != "constant":
        raise InputError(
            f"warm-up takes {schedule.warmup_samples:.0f} samples but the decay ends at {schedule.decay_samples:.0f}; "
            "shorten --lr-warmup-iters, or raise --lr-decay-iters."
        )
    if schedule.style == "WSD" and not schedule.wsd_decay_samples:
        raise InputError("--lr-decay-style WSD needs --lr-wsd-decay-iters or --lr-wsd-decay-samples.")
    if schedule.style == "exponential" and not schedule.varuna_batch_size:
        raise InputError("--lr-decay-style exponential is Varuna's; add --dialect varuna, or choose another style.")
