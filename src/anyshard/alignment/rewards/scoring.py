"""A trajectory's reward: the weighted sum of what its functions, models and environment give it."""

import dataclasses
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import PurePosixPath
from typing import Any

from anyshard.alignment.news import from_first
from anyshard.alignment.plan import record_keys
from anyshard.alignment.rewards.functions import RewardCall, RewardFunction, TrainerState
from anyshard.alignment.rewards.model import ModelReward
from anyshard.alignment.rewards.values import Score
from anyshard.alignment.trajectory import Trajectory
from anyshard.alignment.user_threads import UserThreads
from anyshard.comm.group import Group
from anyshard.comm.world import World
from anyshard.config.alignment import RlConfig
from anyshard.extension.user_code import split_name
from anyshard.run.plan import RunPlan
from anyshard.terminal import warn
from anyshard.training.watchdog import Watchdog


class Rewards:
    """A run's sources of rewards, in the order of --reward-weights. Only the first rank has the functions."""

    def __init__(
        self,
        plan: RunPlan,
        config: RlConfig,
        world: World,
        resources: ExitStack,
        threads: UserThreads,
        watchdog: Watchdog,
    ) -> None:
        flags, self._threads, self._watchdog, self._last_step = config.rl, threads, watchdog, plan.last_iteration
        own = flags.reward_functions if world.host.rank == 0 else ()
        keys = record_keys(plan) if own else []
        self._functions = world.host.together(lambda: [RewardFunction(given, config, keys) for given in own])
        self.models = [ModelReward(path, plan, config, world, resources) for path in flags.reward_models]
        self.has_functions, self.has_environment = bool(flags.reward_functions), bool(config.environments.environment)
        names = [split_name(given)[1] or given for given in flags.reward_functions]
        names += [PurePosixPath(path).name or "model" for path in flags.reward_models]
        names += ["environment"] if self.has_environment else []
        self._names = [
            f"{name}_{names[:at].count(name) + 1}" if name in names[:at] else name for at, name in enumerate(names)
        ]
        self._weights = [*flags.reward_weights, *[1.0] * len(names)][: len(names)]
        self._warns = world.host.rank == 0

    def call_functions(self, drawn: Sequence[Trajectory], iteration: int) -> list[RewardCall]:
        state = TrainerState(iteration, self._last_step)
        return [RewardCall(each, drawn, state, self._threads, self._watchdog) for each in self._functions]

    def rewarded(self, drawn: Trajectory, scores: Sequence[Score]) -> Trajectory:
        """scores: one from each source."""
        parts, notes, terms = dict[str, float](), dict[str, Any](), list[float]()
        for name, weight, score in zip(self._names, self._weights, scores, strict=True):
            if score.reward is not None:
                parts[name] = score.reward
                terms.append(weight * score.reward)
            parts |= {f"{name}/{key}": value for key, value in score.parts.items()}
            notes |= {f"{name}/{key}": value for key, value in score.notes.items()}
        left_out = bool(scores) and not terms
        if left_out and self._warns:
            self._warns = False
            warn(
                f"every reward is None for the reply {drawn.text!r:.100} to the prompt {drawn.prompt.text!r:.100}. "
                "Such samples are left out, and counted as `left_out`."
            )
        return dataclasses.replace(drawn, reward=float(sum(terms)), reward_parts=parts, notes=notes, left_out=left_out)


class Scoring:
    """The rewards of some trajectories. All of `ranks` make the same calls. Failed rollouts get none."""

    def __init__(self, rewards: Rewards, ranks: Group, drawn: Sequence[Trajectory], iteration: int) -> None:
        self._rewards, self._ranks, self._drawn = rewards, ranks, drawn
        self._sound = sound = [each for each in drawn if not each.left_out]
        self._calls: list[RewardCall] = []
        self._by_models: list[list[Score]] = []
        self.metrics: list[tuple[str, float]] = []
        """What the functions have passed to `log_metric`."""
        if sound:
            self._calls = ranks.together(lambda: rewards.call_functions(sound, iteration), users_code=True)
            self._by_models = [[Score(value, {}, {}) for value in model(sound).tolist()] for model in rewards.models]

    def result(self) -> list[Trajectory] | None:
        """Return None as long as an async function is at work."""
        columns = []
        if self._sound and self._rewards.has_functions:
            if (news := from_first(self._ranks, all(call.ready for call in self._calls), self._read)) is None:
                return None
            columns = [[Score(*score) for score in column] for column in news["scores"]]
            self.metrics = [(name, value) for name, value in news["metrics"]]
        columns += self._by_models
        if self._rewards.has_environment:
            columns.append([Score(sum(turn.reward for turn in each.turns), {}, {}) for each in self._sound])
        scored = (self._rewards.rewarded(each, [c[at] for c in columns]) for at, each in enumerate(self._sound))
        return [each if each.left_out else next(scored) for each in self._drawn]

    def close(self) -> None:
        for call in self._calls:
            call.cancel()

    def _read(self) -> dict[str, Any]:
        scores = [call.scores() for call in self._calls]
        return {"scores": scores, "metrics": [metric for call in self._calls for metric in call.metrics]}
