"""The user's reward functions. One rank calls each with all the completions, so the layout cannot matter to it."""

import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anyshard.alignment.final_number import FINAL_NUMBER, final_number_reward
from anyshard.alignment.rewards.arguments import Signature
from anyshard.alignment.rewards.values import FINITE, NonsenseError, Score, as_json, as_reward, read_scores
from anyshard.alignment.trajectory import Trajectory
from anyshard.alignment.user_threads import Call, UserThreads
from anyshard.config.alignment import RlConfig
from anyshard.errors import InputError, StoppedError, TrainingError
from anyshard.extension.user_code import describe_error, load_file, split_name, users_frames
from anyshard.training.watchdog import Watchdog


@dataclass(frozen=True)
class TrainerState:
    """The fields of TRL's `trainer_state` that do not depend on timing."""

    global_step: int
    """The steps before the one that these completions are for."""
    max_steps: int


class RewardFunction:
    def __init__(self, given: str, config: RlConfig, keys: Collection[str] | None) -> None:
        """keys: those of the records. Without them the function is only looked for, and cannot be called."""
        path, name = split_name(given)
        self.name, self.file = f"--reward-function {given}", Path(path).resolve()
        function: Any
        if given == FINAL_NUMBER:
            function = functools.partial(final_number_reward, key=config.data.target_key or "answer")
        elif not name:
            raise InputError(f"--reward-function is {given!r}; give FILE.py:NAME, or {FINAL_NUMBER}.")
        elif not callable(function := getattr(load_file("--reward-function", path), name, None)):
            raise InputError(f"{self.name}: the file has no function {name}; check the name.")
        self.function: Callable[..., Any] = function
        if keys is not None:
            self.signature = Signature(self.name, function, keys)

    def error(self, problem: str, frames: str = "") -> InputError:
        return InputError(f"{self.name} {problem}. Mend it and start again.{frames}")

    def raised(self, error: BaseException) -> InputError:
        return self.error(f"raised {describe_error(error, self.file)}", users_frames(error))


class RewardCall:
    """One call of a function. A plain one has ended when this is made, and an async one goes on in the background."""

    def __init__(
        self,
        reward: RewardFunction,
        drawn: Sequence[Trajectory],
        state: TrainerState,
        threads: UserThreads,
        watchdog: Watchdog,
    ) -> None:
        self._reward, self._texts, self._watchdog = reward, [each.text for each in drawn], watchdog
        self.metrics: list[tuple[str, float]] = []
        self._extras: dict[str, list[Any]] = {}
        of_call = {"trainer_state": state, "log_metric": self._log_metric, "log_extra": self._log_extra}
        by_position, by_name = reward.signature.arguments(drawn, of_call)

        def call() -> Any:
            try:
                return reward.function(*by_position, **by_name)
            except (Exception, SystemExit) as error:
                raise reward.raised(error) from None

        # Only on the main thread can an answer checker set an alarm, or a runaway regular expression be interrupted.
        self._result = watchdog.run(reward.name, call)
        self._call: Call | None = None
        if inspect.isawaitable(self._result):
            worker = threads.worker()
            self._call = worker.call(lambda: self._result)
            worker.retire()

    @property
    def ready(self) -> bool:
        if not (call := self._call):
            return True
        if call.started is None:
            return False
        return bool(call.finished or call.overdue(self._watchdog.limit) or self._watchdog.stops(call.started))

    def scores(self) -> list[Score]:
        try:
            scores = read_scores(self._awaited(self._call) if self._call else self._result, self._texts)
        except NonsenseError as error:
            raise self._reward.error(str(error)) from None
        for column, values in self._extras.items():
            for score, value in zip(scores, values):
                score.notes[column] = value
        return scores

    def cancel(self) -> None:
        if self._call:
            self._call.cancel()

    def _awaited(self, call: Call) -> Any:
        name, limit = self._reward.name, self._watchdog.limit
        if call.finished is None:
            if not call.overdue(limit):
                raise StoppedError(f"{name} was given up{call.place(self._reward.file)}, after a stop signal.")
            raise TrainingError(
                f"{name} timed out after {limit:.0f} s{call.place(self._reward.file)}. "
                "If it is only slow, raise --distributed-timeout-minutes."
            )
        if call.error:
            raise self._reward.raised(call.error)
        return call.value

    def _log_metric(self, name: str, value: float) -> None:
        if (number := as_reward(value)) is None:
            raise ValueError(f"log_metric got {value!r:.80} for {name!r}, not {FINITE}")
        self.metrics.append((str(name), number))

    def _log_extra(self, column: str, values: Sequence[Any]) -> None:
        if len(values) != len(self._texts):
            raise ValueError(f"log_extra got {len(values)} values of {column!r} for {len(self._texts)} completions")
        self._extras[str(column)] = [as_json(value) for value in values]
