"""The training loop, given a user's own model and data."""

import contextlib
import functools
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any

from anyshard.config.train import TrainConfig
from anyshard.own.batches import Batch
from anyshard.own.loader import Loader, Step
from anyshard.own.model import OwnModel
from anyshard.own.stages import MeanLoss
from anyshard.own.task import Task
from anyshard.training.engine import Engine
from anyshard.training.execution import REPLICAS_ONLY, Hardware
from anyshard.training.origin import Origin
from anyshard.training.plan import RunPlan
from anyshard.training.supervision import SUPERVISOR
from anyshard.training.task_plan import TaskPlan, check_task_flags, plan_task, with_best_layout
from anyshard.training.trainer import Callback, Trainer

_ROUNDS_PER_STAGE = 4


class TaskTrainer(Trainer):
    """A `Trainer` for a `Task`. Every rank makes one, from the same task."""

    _plan: TaskPlan

    def __init__(self, config: TrainConfig | Mapping[str, Any], task: Task, callbacks: Sequence[Callback] = ()) -> None:
        config = config if isinstance(config, TrainConfig) else TrainConfig.from_dict(config)
        check_task_flags(config)
        self._task = task
        self._model: OwnModel | None = None
        self._stream: Generator[tuple[Step, list[Batch]], None, None] | None = None
        self._streams_for: Engine | None = None
        super().__init__(config, callbacks)
        self._resources.callback(self._end_stream)
        self._plan.model.release()

    def _planner(self, config: TrainConfig, origin: Origin, hardware: Hardware, whole: bool) -> RunPlan:  # type: ignore[override]
        # An elastic launcher chooses the layout itself.
        automatic = config.planner.auto_layout and SUPERVISOR.get(None) is None
        config = config.replace(**REPLICAS_ONLY) if automatic else config
        plan = self._world.host.together(lambda: plan_task(self._task, config, origin, hardware, self._model))
        self._model = plan.model
        return with_best_layout(plan, hardware, self._world.host) if automatic else plan

    def _check_early(self, config: TrainConfig) -> None:
        """The script reads the data flags for itself, if at all."""

    def _announce(self, plan: RunPlan) -> None:
        assert self._model is not None
        if plan.origin.progress is None:
            self._model.agree(self._world.host)
        super()._announce(plan)

    def _load_others(self, plan: RunPlan, engine: Engine, resources: contextlib.ExitStack) -> None:
        assert self._model is not None
        self._objective = MeanLoss(self._model.anatomy)

    def _batches(self, numbers: range) -> list[Any]:
        def load() -> list[Any]:
            return self._watchdog.run("the task's dataset", lambda: self._next_batches(numbers))

        try:
            return self._world.host.together(load, users_code=True)
        except BaseException:
            self._end_stream()
            raise

    def _next_batches(self, numbers: range) -> list[Any]:
        if self._stream and self._streams_for is self._engine:
            step, batches = next(self._stream)
            if step == (self.iteration, numbers):
                return batches
        self._end_stream()
        loader = self._loader(self._plan.data.train, self._progress.dropout_seed or 0)
        self._stream = loader.stream(self._steps_from(self.iteration, numbers), self._task.workers)
        self._streams_for = self._engine
        return next(self._stream)[1]

    def _measure(self, samples: Any, numbers: Sequence[int]) -> dict[str, float]:
        loader, layout = self._loader(samples, 0), self._plan.execution.layout
        count = self._plan.execution.micro_batch_size * layout.dp * layout.pp * _ROUNDS_PER_STAGE
        parts = (numbers[start : start + count] for start in range(0, len(numbers), count))
        rounds = (self._between_rounds(functools.partial(loader.batches, part)) for part in parts)
        return self._engine.evaluate(rounds, self._objective)

    def _loader(self, examples: Any, seed: int) -> Loader:
        size, mixes = self._plan.execution.micro_batch_size, self._plan.model.anatomy.mixes
        return Loader(examples, self._engine.mesh, size, bool(mixes), seed)

    def _steps_from(self, iteration: int, numbers: range) -> Iterator[Step]:
        while True:
            yield iteration, numbers
            iteration, numbers = iteration + 1, self._next_numbers(numbers.stop)

    def _end_stream(self) -> None:
        if self._stream:
            self._stream.close()
        self._stream = None
