"""The flags of the update rule, its schedule and its precision."""

from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Literal

from anyshard.config.fields import Section, dashed, flag
from anyshard.config.param_groups import ParamGroup, parse_group
from anyshard.config.records import unstored_field
from anyshard.errors import InputError
from anyshard.extension.bundle import NO_EXTENSIONS, Extensions
from anyshard.extension.kinds import UpdateRule

_ADAM_STATE, MUON_STATE = ("exp_avg", "exp_avg_sq"), ("momentum",)
STATE_KINDS = {"adam": _ADAM_STATE, "lamb": _ADAM_STATE, "sgd": ("momentum",), "muon": (*_ADAM_STATE, *MUON_STATE)}
"""The tensors that each optimizer keeps. Under muon a weight has Adam's or Muon's; see `optim.groups.treatment_of`."""
USERS_RULE = "extension "
"""Begins the stored name of a user's update rule."""


@dataclass(frozen=True)
class OptimizerConfig(Section):
    """Optimizer"""

    optimizer: Literal["adam", "adamw", "sgd", "lamb", "muon", "dist_muon"] = flag(
        "adam",
        "adam is AdamW, as in Megatron. muon and dist_muon are the same: Muon for the blocks' matrices, each taken "
        "whole, and AdamW for the rest.",
    )
    adam_beta1: float = flag(0.9, "Decay of the first moment.", low=0, high=0.999999)
    adam_beta2: float = flag(0.999, "Decay of the second moment.", low=0, high=0.99999999)
    adam_eps: float = flag(1e-8, "Added to the root of the second moment.", low=1e-30)
    sgd_momentum: float = flag(0.9, "Momentum of SGD.", low=0, high=1)
    clip_grad: float = flag(1.0, "Largest global gradient norm; 0 turns clipping off.", low=0)
    max_skipped_steps: int = flag(10, "End the run after this many non-finite steps in a row.", low=1)
    _: KW_ONLY
    param_groups: tuple[str, ...] = flag(
        (),
        "Groups such as 'embedding.*,@gain:lr-mult=10,weight-decay=0': globs over tensor names or @roles, then any of "
        "lr-mult, wd-mult, weight-decay and optimizer=adam. The first match takes a tensor. none drops stored groups.",
    )
    freeze: tuple[str, ...] = flag(
        (),
        "Tensors that do not change, such as 'embedding.*' 'layers.0-3.*' @gain: globs over their names, or @roles. "
        "'!PATTERN' spares tensors. A resumed run keeps the stored patterns; none drops them.",
    )
    ema_decay: float | None = flag(
        None,
        "Keep a moving average of the weights, of which this share survives each update, such as 0.999. It is "
        "validated and saved beside them. A resumed run keeps the stored value; 0 drops the average.",
        low=0,
        high=0.99999999,
    )
    ema_start: int = flag(1, "Up to this update, the average is the weights themselves.", low=0)
    ema_interval: int = flag(1, "From then on, move the average only at every so many updates.", low=1)
    ema_warmup: bool = flag(False, "Limit the decay of the average's n-th move to (1 + n) / (10 + n).")
    apply_wd_to_qk_layernorm: bool = flag(False, "Decay the norms of queries and keys too.")
    muon_lr_mult: float = flag(1.0, "Muon's learning rate as a multiple of AdamW's, which is --lr.", low=0)
    muon_momentum: float = flag(0.9, "Decay of Muon's momentum.", low=0, high=0.999999)
    muon_use_nesterov: bool = flag(False, "Orthogonalize Nesterov's look-ahead.", aliases=("muon_nesterov",))
    muon_scale_mode: Literal["spectral", "unit_rms_norm", "shape_scaling"] = flag(
        "spectral", "Scale a step by the root of: the longer side; rows / columns; that, but at least 1."
    )
    muon_extra_scale_factor: float = flag(
        1.0, "And by this. 0.2 gives spectral steps about the size of AdamW's.", low=0
    )
    muon_coefficient_type: Literal["quintic", "simple", "polar_express"] = flag(
        "quintic", "The Newton-Schulz polynomials. simple is that of torch.optim.Muon."
    )
    muon_num_ns_steps: int = flag(5, "Newton-Schulz steps.", low=1, high=99)
    muon_fp32_matmul_prec: Literal["medium", "high", "highest"] | None = flag(
        None, "Iterate in bfloat16 (medium) or float32 (the others). Default: float32 only in a float32 run."
    )
    muon_no_split_qkv: bool = flag(False, "Take query, key and value as one matrix, not three.")
    muon_split_gate_up: bool = flag(False, "Take an MLP's gate and up as two matrices, not one.")
    extensions: Extensions = unstored_field(NO_EXTENSIONS)
    """Those of the `TrainConfig` that it is a section of."""

    def check(self) -> None:
        # Parsing them now refuses a malformed group with the other flags.
        _ = self.groups
        if "none" in self.freeze and len(self.freeze) > 1:
            raise InputError("--freeze has none beside other patterns; give none alone to train everything.")

    @property
    def name(self) -> str:
        return {"adamw": "adam", "dist_muon": "muon"}.get(self.optimizer, self.optimizer)

    @property
    def frozen(self) -> tuple[str, ...]:
        """The patterns of --freeze, which may also have been joined by commas."""
        patterns = (pattern.strip() for word in self.freeze for pattern in word.split(","))
        return () if self.freeze == ("none",) else tuple(patterns)

    @property
    def rule(self) -> UpdateRule | None:
        """A user's, which takes the place of AdamW for the tensors that it updates."""
        return self.extensions.loaded.rule

    @property
    def stored_name(self) -> str:
        """Whose state a checkpoint holds."""
        return USERS_RULE + type(self.rule).__name__ if self.rule else self.name

    @cached_property
    def groups(self) -> tuple[ParamGroup, ...]:
        return () if self.param_groups == ("none",) else tuple(map(parse_group, self.param_groups))


@dataclass(frozen=True)
class ScheduleConfig(Section):
    """Learning rate and weight decay (a resumed run keeps the stored value of whatever is not given)"""

    lr: float | None = flag(None, "Peak learning rate.", low=0)
    min_lr: float | None = flag(None, "Final learning rate. Default: 0.", low=0)
    lr_decay_style: Literal["constant", "linear", "cosine", "inverse-square-root", "WSD", "exponential"] | None = flag(
        None, "Default: linear. exponential belongs to --dialect varuna."
    )
    lr_decay_iters: int | None = flag(None, "Steps to decay over. Default: the whole run.", low=1)
    lr_decay_samples: int | None = flag(None, "Samples to decay over.", low=1)
    lr_warmup_iters: int | None = flag(None, "Steps of linear warm-up.", low=0)
    lr_warmup_samples: int | None = flag(None, "Samples of linear warm-up.", low=0)
    lr_warmup_fraction: float | None = flag(None, "Warm-up as a share of the decay length.", low=0, high=1)
    lr_warmup_init: float | None = flag(None, "Rate at the start of warm-up. Default: 0.", low=0)
    lr_wsd_decay_iters: int | None = flag(None, "Steps of WSD's final decay.", low=1)
    lr_wsd_decay_samples: int | None = flag(None, "Samples of WSD's final decay.", low=1)
    lr_wsd_decay_style: Literal["exponential", "linear", "cosine", "minus_sqrt"] | None = flag(
        None, "Default: exponential."
    )
    decoupled_lr: float | None = flag(None, "Peak rate of the embedding and output matrices.", low=0)
    decoupled_min_lr: float | None = flag(None, "Final rate of the embedding and output matrices.", low=0)
    weight_decay: float | None = flag(None, "On matrices, never on biases or norms. Default: 0.01.", low=0)
    start_weight_decay: float | None = flag(None, "Weight decay at the start of the run.", low=0)
    end_weight_decay: float | None = flag(None, "Weight decay at the end of the run.", low=0)
    weight_decay_incr_style: Literal["constant", "linear", "cosine"] | None = flag(None, "Default: constant.")
    override_opt_param_scheduler: bool = flag(
        False, "At a resume, the flags replace the stored schedule.", aliases=("override_lr_scheduler",)
    )
    use_checkpoint_opt_param_scheduler: bool = flag(
        False, "At a resume, the stored schedule replaces the flags.", aliases=("use_checkpoint_lr_scheduler",)
    )

    def check(self) -> None:
        self.at_most_one("lr_decay_iters", "lr_decay_samples")
        self.at_most_one("lr_warmup_iters", "lr_warmup_samples", "lr_warmup_fraction")
        self.at_most_one("lr_wsd_decay_iters", "lr_wsd_decay_samples")
        self.at_most_one("override_opt_param_scheduler", "use_checkpoint_opt_param_scheduler")
        if self.lr is not None and (self.min_lr or 0) > self.lr:
            raise InputError(f"--min-lr {self.min_lr} is above --lr {self.lr}; lower it.")
        ends = (self.start_weight_decay, self.end_weight_decay)
        if self.weight_decay_incr_style in ("linear", "cosine") and None in ends:
            raise InputError("--weight-decay-incr-style needs both --start-weight-decay and --end-weight-decay.")
        if self.weight_decay_incr_style in (None, "constant") and ends != (None, None):
            raise InputError(
                "--start-weight-decay and --end-weight-decay need --weight-decay-incr-style linear|cosine."
            )


@dataclass(frozen=True)
class PrecisionConfig(Section):
    """Precision"""

    bf16: bool = flag(False, "Compute in bfloat16, with float32 master weights and gradient sums.")
    fp16: bool = flag(False, "Compute in float16, with float32 master weights and loss scaling.")
    loss_scale: float | None = flag(None, "A fixed loss scale for --fp16. Default: dynamic.", low=1e-30)
    initial_loss_scale: float = flag(2.0**32, "Start of the dynamic loss scale.", low=1e-30)
    min_loss_scale: float = flag(1.0, "Floor of the dynamic loss scale.", aliases=("min_scale",), low=1e-30)
    loss_scale_window: int = flag(1000, "Good steps in a row before the scale doubles.", low=1)
    hysteresis: int = flag(2, "Overflows before the scale halves.", low=1)
    fp8: bool = flag(False, "Multiply in FP8 in the blocks' linear layers; emulated on a device without it.")
    fp8_format: Literal["hybrid", "e4m3"] | None = flag(
        None, "Implies --fp8. hybrid, the default, has gradients in e5m2 and the rest in e4m3."
    )
    no_fp8_wgrad: bool = flag(False, "Under --fp8, compute weight gradients in the run's own precision.")
    first_last_layers_bf16: bool = flag(False, "Under --fp8, leave the first and last blocks in the run's precision.")
    num_layers_at_start_in_bf16: int = flag(1, "How many at the start.", low=0)
    num_layers_at_end_in_bf16: int = flag(1, "How many at the end.", low=0)

    def check(self) -> None:
        self.at_most_one("bf16", "fp16")
        for name in ("no_fp8_wgrad", "first_last_layers_bf16"):
            if getattr(self, name) and not self.uses_fp8:
                raise InputError(f"{dashed(name)} has no meaning without --fp8; add that, or drop it.")
        for name in ("num_layers_at_start_in_bf16", "num_layers_at_end_in_bf16"):
            if getattr(self, name) != 1 and not self.first_last_layers_bf16:
                raise InputError(f"{dashed(name)} needs --first-last-layers-bf16; add that, or drop it.")

    @property
    def uses_fp8(self) -> bool:
        return self.fp8 or self.fp8_format is not None

    @property
    def dtype_name(self) -> str:
        return "bfloat16" if self.bf16 else "float16" if self.fp16 else "float32"
