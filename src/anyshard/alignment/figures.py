"""What the metrics file says of trajectories."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from anyshard.alignment.episodes import is_learned, is_truncated
from anyshard.alignment.trajectory import Trajectory
from anyshard.config.alignment import RlConfig
from anyshard.data.text.tokenizer import Tokenizer
from anyshard.training.recipe import Run


def describe(drawn: Sequence[Trajectory]) -> dict[str, float]:
    """A reward's mean is over the trajectories that have it. The other means are over all."""
    rewarded = [each for each in drawn if not each.left_out]
    rewards, lengths = [each.reward for each in rewarded] or [0.0], [len(each.tokens) for each in drawn]
    parts = defaultdict(list)
    for each in rewarded:
        for name, value in each.reward_parts.items():
            parts[name].append(value)
    figures = {
        "reward": statistics.fmean(rewards),
        "reward_std": statistics.pstdev(rewards),
        **{f"reward/{name}": statistics.fmean(values) for name, values in sorted(parts.items())},
        "completion_length": statistics.fmean(lengths),
        "completion_length_max": max(lengths),
        "stop_fraction": statistics.fmean(bool(each.turns) and each.stopped for each in drawn),
        "truncated_fraction": statistics.fmean(map(is_truncated, drawn)),
        "turns": statistics.fmean(len(each.turns) for each in drawn),
        "observation_length": statistics.fmean(sum(len(t.observation) for t in each.turns[:-1]) for each in drawn),
        "left_out": len(drawn) - len(rewarded),
    }
    return figures | {f"{kind}s": sum(each.ending == kind for each in drawn) for kind in ("timeout", "error")}


def log_completions(run: Run, config: RlConfig, drawn: Sequence[Trajectory]) -> None:
    iteration, count, tokenizer = run.progress.iteration + 1, config.rl.log_completions, run.plan.tokenizer
    if count and (iteration == 1 or iteration % config.log.log_interval == 0):
        assert tokenizer is not None
        samples = [_sample(each, config, tokenizer) for each in drawn[:: max(1, len(drawn) // count)][:count]]
        run.emit({"event": "completions", "iteration": iteration, "samples": samples})


def _sample(trajectory: Trajectory, config: RlConfig, tokenizer: Tokenizer) -> dict[str, Any]:
    """The context, replies and observations are decoded from the very ids that are trained, special ones included."""
    turns = [
        {
            "reply": tokenizer.decode(turn.tokens),
            "tokens": turn.tokens,
            "stopped": turn.stopped,
            "reward": turn.reward,
            "observation": tokenizer.decode(turn.observation),
        }
        for turn in trajectory.turns
    ]
    return {
        "prompt": trajectory.prompt.text,
        "completion": trajectory.text,
        "reward": trajectory.reward,
        "reward_parts": dict(trajectory.reward_parts),
        "ending": trajectory.ending,
        "left_out": trajectory.left_out,
        "failure": trajectory.failure,
        "notes": dict(trajectory.notes),
        "scored": is_learned(trajectory, config),
        "context": tokenizer.decode(trajectory.prompt.ids),
        "turns": turns,
    }
