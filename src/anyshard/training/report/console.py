"""Progress on stderr: a bar on a terminal, Megatron's log lines anywhere else."""

import math
import sys
from datetime import datetime
from typing import Any

import torch
from rich.console import Console as Terminal
from rich.progress import BarColumn, MofNCompleteColumn, TextColumn, TimeRemainingColumn
from rich.progress import Progress as Bar

from anyshard.config.data import PAIRWISE
from anyshard.config.progress import Progress
from anyshard.optim.schedule import rates_at
from anyshard.run.plan import RunPlan
from anyshard.terminal import say

# Dense 16-bit peaks from NVIDIA's data sheets. The first name found in the device's counts.
PEAK_TFLOPS = {"B200": 2250, "H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "V100": 125}
_OF_ALIGNMENT = ("reward", "kl", "completion_length", "entropy", "value_loss", "accuracy")
_MOST_SOURCES = 16
_BALANCING = ("load_balancing_loss", "z_loss")
"""How the names of the terms end that are in the gradient, and not in the loss."""


class Console:
    def __init__(self, plan: RunPlan, device: torch.device) -> None:
        self._plan, self._log, self._flops_per_token = plan, plan.config.log, plan.model.flops_per_token
        self._interval: list[dict[str, Any]] = []
        self._consumed, self._first = plan.progress.consumed_samples, True
        self._show_speed = self._log.log_throughput or device.type == "cuda"
        name = torch.cuda.get_device_name(device) if device.type == "cuda" and plan.dtype != torch.float32 else ""
        self._peak = self._log.peak_tflops or next((peak for gpu, peak in PEAK_TFLOPS.items() if gpu in name), None)
        self._bar: Bar | None = None
        self._predicts_tokens = plan.data.objective not in (*PAIRWISE, "kto", "distill", "rl", "classification")

    def report(self, record: dict[str, Any], progress: Progress) -> None:
        event = record.get("event")
        if event is None and "loss" in record:
            self._step(record, progress)
        elif "valid_loss" in record or "test_loss" in record:
            self._validation(record, "valid" if event is None else "test")
        elif "lm_eval_seconds" in record:
            scores = {key[8:]: v for key, v in record.items() if key.startswith("lm_eval/") and "_stderr" not in key}
            say(
                f"benchmarks at iteration {record['iteration']}: "
                + ", ".join(f"{k} {v:.4f}" for k, v in scores.items())
            )
        elif event == "completions":
            for sample in record["samples"]:
                say(f"  {sample['prompt'][-100:]!r} -> {sample['completion'][:400]!r} (reward {sample['reward']:.4g})")
        elif event == "log":
            values = ((key, value) for key, value in record.items() if key not in ("event", "iteration"))
            shown = (f"{key} {value:.6g}" if isinstance(value, float) else f"{key} {value}" for key, value in values)
            say(f"at step {record['iteration']}: {', '.join(shown):.500}")
        elif event == "save":
            say(f"{'saving' if self._plan.config.checkpoint.async_save else 'saved'} {record['path']}")
        elif event == "export":
            say(f"exported {record['path']}{_beside_the_best(progress)}")
        elif event == "skipped_step":
            say(f"step {record['iteration']} is skipped: {record['reason']}")
        elif event == "stop":
            resumes = "; the same command goes on from here" if self._plan.config.checkpoint.save else ""
            say(f"stopped after step {record['iteration']} ({record['reason']}){resumes}")
        self._consumed = progress.consumed_samples

    def close(self) -> None:
        if self._bar:
            self._bar.stop()

    def _step(self, record: dict[str, Any], progress: Progress) -> None:
        if sys.stderr.isatty():
            self._advance_bar(record)
            return
        self._interval.append(record)
        ends_interval = progress.iteration % self._log.log_interval == 0
        if self._first or ends_interval or progress.iteration == self._plan.last_iteration:
            say(self._log_line(record, progress))
        self._first = False
        if ends_interval:
            self._interval = []

    def _advance_bar(self, record: dict[str, Any]) -> None:
        if self._bar is None:
            columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn()
            self._bar = Bar(*columns, console=Terminal(stderr=True), speed_estimate_period=600, redirect_stdout=False)
            self._bar.add_task("", total=self._plan.last_iteration, completed=record["iteration"] - 1)
            self._bar.start()
        text = f"loss {record['loss']:.4f}  {record['tokens'] / record['step_seconds']:,.0f} tokens/s"
        if "reward" in record:
            text = "  ".join(f"{key} {record[key]:.4g}" for key in _OF_ALIGNMENT if record.get(key) is not None)
        elif self._peak:
            text += f"  MFU {self._tflops(record['tokens'] / record['step_seconds']) / self._peak:.0%}"
        if "expert_load_max" in record:
            text += f"  fullest expert {record['expert_load_max']:.2f}x"
        self._bar.update(self._bar.task_ids[0], completed=record["iteration"], description=text)

    def _log_line(self, record: dict[str, Any], progress: Progress) -> str:
        assert progress.schedule is not None
        steps, good = self._interval, [step for step in self._interval if not step.get("skipped")]
        seconds = sum(step["step_seconds"] for step in steps)
        fields = [
            f"[{datetime.now():%Y-%m-%d %H:%M:%S.%f}] iteration {progress.iteration:8d}/{self._plan.last_iteration:8d}",
            f"consumed samples: {progress.consumed_samples:12d}",
            f"elapsed time per iteration (ms): {1e3 * seconds / len(steps):.1f}",
        ]
        speed = sum(step["tokens"] for step in steps) / seconds
        if self._show_speed:
            fields.append(f"throughput per GPU (TFLOP/s/GPU): {self._tflops(speed):.1f}")
        fields.append(f"learning rate: {rates_at(progress.schedule, progress.schedule_clock).lr:.6E}")
        fields.append(f"global batch size: {progress.consumed_samples - self._consumed:5d}")
        labels = {"lm_loss": "lm loss", "sop_loss": "sop loss"}
        if "lm_loss" not in record or not self._predicts_tokens:
            labels = {"loss": self._loss_name} | labels
        for key, label in labels.items():
            if good and key in record:
                fields.append(f"{label}: {sum(step[key] for step in good) / len(good):.6E}")
        for key in (key for key in record if good and key.startswith("mtp_")):
            fields.append(f"{key.removesuffix('_loss')} loss: {sum(step[key] for step in good) / len(good):.6E}")
        for key in (key for key in record if good and key.endswith(_BALANCING)):
            fields.append(f"{key}: {sum(step[key] for step in good) / len(good):.6E}")
        for key in (key for own in self._plan.config.extensions.loaded.objectives for key in own.coefficients if good):
            fields.append(f"{key}: {sum(step[key] for step in good) / len(good):.6E}")
        # Of the experts' load only the worst layer's, since a model may have sixty.
        for key in (key for key in (*_OF_ALIGNMENT, "expert_load_max") if good and record.get(key) is not None):
            fields.append(f"{key.replace('_', ' ')}: {sum(step[key] for step in good) / len(good):.4g}")
        fields += [f"loss scale: {record.get('loss_scale', 1.0):.1f}", f"grad norm: {record['grad_norm']:.3f}"]
        fields += [f"num zeros: {record['num_zeros']}"] if "num_zeros" in record else []
        fields += [f"params norm: {record['params_norm']:.3f}"] if "params_norm" in record else []
        fields.append(f"number of skipped iterations: {len(steps) - len(good):3d}")
        fields.append(f"number of nan iterations: {sum(not math.isfinite(step['loss']) for step in steps):3d}")
        if self._show_speed:
            fields.append(f"tokens/s per device: {speed / self._plan.execution.layout.world_size:.1f}")
            fields += [f"MFU: {self._tflops(speed) / self._peak:.1%}"] if self._peak else []
        return " " + " | ".join(fields) + " |"

    @property
    def _loss_name(self) -> str:
        objective = self._plan.data.objective
        return "lm loss" if self._predicts_tokens else "policy loss" if objective == "rl" else f"{objective} loss"

    def _tflops(self, tokens_per_second: float) -> float:
        return tokens_per_second * self._flops_per_token / self._plan.execution.layout.world_size / 1e12

    def _validation(self, record: dict[str, Any], kind: str) -> None:
        loss, name = record[f"{kind}_loss"], record.get("set")
        where = (
            f"iteration {record['iteration']}"
            + (" on test set" if kind == "test" else "")
            + (f" ({name})" if name else "")
        )
        others = {
            key[len(kind) + 1 :]: v for key, v in record.items() if key.startswith(kind) and key != f"{kind}_loss"
        }
        # The metrics file has them all.
        parts = [key for key in others if "/" in key]
        hidden = {key for key in parts if key.startswith("ema_") or len(parts) > _MOST_SOURCES}
        others = {key: value for key, value in others.items() if key not in hidden}
        if "reward" in others:
            say(f"held-out prompts at {where}: " + ", ".join(f"{key} {value:.4f}" for key, value in others.items()))
            return
        if sys.stderr.isatty():
            say(f"held-out loss at {where}: {loss:.4f}" + "".join(f", {key} {v:.4f}" for key, v in others.items()))
            return
        line = f" validation loss at {where} | {self._loss_name} value: {loss:.6E} | "
        if self._predicts_tokens:
            line += f"lm loss PPL: {math.exp(min(20, loss)):.6E} | "
        line += "".join(f"{key} value: {value:.6E} | " for key, value in others.items())
        say("\n".join(["-" * (len(line) + 1), line, "-" * (len(line) + 1)]))


def _beside_the_best(progress: Progress) -> str:
    if progress.best_iteration is None or progress.best_valid_loss is None:
        return ""
    best = f"the best validation loss, {progress.best_valid_loss:.4f}"
    if progress.best_iteration == progress.iteration:
        return f" from step {progress.iteration}, which has {best}"
    return (
        f" from the last step, {progress.iteration}. Step {progress.best_iteration} has {best}; "
        "`anyshard checkpoint convert --ckpt-step best` exports that one"
    )
