"""Where records go besides the terminal: the metrics file, TensorBoard and Weights & Biases."""

import importlib
import json
import math
import resource
import sys
import zlib
from pathlib import Path
from typing import Any

import torch

from anyshard.config.progress import Progress
from anyshard.config.run import LogConfig
from anyshard.errors import InputError
from anyshard.layout.grid import AXES
from anyshard.run.plan import RunPlan
from anyshard.store.paths import path_of

_TAGS = {
    "loss": "lm loss",
    "learning_rate": "learning-rate",
    "loss_scale": "loss-scale",
    "grad_norm": "grad-norm",
    "params_norm": "params-norm",
    "num_zeros": "num-zeros",
    "valid_loss": "lm loss validation",
}
_NOT_PLOTTED = {"iteration", "consumed_samples", "step_seconds", "ep", *AXES}
_PER_LAYER = ("expert_load_max/", "expert_load_min/")
"""Both viewers fold the tags that start alike into one section."""


def require(module: str, flag: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(f"{flag} needs the {extra} package; run `pip install {extra}`.") from None


class MetricsFile:
    def __init__(self, path: str) -> None:
        try:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            self._file = Path(path).open("ab+", buffering=0)  # noqa: SIM115
            # A killed run or a full disk may leave half a line.
            self._in_a_line = False
            if self._file.seekable() and self._file.seek(0, 2):
                self._file.seek(-1, 2)
                self._in_a_line = self._file.read(1) != b"\n"
        except OSError as error:
            raise InputError(f"--metrics-file {path} cannot be written ({error.strerror}); choose another.") from None

    def report(self, record: dict[str, Any], progress: Progress | None = None) -> None:
        # JSON has no NaN or infinity.
        finite = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in record.items()}
        line = (b"\n" if self._in_a_line else b"") + json.dumps(finite).encode() + b"\n"
        self._in_a_line = self._file.write(line) != len(line)

    def close(self) -> None:
        self._file.close()


class TensorBoard:
    def __init__(self, plan: RunPlan, device: torch.device) -> None:
        self._log, self._device, self._consumed = plan.config.log, device, plan.progress.consumed_samples
        writer = require("torch.utils.tensorboard", "--tensorboard-dir", "tensorboard").SummaryWriter
        try:
            self._writer = writer(self._log.tensorboard_dir)
        except OSError as error:
            raise InputError(f"--tensorboard-dir {self._log.tensorboard_dir} cannot be written ({error}).") from None
        for name, value in plan.config.to_dict().items():
            if value is not None:
                self._writer.add_text(name, str(value), plan.progress.iteration)

    def report(self, record: dict[str, Any], progress: Progress) -> None:
        is_step, size = "step_seconds" in record, progress.consumed_samples - self._consumed
        self._consumed = progress.consumed_samples
        if not _is_plotted(record) or (is_step and progress.iteration % self._log.tensorboard_log_interval):
            return
        both = scalars(record, self._log) | ({"batch-size": size} if is_step else {})
        for tag, value in both.items():
            self._writer.add_scalar(tag, value, progress.iteration)
            if not tag.startswith(_PER_LAYER):
                self._writer.add_scalar(f"{tag} vs samples", value, progress.consumed_samples)
        if is_step and self._log.log_timers_to_tensorboard:
            self._writer.add_scalar("iteration-time", record["step_seconds"], progress.iteration)
        if is_step and self._log.log_memory_to_tensorboard:
            self._writer.add_scalar("mem-max-allocated-bytes", peak_memory(self._device), progress.iteration)

    def close(self) -> None:
        self._writer.close()


class WeightsAndBiases:
    def __init__(self, plan: RunPlan) -> None:
        self._log, save = plan.config.log, plan.config.checkpoint.save
        stable_id = (
            save and f"{zlib.crc32(json.dumps([str(path_of(save).resolve()), plan.progress.seed]).encode()):08x}"
        )
        wandb = require("wandb", "--wandb-project", "wandb")
        try:
            self._run = wandb.init(
                project=self._log.wandb_project,
                name=self._log.wandb_exp_name,
                entity=self._log.wandb_entity,
                id=self._log.wandb_id or stable_id,
                dir=self._log.wandb_save_dir,
                config=plan.config.to_dict(),
                resume="allow",
                reinit="create_new",
            )
        except wandb.Error as error:
            fix = "run `wandb login`, or set WANDB_MODE=offline"
            raise InputError(f"--wandb-project cannot start its run ({error}); {fix}.") from None
        # Its own step may only grow, but a resumed run can go back to its last checkpoint.
        self._run.define_metric("*", step_metric="iteration")

    def report(self, record: dict[str, Any], progress: Progress) -> None:
        if _is_plotted(record):
            timing = {"iteration-time": record["step_seconds"]} if "step_seconds" in record else {}
            self._run.log({"iteration": progress.iteration, **scalars(record, self._log), **timing})

    def close(self) -> None:
        self._run.finish()


def _is_plotted(record: dict[str, Any]) -> bool:
    return record.get("event", "log") == "log"


def scalars(record: dict[str, Any], log: LogConfig) -> dict[str, float]:
    """Return a record's numbers under Megatron's tags."""
    values = {_TAGS.get(k, k): v for k, v in record.items() if k not in _NOT_PLOTTED and isinstance(v, int | float)}
    if "grad_norm" in record:
        values.setdefault("loss-scale", 1.0)
    if "valid_loss" in record and log.log_validation_ppl_to_tensorboard:
        values["lm loss validation ppl"] = math.exp(min(20, record["valid_loss"]))
    if "tp" in record and log.log_world_size_to_tensorboard:
        values["world-size"] = math.prod(record.get(axis, 1) for axis in AXES)
    return {f"{record['set']}/{tag}" if "set" in record else tag: value for tag, value in values.items()}


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
