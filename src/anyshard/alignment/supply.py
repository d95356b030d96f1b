"""Where and when a run's trajectories are drawn, and from which weights."""

import contextlib
import time
from collections.abc import Sequence
from typing import cast

from anyshard.alignment.algorithm import Algorithm
from anyshard.alignment.collecting import Collection, Collector
from anyshard.alignment.plan import PromptStream
from anyshard.alignment.trajectory import Trajectory
from anyshard.config.alignment import RlConfig
from anyshard.inference.generator import Generator
from anyshard.inference.sync import WeightSync
from anyshard.training.recipe import Figures, Run

_PAUSE_SECONDS = 0.1


class Supply:
    """The generator runs on the trainer's ranks, and takes turns with it."""

    def __init__(self, run: Run, config: RlConfig, algorithm: Algorithm) -> None:
        plan, world, resources = run.plan, run.world, run.resources
        self._collector = Collector(plan, config, algorithm, world, resources, run.watchdog)
        parallel, flags = config.parallel_of("generator"), config.rollout
        mesh = world.mesh(plan.model.layout(parallel, world.size))
        resources.callback(mesh.close)
        size, gib = flags.generator_batch_size, flags.generator_cache_gib
        self._generator = Generator(plan.architecture, mesh, plan.dtype, parallel, max_batch_size=size, cache_gib=gib)
        self._sync = WeightSync(run.engine, self._generator, world)
        self._generator.tokenizer = plan.tokenizer

    def moved(self, run: Run) -> None:
        self._sync = WeightSync(run.engine, self._generator, run.world)

    def for_step(self, run: Run, numbers: range) -> tuple[list[Trajectory], Figures]:
        """Return the trajectories of the step that trains on the numbered prompts, and how long they took."""
        started = time.perf_counter()
        self._sync.run()
        synced = time.perf_counter()
        prompts = cast(PromptStream, run.plan.data.train)
        collection = self._collector.start(self._generator, prompts, numbers, run.progress.iteration)
        while not collection.done:
            self._advance(collection)
        collected = collection.result()
        seconds = {"sync_seconds": synced - started, "generation_seconds": time.perf_counter() - synced}
        return list(collected.trajectories), {**collected.figures, **seconds}

    def for_validation(self, run: Run, prompts: PromptStream, numbers: Sequence[int]) -> list[Trajectory]:
        self._sync.run()
        collection = self._collector.start_validation(self._generator, prompts, numbers, run.progress.iteration)
        with contextlib.closing(collection):
            while not collection.done:
                run.load_round(lambda: None)
                self._advance(collection)
        return list(collection.result().trajectories)

    def _advance(self, collection: Collection) -> None:
        if not collection.advance():
            self._collector.wait(_PAUSE_SECONDS)
