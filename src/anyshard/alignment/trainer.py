"""The training loop, learning from its own completions."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

from anyshard.alignment.algorithm import load_algorithm
from anyshard.alignment.figures import describe, log_completions
from anyshard.alignment.learning import Learner
from anyshard.alignment.plan import PromptStream, plan_rl
from anyshard.alignment.supply import Supply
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
from anyshard.training.recipe import Figures, Recipe, Run
from anyshard.training.trainer import Callback, Trainer


class RlTrainer(Trainer):
    """One rank of `anyshard rl`. A step syncs the generator, draws and scores completions, and updates from them."""

    def __init__(self, config: RlConfig | Mapping[str, Any], callbacks: Sequence[Callback] = ()) -> None:
        config = config if isinstance(config, RlConfig) else RlConfig.from_dict(config)
        config.check()
        super().__init__(config, callbacks, recipe=Reinforcement())

    @property
    def config(self) -> RlConfig:
        return cast(RlConfig, super().config)


class Reinforcement(Recipe):
    def plan(self, config: TrainConfig, origin: Origin, hardware: Hardware, ranks: Group) -> RunPlan:
        return plan_rl(config, origin, hardware)

    def open(self, run: Run) -> tuple[Base | None, Mapping[str, Companion]]:
        plan = run.plan
        self._config = config = cast(RlConfig, plan.config)
        algorithm = load_algorithm(config)
        self._supply, self._learner = Supply(run, config, algorithm), Learner(run, config, algorithm)
        return base_for(plan, plan.origin.checkpoint, plan.architecture, run.world), self._learner.companions

    def moved(self, run: Run, old: Engine) -> None:
        self._learner.moved(run, old)
        self._supply.moved(run)

    def step(self, run: Run, numbers: range) -> Figures:
        drawn, seconds = self._supply.for_step(run, numbers)
        log_completions(run, self._config, drawn)
        return self._learner.learn(run, drawn, len(numbers)) | describe(drawn) | seconds

    def evaluate(self, run: Run, samples: Samples, numbers: Sequence[int]) -> dict[str, float]:
        """One completion for each held-out prompt. The loss is minus the reward, so that lower is better as ever."""
        metrics = describe(self._supply.for_validation(run, cast(PromptStream, samples), numbers))
        return {"loss": -metrics["reward"], **metrics}
