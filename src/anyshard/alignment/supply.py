"""Where and when a run's trajectories are drawn, and from which weights."""

import functools
import time
from collections.abc import Sequence
from typing import cast

from anyshard.alignment.algorithm import Algorithm
from anyshard.alignment.collecting import Collector
from anyshard.alignment.drawing import Drawer
from anyshard.alignment.plan import PromptStream
from anyshard.alignment.rewards import FunctionReward, ModelReward, Reward
from anyshard.alignment.trajectory import Trajectory
from anyshard.config.alignment import RlConfig
from anyshard.inference.generator import Generator
from anyshard.inference.sync import WeightSync
from anyshard.training.recipe import Figures, Run

_PROMPTS_PER_ROUND = 64


class Supply:
    """The generator runs on the trainer's ranks, and takes turns with it."""

    def __init__(self, run: Run, config: RlConfig, algorithm: Algorithm) -> None:
        plan, world, resources = run.plan, run.world, run.resources
        reward: Reward = (
            ModelReward(plan, config, world, resources)
            if config.rl.reward_model
            else FunctionReward(config, world.host, run.watchdog)
        )
        parallel, flags = config.parallel_of("generator"), config.rollout
        mesh = world.mesh(plan.model.layout(parallel, world.size))
        resources.callback(mesh.close)
        size, gib = flags.generator_batch_size, flags.generator_cache_gib
        self._generator = Generator(plan.architecture, mesh, plan.dtype, parallel, max_batch_size=size, cache_gib=gib)
        self._sync = WeightSync(run.engine, self._generator, world)
        assert plan.tokenizer is not None
        drawer = Drawer(self._generator, plan.tokenizer, flags, run.progress.seed)
        self._collector = Collector(config, algorithm, drawer, reward)
        self._round_size = max(_PROMPTS_PER_ROUND, size * world.size)

    def moved(self, run: Run) -> None:
        self._sync = WeightSync(run.engine, self._generator, run.world)

    def for_step(self, run: Run, numbers: range) -> tuple[list[Trajectory], Figures]:
        """Return the trajectories of the step that trains on the numbered prompts, and how long they took."""
        started = time.perf_counter()
        self._sync.run()
        synced = time.perf_counter()
        drawn = self._collector.for_training(cast(PromptStream, run.plan.data.train), numbers)
        return drawn, {"sync_seconds": synced - started, "generation_seconds": time.perf_counter() - synced}

    def for_validation(self, run: Run, prompts: PromptStream, numbers: Sequence[int]) -> list[Trajectory]:
        self._sync.run()
        parts = (numbers[start : start + self._round_size] for start in range(0, len(numbers), self._round_size))
        return self._collector.for_validation(prompts, (run.load_round(functools.partial(list, p)) for p in parts))
