"""What a step and a validation of reinforcement learning do."""

from collections.abc import Mapping, Sequence
from typing import cast

from anyshard.alignment.algorithm import load_algorithm
from anyshard.alignment.figures import describe, log_completions
from anyshard.alignment.learning import Learner
from anyshard.alignment.plan import PromptStream
from anyshard.alignment.server.checks import check_server
from anyshard.alignment.supply.places import queue_among_trainers
from anyshard.alignment.supply.planning import plan_placed
from anyshard.alignment.supply.remote import RemoteQueue
from anyshard.alignment.supply.schedule import Supply
from anyshard.checkpoint.huggingface.write import wrapper_prefix
from anyshard.checkpoint.stored import Base
from anyshard.comm.group import Group
from anyshard.config.alignment import RlConfig
from anyshard.config.train import TrainConfig
from anyshard.data.sample import Samples
from anyshard.engine.engine import Engine
from anyshard.run.execution import Hardware
from anyshard.run.origin import Origin
from anyshard.run.plan import RunPlan
from anyshard.training.companions import Companion, base_for
from anyshard.training.live import TrainedModel
from anyshard.training.recipe import Attachments, Figures, Recipe, Run


class Reinforcement(Recipe):
    def __init__(self) -> None:
        self.remote: RemoteQueue | None = None
        """With --rollout-ranks."""

    def plan(self, config: TrainConfig, origin: Origin, hardware: Hardware, ranks: Group) -> RunPlan:
        self._hardware = hardware
        plan = plan_placed(config, origin, hardware)
        if ranks.rank == 0:
            check_server(plan, hardware)
        return plan

    def open(self, run: Run) -> tuple[Base | None, Mapping[str, Companion]]:
        plan = run.plan
        self._config = config = cast(RlConfig, plan.config)
        source = TrainedModel(lambda: run.engine, run.world, plan.tokenizer, wrapper_prefix(plan.source))
        if self.remote:
            self.remote.open(plan, self._hardware, source)
        self._supply = Supply(run, self.remote or queue_among_trainers(run, config, source))
        self._learner = Learner(run, config, load_algorithm(config))
        return base_for(plan, plan.origin.checkpoint, plan.architecture, run.world), self._learner.companions

    def moved(self, run: Run, old: Engine) -> None:
        self._learner.moved(run, old)
        self._supply.moved()

    def step(self, run: Run, numbers: range) -> Figures:
        collected, lag, seconds = self._supply.for_step()
        drawn = collected.trajectories
        log_completions(run, self._config, drawn)
        with self._supply.while_training():
            learned = self._learner.learn(run, drawn, len(numbers), lag)
        return learned | describe(drawn) | dict(collected.figures) | seconds

    def evaluate(self, run: Run, samples: Samples, numbers: Sequence[int]) -> dict[str, float]:
        """One rollout for each held-out prompt."""
        collected = self._supply.for_validation(cast(PromptStream, samples).name, numbers)
        return self._learner.evaluate(run, collected.trajectories)

    def attachments(self, run: Run) -> Attachments:
        return self._supply.attachments()
