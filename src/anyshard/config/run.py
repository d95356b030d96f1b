"""The flags of a run's length, its checkpoints and its reports."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from anyshard.config.fields import Section, flag
from anyshard.config.progress import MAX_BATCH_DIMENSION
from anyshard.errors import InputError

DEFAULT_GLOBAL_BATCH_SIZE = 8
CheckpointStep = int | str
"""An iteration, or "best"."""
_LONGEST_RUN = 10**15
_STAIR = re.compile(r"(\d{1,18}(?:\.\d+)?(?:E\d\d?)?)([KMBT]?):(\d{1,8})")


def use_ema_flag() -> Any:
    return flag(False, "Take the checkpoint's moving average of the weights in their place.")


def ignored_arguments_flag() -> Any:
    return flag((), "Arguments in a Megatron checkpoint to go on without: unknown ones, or those with no equal here.")


def step_flag(help: str) -> Any:
    return flag(None, f"{help} `best` is the one that --keep-best kept.", low=0, words=("best",))


@dataclass(frozen=True)
class RunConfig(Section):
    """Length, batches and validation"""

    train_iters: int | None = flag(None, "Steps in the whole run.", low=0, high=_LONGEST_RUN)
    train_samples: int | None = flag(None, "Samples in the whole run.", low=0, high=_LONGEST_RUN)
    epochs: float | None = flag(None, "Passes over the training data.", low=0, high=10**9)
    global_batch_size: int | None = flag(
        None,
        f"Samples per step, over all replicas. Default: the checkpoint's, or {DEFAULT_GLOBAL_BATCH_SIZE}.",
        low=1,
        high=MAX_BATCH_DIMENSION,
    )
    rampup_batch_size: tuple[int, ...] = flag((), "START INCREMENT SAMPLES: grow the batch at the start.", low=1)
    step_batch_size_schedule: tuple[str, ...] = flag(
        (), "TOKENS:SIZE ..., such as 0:768 250B:1536: the batch size from that many tokens on."
    )
    seed: int | None = flag(None, "Decides weights, order and dropout. Default: the checkpoint's, or 1234.", low=0)
    eval_interval: int | None = flag(None, "Validate at each multiple of this step, besides start and end.", low=1)
    eval_iters: int = flag(100, "Most global batches in a validation; 0 turns it off.", low=0)
    eval_global_batch_size: int | None = flag(
        None, "The batch that --eval-iters counts. Default: that of training.", low=1
    )
    full_validation: bool = flag(False, "Validate on the whole set, whatever --eval-iters says.")
    skip_train: bool = flag(False, "Only validate and test.")
    iterations_to_skip: tuple[int, ...] = flag((), "Steps whose data is passed over without an update.", low=1)
    exit_interval: int | None = flag(None, "Save and stop at a multiple of this step.", low=1)
    exit_duration_in_mins: float | None = flag(None, "Save and stop after this time.", low=0)
    kill_switch_path: str | None = flag(None, "Save and stop when this file exists.", form="local")
    dry_run: bool = flag(False, "Check the flags, print the settings, layout and memory estimate, and stop.")
    dialect: Literal["nvidia", "epfllm", "bigscience", "varuna"] | None = flag(
        None, "Whose meaning a flag has where Megatron's forks differ. Default: inferred."
    )

    def check(self) -> None:
        self.at_most_one("train_iters", "train_samples", "epochs")
        if self.rampup_batch_size and len(self.rampup_batch_size) != 3:
            raise InputError("--rampup-batch-size takes three numbers: START INCREMENT SAMPLES.")
        self.at_most_one("rampup_batch_size", "step_batch_size_schedule")
        if (stairs := self.batch_size_stairs) and self.global_batch_size not in (None, stairs[-1][1]):
            raise InputError("--step-batch-size-schedule sets the batch size, so leave out --global-batch-size.")

    @property
    def batch_size_stairs(self) -> list[tuple[int, int]]:
        """The pairs of --step-batch-size-schedule, in order."""
        text = " ".join(self.step_batch_size_schedule)
        entries = [_STAIR.fullmatch(word) for word in re.findall(r"[^\s,'\"]+", text.upper())]
        stairs = sorted((round(float(e[1]) * 1000 ** " KMBT".index(e[2] or " ")), int(e[3])) for e in entries if e)
        starts = {tokens for tokens, size in stairs if 0 < size <= MAX_BATCH_DIMENSION}
        if text and (len(starts) < len(entries) or 0 not in starts):
            raise InputError(
                f"--step-batch-size-schedule is {text!r:.200}; give pairs of tokens and a batch size that begin at 0, "
                "such as '0:768 250B:1536'."
            )
        return stairs

    @property
    def final_batch_size(self) -> int | None:
        """The global batch size at the run's end, if the flags give it."""
        return self.batch_size_stairs[-1][1] if self.step_batch_size_schedule else self.global_batch_size


@dataclass(frozen=True)
class CheckpointConfig(Section):
    """Checkpoints"""

    save: str | None = flag(
        None, "Folder or URL for checkpoints. A checkpoint of this run in it is resumed.", form="path"
    )
    save_interval: int | None = flag(None, "Save at each multiple of this step, besides the end.", low=1)
    async_save: bool = flag(False, "Write in the background while training goes on.")
    keep_last: int | None = flag(None, "Keep only this many of the newest checkpoints. Default: all.", low=1)
    keep_best: bool = flag(False, "Save at each best validation loss, and keep that checkpoint.")
    no_save_optim: bool = flag(False, "Leave the optimizer's state out.")
    no_save_rng: bool = flag(False, "Leave the dropout seed out.")
    load: str | None = flag(None, "A checkpoint in any format that anyshard reads, by folder or URL.", form="path")
    ckpt_step: CheckpointStep | None = step_flag("Load this iteration, not the newest.")
    pretrained_checkpoint: str | None = flag(None, "Fine-tune from here when --load holds no checkpoint.", form="path")
    exit_on_missing_checkpoint: bool = flag(False, "Refuse to start fresh.")
    finetune: bool = flag(False, "Take only the weights; start at iteration 0.")
    finetune_keeps: Literal["data", "data-and-optimizer"] | None = flag(
        None, "With --finetune, keep this of the checkpoint too. Set by --dialect bigscience."
    )
    no_load_optim: bool = flag(False, "Start the optimizer and the schedule anew.")
    no_load_rng: bool = flag(False, "Seed dropout from --seed, not from the checkpoint.")
    reset_progress: bool = flag(False, "Restart the iteration and the data, keeping optimizer and schedule.")
    use_checkpoint_args: bool = flag(False, "The stored model overrules flags that contradict it.")
    ignore_checkpoint_args: tuple[str, ...] = ignored_arguments_flag()
    true_vocab_size: int | None = flag(None, "Drop a Megatron checkpoint's padding rows beyond this.", low=1)
    export_hf: str | None = flag(
        None, "At the end, write a folder that transformers loads; adapters are merged.", form="path"
    )
    export_peft: str | None = flag(
        None, "At the end, write the LoRA adapters as a folder that PEFT loads.", form="path"
    )
    export_ema: bool = flag(False, "Those exports hold the moving average of --ema-decay, not the last weights.")
    use_ema: bool = use_ema_flag()

    def check(self) -> None:
        if self.finetune_keeps and not self.finetune:
            raise InputError("--finetune-keeps needs --finetune.")
        if self.export_ema and not (self.export_hf or self.export_peft):
            raise InputError("--export-ema needs --export-hf or --export-peft.")
        if self.use_ema and not (self.load or self.pretrained_checkpoint):
            raise InputError("--use-ema takes the average that a checkpoint holds; give --load, or see --export-ema.")
        for name in ("async_save", "keep_last", "keep_best"):
            if getattr(self, name) and not self.save:
                raise InputError(f"--{name.replace('_', '-')} needs --save.")


@dataclass(frozen=True)
class LogConfig(Section):
    """Reports"""

    log_interval: int = flag(10, "Steps between log lines, when stderr is no terminal.", low=1)
    metrics_file: str | None = flag(None, "Append one JSON line per step, validation and event.", form="local")
    tensorboard_dir: str | None = flag(None, "Write TensorBoard events here.", form="path")
    tensorboard_log_interval: int = flag(1, "Steps between TensorBoard points.", low=1)
    wandb_project: str | None = flag(None, "Log to this Weights & Biases project.")
    wandb_exp_name: str | None = flag(None, "The run's name there.")
    wandb_entity: str | None = flag(None, "The team there.")
    wandb_id: str | None = flag(None, "The run's id there. Default: one that survives resumes.")
    wandb_save_dir: str | None = flag(None, "Folder for its local files.", form="local")
    log_throughput: bool = flag(False, "Add tokens/s and TFLOP/s per device to the log line, as on GPUs.")
    log_params_norm: bool = flag(False, "Report the norm of the weights.")
    log_num_zeros_in_grad: bool = flag(False, "Report how many gradient elements are zero.")
    log_timers_to_tensorboard: bool = flag(False, "Write the step time.")
    log_validation_ppl_to_tensorboard: bool = flag(False, "Write the validation perplexity.")
    log_memory_to_tensorboard: bool = flag(False, "Write the memory in use.")
    log_world_size_to_tensorboard: bool = flag(False, "Write the number of ranks.")
    peak_tflops: float | None = flag(None, "A device's peak, for MFU. Default: known for common GPUs.", low=1e-6)
    profile: bool = flag(False, "Write a Chrome trace per rank, and print where a step's time went.")
    profile_step_start: int = flag(10, "Profile after this step.", low=0)
    profile_step_end: int = flag(12, "Profile up to this step.", low=1)
    profile_dir: str = flag("anyshard-traces", "Folder for the traces.", form="local")
    quiet: bool = flag(False, "Print only warnings and errors.")
    loss_per_source: bool | None = flag(
        None, "Report the loss of each source of a blend, as loss/PATH. Default: for blends of up to 32 sources."
    )

    def check(self) -> None:
        if self.profile and self.profile_step_end <= self.profile_step_start:
            raise InputError("--profile-step-end must be above --profile-step-start.")
