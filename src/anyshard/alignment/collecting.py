"""A step's trajectories, with their rewards."""

import dataclasses
from collections.abc import Iterable, Sequence

from anyshard.alignment.algorithm import Algorithm
from anyshard.alignment.drawing import Drawer
from anyshard.alignment.plan import PromptStream
from anyshard.alignment.rewards import Reward
from anyshard.alignment.trajectory import Trajectory
from anyshard.config.alignment import RlConfig


class Collector:
    """What it returns depends only on the generator's weights and the prompts' numbers."""

    def __init__(self, config: RlConfig, algorithm: Algorithm, drawer: Drawer, reward: Reward) -> None:
        self._flags, self._algorithm, self._drawer, self._reward = config.rollout, algorithm, drawer, reward

    def for_training(self, prompts: PromptStream, numbers: Sequence[int]) -> list[Trajectory]:
        samples = self._algorithm.samples_per_prompt
        return self._rewarded(self._drawer.draw(prompts, numbers, samples, self._flags.temperature))

    def for_validation(self, prompts: PromptStream, rounds: Iterable[Sequence[int]]) -> list[Trajectory]:
        """One for each prompt."""
        flags = self._flags
        temperature = flags.temperature if flags.eval_temperature is None else flags.eval_temperature
        return self._rewarded([each for part in rounds for each in self._drawer.draw(prompts, part, 1, temperature)])

    def _rewarded(self, drawn: Sequence[Trajectory]) -> list[Trajectory]:
        return [dataclasses.replace(each, reward=reward) for each, reward in zip(drawn, self._reward(drawn).tolist())]
