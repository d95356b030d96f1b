"""Learning from a user's own model and data."""

import functools
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any, cast

from torch.profiler import record_function

from anyshard.checkpoint.stored import Base
from anyshard.comm.group import Group
from anyshard.config.parallel import UNSPLIT
from anyshard.config.train import TrainConfig
from anyshard.engine.engine import Engine
from anyshard.own.batches import Batch
from anyshard.own.loader import Loader, Step
from anyshard.own.model import OwnModel, check_task_flags
from anyshard.own.stages import MeanLoss
from anyshard.own.task import Task
from anyshard.run.execution import Hardware
from anyshard.run.origin import Origin
from anyshard.run.plan import RunPlan
from anyshard.run.task_plan import plan_task, with_best_layout
from anyshard.training.companions import Companion
from anyshard.training.recipe import Figures, Recipe, Run
from anyshard.training.supervision import SUPERVISOR
from anyshard.training.trainer import Callback, Trainer


class TaskTrainer(Trainer):
    """A `Trainer` for a `Task`. Every rank makes one, from the same task."""

    def __init__(self, config: TrainConfig | Mapping[str, Any], task: Task, callbacks: Sequence[Callback] = ()) -> None:
        config = config if isinstance(config, TrainConfig) else TrainConfig.from_dict(config)
        check_task_flags(config, task)
        super().__init__(config, callbacks, recipe=TaskRecipe(task))


class TaskRecipe(Recipe):
    def __init__(self, task: Task) -> None:
        self._task = task
        self._model: OwnModel | None = None
        self._stream: Generator[tuple[Step, list[Batch]], None, None] | None = None

    def check(self, config: TrainConfig) -> None:
        """The script reads the data flags for itself, if at all."""

    def plan(self, config: TrainConfig, origin: Origin, hardware: Hardware, ranks: Group) -> RunPlan:
        # An elastic launcher chooses the layout itself.
        automatic = config.planner.auto_layout and SUPERVISOR.get(None) is None
        config = config.replace(**UNSPLIT) if automatic else config
        plan = ranks.together(lambda: plan_task(self._task, config, origin, hardware, self._model))
        self._model = cast(OwnModel, plan.model)
        if origin.progress is None:
            self._model.agree(ranks)
        return with_best_layout(plan, hardware, ranks) if automatic else plan

    def open(self, run: Run) -> tuple[Base | None, Mapping[str, Companion]]:
        assert self._model is not None
        self._objective = MeanLoss(self._model.anatomy)
        self._model.release()
        run.resources.callback(self._end_stream)
        return None, {}

    def step(self, run: Run, numbers: range) -> Figures:
        load = functools.partial(run.watchdog.run, "the task's dataset", lambda: self._batches(run, numbers))
        try:
            with record_function("anyshard.data"):
                batches = run.world.host.together(load, users_code=True)
        except BaseException:
            self._end_stream()
            raise
        return run.update(batches, self._objective, len(numbers))

    def evaluate(self, run: Run, samples: Any, numbers: Sequence[int]) -> dict[str, float]:
        loader, parts = _loader(run, samples, 0), run.plan.execution.rounds(numbers)
        return run.engine.evaluate(
            (run.load_round(functools.partial(loader.batches, p)) for p in parts), self._objective
        )

    def moved(self, run: Run, old: Engine) -> None:
        self._end_stream()

    def _batches(self, run: Run, numbers: range) -> list[Batch]:
        if self._stream:
            step, batches = next(self._stream)
            if step == (run.progress.iteration, numbers):
                return batches
        self._end_stream()
        loader = _loader(run, run.plan.data.train, run.progress.dropout_seed or 0)
        self._stream = loader.stream(_steps_from(run, run.progress.iteration, numbers), self._task.workers)
        return next(self._stream)[1]

    def _end_stream(self) -> None:
        if self._stream:
            self._stream.close()
        self._stream = None


def _loader(run: Run, examples: Any, seed: int) -> Loader:
    model, size = cast(OwnModel, run.plan.model), run.plan.execution.micro_batch_size
    return Loader(examples, run.engine.mesh, size, bool(model.mixes), seed, model.filler)


def _steps_from(run: Run, iteration: int, numbers: range) -> Iterator[Step]:
    while True:
        yield iteration, numbers
        iteration, numbers = iteration + 1, run.numbers_from(numbers.stop)
