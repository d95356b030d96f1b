"""From a step's trajectories to the tokens that the models read, and the tensors that an algorithm does."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from anyshard.alignment.rollouts import Rollouts
from anyshard.alignment.trajectory import Trajectory
from anyshard.config.alignment import RlConfig
from anyshard.inference.trees import Episode


def is_truncated(trajectory: Trajectory) -> bool:
    return not trajectory.stopped or trajectory.ending == "context"


def is_learned(trajectory: Trajectory, config: RlConfig) -> bool:
    return not (trajectory.left_out or (config.policy_loss.mask_truncated and is_truncated(trajectory)))


def episode_of(trajectory: Trajectory) -> Episode:
    """What follows the last reply is left out, since no scored token sees it."""
    tokens: list[int] = []
    scored: list[bool] = []
    for number, turn in enumerate(trajectory.turns, 1):
        observation = turn.observation if number < len(trajectory.turns) else []
        tokens += turn.tokens + observation
        scored += [True] * len(turn.tokens) + [False] * len(observation)
    return Episode(trajectory.prompt.ids, tokens, None if all(scored) else scored)


def stand_in(trajectory: Trajectory) -> Episode:
    """One masked token, for a trajectory that teaches nothing but must hold its place in a micro-batch."""
    return Episode(trajectory.prompt.ids[:1], trajectory.prompt.ids[:1])


def with_routing(episode: Episode, recorded: bytes, layers: int, top_k: int) -> Episode:
    """recorded: the turns' routing, joined. It is empty for a stand-in, whose router then chooses."""
    shape = len(episode.prompt) + len(episode.completion) - 1, layers, top_k
    routing = np.frombuffer(recorded, "<i2").reshape(shape) if recorded else np.full(shape, -1, np.int16)
    return episode._replace(routing=routing)


def padded(by_token: Tensor, mask: Tensor) -> Tensor:
    """[drawn tokens] -> [n, T]"""
    return torch.zeros(mask.shape).masked_scatter_(mask > 0, by_token)


def rollouts_of(drawn: Sequence[Trajectory], group: int, config: RlConfig, seq_length: int) -> Rollouts:
    """Return all that is known before a model has read them. group: the samples of a prompt."""
    log_probs = [each.log_probs if is_learned(each, config) else [] for each in drawn]
    lengths = torch.tensor([len(values) for values in log_probs])
    mask = (torch.arange(max(int(lengths.max()), 1)) < lengths[:, None]).float()
    old = padded(torch.tensor([value for values in log_probs for value in values]), mask)
    rollouts = Rollouts(
        mask,
        old,
        old,
        torch.zeros_like(mask),
        torch.tensor([each.reward - _overlong_penalty(each, config, seq_length) for each in drawn]).float(),
        has_reward=torch.tensor([not each.left_out for each in drawn]).float(),
        truncated=torch.tensor([is_truncated(each) for each in drawn]).float(),
    )
    return dataclasses.replace(rollouts, rewards=_filled(rollouts, group))


def _filled(rollouts: Rollouts, group: int) -> Tensor:
    """An algorithm that does not look at `has_reward` still gets each group's mean right."""
    counted = rollouts.has_reward.view(-1, group) > 0
    rewards = rollouts.rewards.view(-1, group).double().where(counted, 0.0)
    means = rewards.sum(1, keepdim=True) / counted.sum(1, keepdim=True).clamp(min=1)
    return rewards.where(counted, means).float().flatten()


def _overlong_penalty(trajectory: Trajectory, config: RlConfig, seq_length: int) -> float:
    """DAPO's soft punishment, for the reply that came nearest to its limit."""
    flags, most = config.policy_loss, config.rollout.new_tokens
    if not flags.overlong_buffer:
        return 0.0
    room, context = flags.overlong_buffer, len(trajectory.prompt.ids)
    for turn in trajectory.turns:
        room = min(room, min(most, seq_length - context) - len(turn.tokens))
        context += len(turn.tokens) + len(turn.observation)
    return flags.overlong_penalty * (1 - room / flags.overlong_buffer)
