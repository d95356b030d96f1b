"""What a run keeps of a checkpoint's settings and progress, and what the flags may change."""

import dataclasses
from typing import Any

from anyshard.config.fields import flatten
from anyshard.config.optimizer import USERS_RULE
from anyshard.config.progress import Progress
from anyshard.config.run import DEFAULT_GLOBAL_BATCH_SIZE
from anyshard.config.train import TrainConfig
from anyshard.errors import InputError
from anyshard.extension.bundle import missing
from anyshard.optim.loss_scale import starting_scale
from anyshard.run.lr_schedule import LENGTH_FLAGS
from anyshard.run.origin import Origin

DEFAULT_SEED = 1234


def completed(config: TrainConfig, origin: Origin) -> TrainConfig:
    """Read the flags in the checkpoint's dialect, and keep its length and optimizer settings unless given."""
    settings = origin.checkpoint.settings if origin.checkpoint else {}
    if settings.get("dialect") not in (None, config.run.dialect):
        config = config.in_dialect(settings["dialect"])
    if origin.progress:
        # What is frozen belongs to the run, and not to its optimizer's state.
        names = flatten(config.optimizer) if origin.load_optimizer else ["freeze"]
        config = config.with_defaults({name: settings[name] for name in names if settings.get(name) is not None})
    if origin.progress and all(getattr(config.run, name) is None for name in LENGTH_FLAGS):
        # Megatron stores the iterations that it derived from --train-samples beside them.
        name = next((name for name in LENGTH_FLAGS[::-1] if settings.get(name) is not None), None)
        config = config.replace(**({name: settings[name]} if name else {}))
    growths = ("rampup_batch_size", "step_batch_size_schedule")
    if origin.progress and not any(getattr(config.run, name) for name in growths):
        same_batch = config.run.global_batch_size in (None, origin.progress.global_batch_size)
        stored = next(({name: settings[name]} for name in growths[::-1] if settings.get(name)), None)
        config = config.replace(**stored) if stored and same_batch else config
    return config


def starting_progress(config: TrainConfig, origin: Origin, dp: int, notes: list[str]) -> Progress:
    """Return the position, seeds and batch size that the run starts with."""
    progress, run = origin.progress or Progress(), config.run
    if origin.reset_progress:
        kept = ("optimizer", "optimizer_steps", "schedule", "schedule_clock", "loss_scale", "global_batch_size", "seed")
        progress = Progress(**{name: getattr(progress, name) for name in kept}, seq_length=progress.seq_length)
    seed = _first(run.seed, progress.seed, DEFAULT_SEED)
    dropout_seed = _first(progress.dropout_seed, seed) if origin.load_rng else seed
    if progress.consumed_samples and progress.seed not in (None, seed):
        if origin.load_rng:
            fix = f"Give --seed {progress.seed}, or --no-load-rng to reseed dropout alone, or --finetune"
            raise InputError(f"--seed is {seed}, but the run being resumed has {progress.seed}. {fix}.")
        notes.append(f"--seed {seed} reseeds dropout; the data keeps the order of seed {progress.seed}.")
        seed = progress.seed
    micro = config.parallel.micro_batch_size
    stored_size = progress.global_batch_size
    size = _first(run.final_batch_size, stored_size, micro and micro * dp, DEFAULT_GLOBAL_BATCH_SIZE)
    if stored_size not in (None, size):
        notes.append(f"--global-batch-size changes from {stored_size} to {size}.")
    order = _first(config.data.data_order, progress.data_order, "anyshard")
    if progress.consumed_samples and progress.data_order not in (None, order):
        notes.append(f"--data-order changes from {progress.data_order} to {order}, so some samples will come again.")
    return dataclasses.replace(progress, seed=seed, dropout_seed=dropout_seed, global_batch_size=size, data_order=order)


def with_optimizer(config: TrainConfig, origin: Origin, progress: Progress, notes: list[str]) -> tuple[Progress, bool]:
    """Return the progress of the run's optimizer, and whether its state is to be loaded."""
    name, checkpoint = config.optimizer.stored_name, origin.checkpoint
    loads = origin.progress is not None and origin.load_optimizer
    if loads and checkpoint:
        if checkpoint.unreadable_state:
            raise InputError(
                f"the optimizer state in {checkpoint.path} cannot be read: {checkpoint.unreadable_state.rstrip('.')}. "
                "Add --no-load-optim to go on without it."
            )
        if (stored := progress.optimizer or "").startswith(USERS_RULE) and stored != name:
            rule = stored.removeprefix(USERS_RULE)
            raise missing(f"{checkpoint.path} holds the state of the update rule", rule, ", or add --no-load-optim")
        if progress.optimizer not in (None, name):
            fix = "drop that rule, or add" if config.optimizer.rule else f"give --optimizer {progress.optimizer}, or"
            raise InputError(
                f"{checkpoint.path} holds the state of {progress.optimizer}, not of {name}; {fix} --no-load-optim."
            )
        if progress.optimizer is None:
            notes.append(f"{checkpoint.path} holds no optimizer state, so the optimizer starts anew.")
    has_state = loads and progress.optimizer is not None
    return dataclasses.replace(
        progress,
        optimizer=name,
        optimizer_steps=progress.optimizer_steps if has_state else 0,
        schedule_clock=progress.schedule_clock if loads else 0,
        loss_scale=starting_scale(config.precision, progress.loss_scale if loads else None),
    ), has_state


def _first(*values: Any) -> Any:
    return next(value for value in values if value is not None)
