"""Where the trainer's weights go, and what draws from them there."""

from contextlib import ExitStack
from typing import Protocol

import torch

from anyshard.comm.world import World
from anyshard.config.alignment import RlConfig
from anyshard.inference.generator import Generator
from anyshard.inference.session import Sampler
from anyshard.inference.sync import LiveModel, WeightSync
from anyshard.run.execution import device_memory
from anyshard.run.plan import RunPlan

_SHARE_FOR_COPIES = 0.25
"""Of the memory that is left beside the trainer and the first set of weights. The caches need the rest."""


class Samplers(Protocol):
    """Places for whole sets of weights, numbered from 0."""

    @property
    def slots(self) -> int:
        """How many there may be. The same on all ranks that draw."""

    @property
    def on_devices(self) -> bool:
        """Whether drawing takes the job's own devices."""

    def sampler(self, slot: int) -> Sampler:
        """The ranks that draw call this together, before the slot's first `sync` too."""

    def sync(self, slot: int) -> None:
        """Put the trainer's present weights there. All ranks of the job call this together, while it has no session."""

    def moved(self) -> None:
        """Let go of the trainer's old memory, after a change of its layout."""


class Syncs:
    """The weight syncs from one model to several, each planned when it is first run."""

    def __init__(self, source: LiveModel | None, job: World) -> None:
        """source: None on ranks that only draw."""
        self._source, self._job = source, job
        self._planned: dict[int, WeightSync] = {}

    def run(self, slot: int, target: LiveModel | None = None) -> None:
        if slot not in self._planned:
            self._planned[slot] = WeightSync(self._source, target, self._job)
        self._planned[slot].run()

    def forget(self) -> None:
        self._planned.clear()


class Generators:
    """anyshard's own generator, once for each set of weights in use. All but the first are made on demand."""

    on_devices = True

    def __init__(self, plan: RunPlan, config: RlConfig, world: World, syncs: Syncs, resources: ExitStack) -> None:
        """world: the ranks that draw."""
        self._plan, self._config, self._syncs, self._resources = plan, config, syncs, resources
        self._mesh = world.mesh(plan.model.layout(config.parallel_of("generator"), world.size))
        resources.callback(self._mesh.close)
        self._made: list[Generator] = []
        first = self.sampler(0)
        self.slots = min(config.rollout.rollout_lag + 1, config.placement.generator_copies or self._fit(first, world))

    def sampler(self, slot: int) -> Generator:
        plan, flags = self._plan, self._config.rollout
        if slot == len(self._made):
            # Their caches may have taken all the memory that there is.
            for generator in self._made:
                generator.release()
            generator = Generator(
                plan.architecture, self._mesh, plan.dtype, self._config.parallel_of("generator"),
                max_batch_size=flags.generator_batch_size, cache_gib=flags.generator_cache_gib,
            )  # fmt: skip
            generator.tokenizer = plan.tokenizer
            self._made.append(self._resources.enter_context(generator))
        return self._made[slot]

    def sync(self, slot: int) -> None:
        self._syncs.run(slot, self._made[slot])

    def moved(self) -> None:
        self._syncs.forget()

    def _fit(self, first: Generator, world: World) -> int:
        each = sum(held.tensor.nbytes for held in first.weights())
        trainer = 0 if self._config.placement.rollout_ranks else self._plan.execution.memory_bytes
        room = max(0, device_memory(world.device, world.sharers) - trainer - each)
        further = int(_SHARE_FOR_COPIES * room) // max(each, 1)
        return 1 + int(world.host.stack(torch.tensor([further])).min())
