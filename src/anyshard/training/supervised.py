"""Learning from samples that are given: documents, pairs, chats, labels and preferences."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from torch.profiler import record_function

from anyshard.checkpoint.stored import Base
from anyshard.comm.group import Group
from anyshard.comm.world import World
from anyshard.config.train import TrainConfig
from anyshard.engine.engine import Engine
from anyshard.engine.loader import Prefetcher, micro_batches
from anyshard.engine.objective import Objective
from anyshard.objectives.causal import for_training, make_objective
from anyshard.objectives.preferences import Dpo, Orpo, PairwiseReward, SimPo
from anyshard.run.execution import Hardware
from anyshard.run.origin import Origin
from anyshard.run.plan import RunPlan, plan_run
from anyshard.training.companions import Companion, base_for, empty_model
from anyshard.training.recipe import Figures, Recipe, Run
from anyshard.training.reference import ROLE, Reference
from anyshard.training.relayout import moved


class Supervised(Recipe):
    _prefetcher: Prefetcher | None = None

    def plan(self, config: TrainConfig, origin: Origin, hardware: Hardware, ranks: Group) -> RunPlan:
        return plan_run(config, origin, hardware)

    def open(self, run: Run) -> tuple[Base | None, Mapping[str, Companion]]:
        self._objective, self._reference = start_objective(run.plan, run.engine, run.world, run.resources)
        self._minimised = for_training(self._objective, run.plan.architecture)
        run.resources.callback(self._stop_prefetching)
        base = base_for(run.plan, run.plan.origin.checkpoint, run.plan.architecture, run.world)
        return base, {ROLE: self._reference.companion} if self._reference else {}

    def step(self, run: Run, numbers: range) -> Figures:
        with record_function("anyshard.data"):
            batches = self.batches(run, numbers)
        return run.update(batches, self._minimised, len(numbers))

    def batches(self, run: Run, numbers: range) -> list[Any]:
        plan, iteration = run.plan, run.progress.iteration
        if self._prefetcher is None:
            assert plan.data.train is not None
            size, seed = plan.execution.micro_batch_size, run.progress.dropout_seed or 0
            run.engine.granule = granule = plan.execution.granule
            self._prefetcher = Prefetcher(plan.data.train, run.engine.mesh, size, seed, granule)
        then = run.numbers_from(numbers.stop) if iteration + 1 < plan.last_iteration else None
        load = functools.partial(self._prefetcher.get, numbers, iteration, then)
        if self._prefetcher.holds(numbers, iteration) and not run.ballot.carried("no next batch"):
            return load()
        return run.world.host.together(load, users_code=True)

    def evaluate(self, run: Run, samples: Any, numbers: Sequence[int]) -> dict[str, float]:
        return evaluate_set(run.plan, run.engine, self._objective, samples, numbers, run.load_round)

    def moved(self, run: Run, old: Engine) -> None:
        """DPO's reference must keep the policy's layout."""
        self._stop_prefetching()
        if self._reference and self._reference.engine is old:
            self._reference.move_to(run.engine)
        elif self._reference:
            before, architecture = self._reference.engine, self._reference.companion.architecture
            empty = empty_model(run.plan, architecture, run.plan.config.parallel, run.world, run.resources)
            self._reference.move_to(moved(before, empty, run.world))
            before.close()

    def lacks_next_batch(self) -> bool:
        return self._prefetcher is not None and self._prefetcher.failed()

    def _stop_prefetching(self) -> None:
        if self._prefetcher:
            self._prefetcher.close()
        self._prefetcher = None


def start_objective(
    plan: RunPlan, engine: Engine, world: World, resources: ExitStack
) -> tuple[Objective, Reference | None]:
    """Return the run's objective, of any kind, and the reference model if it has one."""
    name, flags = plan.data.objective, plan.config.preference
    flags.check_used(("dpo_", "reference_") if name == "dpo" else (f"{name}_",), f"--objective {name}")
    if name in ("orpo", "simpo"):
        return (Orpo if name == "orpo" else SimPo)(flags), None
    if name == "reward":
        return PairwiseReward(dataclasses.replace(plan.source, assets=plan.assets)), None
    if name == "dpo":
        reference = Reference(plan, engine, world, resources)
        return Dpo(reference.forward, flags), reference
    return make_objective(name, plan.architecture), None


def evaluate_set(
    plan: RunPlan,
    engine: Engine,
    objective: Objective,
    samples: Any,
    numbers: Sequence[int],
    loading: Callable[[Callable[[], Any]], Any],
) -> dict[str, float]:
    """Count each numbered sample once, however unevenly they fall on the DP ranks. `loading` runs each round's load."""
    load = functools.partial(micro_batches, samples, mesh=engine.mesh, size=plan.execution.micro_batch_size)
    return engine.evaluate(
        (loading(functools.partial(load, part)) for part in plan.execution.rounds(numbers)), objective
    )
