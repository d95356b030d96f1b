"""Learning from samples that are given: documents, pairs, chats, labels and preferences."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from torch.profiler import record_function

from anyshard.checkpoint.stored import Base
from anyshard.comm.group import Group
from anyshard.comm.mesh import Mesh
from anyshard.comm.world import World
from anyshard.config.train import TrainConfig
from anyshard.data.microbatch import MicroBatch
from anyshard.data.samples.verdicts import Mismatched
from anyshard.engine.engine import Engine
from anyshard.engine.loader import Prefetcher, micro_batches
from anyshard.engine.objective import Objective
from anyshard.objectives.causal import for_training, make_objective
from anyshard.objectives.distillation import Distillation
from anyshard.objectives.kto import Kto
from anyshard.objectives.preferences import Dpo, Orpo, PairwiseReward, SimPo
from anyshard.run.execution import Hardware
from anyshard.run.origin import Origin
from anyshard.run.plan import RunPlan, plan_run
from anyshard.run.teacher import ROLE as TEACHER
from anyshard.training.companions import Companion, base_for, empty_model
from anyshard.training.recipe import Figures, Recipe, Run
from anyshard.training.reference import ROLE, Reference
from anyshard.training.relayout import moved
from anyshard.training.sources import by_source, with_sources
from anyshard.training.teacher import Teacher

Loading = Callable[[Callable[[], list[MicroBatch]]], list[MicroBatch]]
"""Runs a load on every rank, so that all learn of one's failure."""


class Supervised(Recipe):
    _prefetcher: Prefetcher | None = None

    def plan(self, config: TrainConfig, origin: Origin, hardware: Hardware, ranks: Group) -> RunPlan:
        return plan_run(config, origin, hardware)

    def open(self, run: Run) -> tuple[Base | None, Mapping[str, Companion]]:
        self._objective, frozen = start_objective(run.plan, run.engine, run.world, run.resources)
        self._reference = frozen if isinstance(frozen, Reference) else None
        self._teacher = frozen if isinstance(frozen, Teacher) else None
        self._minimised = for_training(self._objective, run.plan.architecture)
        run.resources.callback(self._stop_prefetching)
        base = base_for(run.plan, run.plan.origin.checkpoint, run.plan.architecture, run.world)
        if self._teacher:
            return base, {TEACHER: self._teacher.companion}
        return base, {ROLE: self._reference.companion} if self._reference else {}

    def step(self, run: Run, numbers: range) -> Figures:
        with record_function("anyshard.data"):
            batches = self.batches(run, numbers)
        plan, loading = run.plan, functools.partial(run.world.host.together, users_code=True)
        _survey(plan, run.engine, self._objective, plan.data.train, numbers, loading)
        batches = _annotated(plan, self._objective, batches, plan.data.train, numbers, loading)
        return by_source(run.update(batches, with_sources(self._minimised, plan, plan.data.train), len(numbers)))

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
        """A reference model must keep the policy's layout."""
        self._stop_prefetching()
        if self._teacher:
            self._teacher.follow(run.engine)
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
) -> tuple[Objective, Reference | Teacher | None]:
    """Return the run's objective, of any kind, and the frozen model that it consults, if it has one."""
    name, flags = plan.data.objective, plan.config.preference
    if name in ("orpo", "simpo"):
        return (Orpo if name == "orpo" else SimPo)(flags), None
    if name == "reward":
        return PairwiseReward(dataclasses.replace(plan.source, assets=plan.assets)), None
    if name in ("dpo", "kto"):
        reference = Reference(plan, engine, world, resources)
        return (Dpo if name == "dpo" else Kto)(reference.forward, flags), reference
    if name == "distill":
        teacher = Teacher(plan, engine, world, resources)
        return Distillation(teacher, plan.config.distillation), teacher
    return make_objective(name, plan.architecture), None


def evaluate_set(
    plan: RunPlan, engine: Engine, objective: Objective, samples: Any, numbers: Sequence[int], loading: Loading
) -> dict[str, float]:
    """Count each numbered sample once, however unevenly they fall on the DP ranks. `loading` runs each round's load."""

    def load(part: Sequence[int]) -> list[MicroBatch]:
        batches = _dealt(plan, samples, part, loading, engine.mesh)
        return _annotated(plan, objective, batches, samples, part, loading)

    _survey(plan, engine, objective, samples, numbers, loading)
    rounds = map(load, plan.execution.rounds(numbers))
    return by_source(engine.evaluate(rounds, with_sources(objective, plan, samples)))


def _dealt(plan: RunPlan, samples: Any, numbers: Sequence[int], loading: Loading, mesh: Mesh) -> list[MicroBatch]:
    return loading(functools.partial(micro_batches, samples, numbers, mesh, plan.execution.micro_batch_size))


def _survey(
    plan: RunPlan, engine: Engine, objective: Objective, samples: Any, numbers: Sequence[int], loading: Loading
) -> None:
    """KTO's baseline is that of all the numbered samples, however they are cut into rounds and micro-batches."""
    if isinstance(objective, Kto):
        swapped, places = Mismatched(samples, numbers), range(len(numbers))
        objective.survey(lambda measure: evaluate_set(plan, engine, measure, swapped, places, loading))


def _annotated(
    plan: RunPlan,
    objective: Objective,
    batches: list[MicroBatch],
    samples: Any,
    numbers: Sequence[int],
    loading: Loading,
) -> list[MicroBatch]:
    """Return this rank's micro-batches of the numbered samples, with what a teacher adds to them."""
    if not isinstance(objective, Distillation):
        return batches
    with record_function("anyshard.teacher"):
        return objective.teacher.annotate(batches, functools.partial(_dealt, plan, samples, numbers, loading))
