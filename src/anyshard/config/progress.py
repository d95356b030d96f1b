"""Where a run stands and the schedule that it follows: the part of a checkpoint that is not tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from anyshard.config.records import later_field, read_record, write_record

MAX_BATCH_DIMENSION = 1 << 26


@dataclass(frozen=True)
class Schedule:
    """Learning rate and weight decay as functions of a clock. The clock and every length count samples."""

    lr: float
    min_lr: float = 0.0
    style: Literal["constant", "linear", "cosine", "inverse-square-root", "WSD", "exponential"] = "linear"
    warmup_samples: float = 0.0
    decay_samples: float = 1.0
    warmup_init: float = 0.0
    wsd_decay_samples: float | None = None
    wsd_style: Literal["exponential", "linear", "cosine", "minus_sqrt"] = "exponential"
    decoupled_lr: float | None = None
    decoupled_min_lr: float | None = None
    start_weight_decay: float = 0.01
    end_weight_decay: float = 0.01
    weight_decay_style: Literal["constant", "linear", "cosine"] = "constant"
    total_samples: float = 1.0
    """The run's length, which weight decay moves over."""
    varuna_batch_size: int | None = None
    """If set, the curve is Varuna's, which counts iterations of this many samples."""


@dataclass(frozen=True)
class LossScaleState:
    scale: float
    good_steps: int = 0
    hysteresis_left: int = 2
    """Overflows until the scale halves; at 0, each one halves it."""


@dataclass(frozen=True)
class Progress:
    """None stands for what a checkpoint does not record."""

    iteration: int = 0
    consumed_samples: int = 0
    consumed_valid_samples: int = 0
    optimizer: str | None = None
    """adam, sgd, lamb or muon: whose state the checkpoint's tensors hold."""
    optimizer_steps: int = 0
    """Updates made so far, for Adam's bias correction."""
    schedule: Schedule | None = None
    schedule_clock: int = 0
    """Samples in all the steps that made an update."""
    loss_scale: LossScaleState | None = None
    seed: int | None = None
    dropout_seed: int | None = None
    global_batch_size: int | None = None
    seq_length: int | None = None
    data_order: str | None = None
    data_position: dict[str, Any] | None = None
    """The data package's own record of where each source stands."""
    best_valid_loss: float | None = None
    best_iteration: int | None = None
    run: dict[str, list[Any]] = field(default_factory=dict)
    """What tells this run from others that might be given the same --save."""
    extra: dict[str, Any] = field(default_factory=dict)
    """Unused, but part of version 1."""
    unfrozen_at: dict[str, int] | None = later_field(None, version=5)
    """For each tensor that began to train late: the updates that had been made without it."""

    def to_json(self) -> dict[str, Any]:
        return write_record(self)

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "Progress":
        progress = read_record(cls, dict(values))
        sizes = (progress.global_batch_size, progress.seq_length)
        if any(size is not None and not 1 <= size <= MAX_BATCH_DIMENSION for size in sizes):
            raise ValueError(f"a batch cannot be {sizes[0]} samples of {sizes[1]} tokens")
        return progress
