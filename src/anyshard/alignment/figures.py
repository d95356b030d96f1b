"""What the metrics file says of trajectories."""

from collections.abc import Sequence

import torch

from anyshard.alignment.trajectory import Trajectory
from anyshard.config.alignment import RlConfig
from anyshard.training.recipe import Run


def describe(drawn: Sequence[Trajectory]) -> dict[str, float]:
    rewards = torch.tensor([each.reward for each in drawn], dtype=torch.float64)
    return {
        "reward": float(rewards.mean()),
        "reward_std": float(rewards.std(correction=0)),
        "completion_length": sum(len(each.tokens) for each in drawn) / len(drawn),
        "stop_fraction": sum(each.stopped for each in drawn) / len(drawn),
    }


def log_completions(run: Run, config: RlConfig, drawn: Sequence[Trajectory]) -> None:
    iteration, count = run.progress.iteration + 1, config.rl.log_completions
    if count and (iteration == 1 or iteration % config.log.log_interval == 0):
        shown = drawn[:: max(1, len(drawn) // count)][:count]
        samples = [{"prompt": each.prompt.text, "completion": each.text, "reward": each.reward} for each in shown]
        run.emit({"event": "completions", "iteration": iteration, "samples": samples})
