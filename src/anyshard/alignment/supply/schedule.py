"""Step n trains on what the weights that step n - K started with have drawn, whatever the timing."""

import contextlib
import functools
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

from anyshard.alignment.collected import Collected
from anyshard.alignment.supply.places import grace_seconds
from anyshard.alignment.supply.queue import VALIDATION, Drawn, RolloutQueue, on_all
from anyshard.alignment.supply.stored import FILE, Ahead, read_ahead, write_ahead
from anyshard.config.alignment import RlConfig
from anyshard.errors import StoppedError
from anyshard.terminal import warn
from anyshard.training.recipe import Attachments, Figures, Run


class Delivery(NamedTuple):
    collected: Collected
    lag: int
    seconds: Figures


class Supply:
    """All of the trainer's ranks make the same calls."""

    def __init__(self, run: Run, queue: RolloutQueue) -> None:
        config = cast(RlConfig, run.plan.config)
        self._run, self._queue, self._ranks = run, queue, run.world.host
        self._lag, self._grace = config.rollout.rollout_lag, grace_seconds(config)
        self._ahead, warnings = self._ranks.together(lambda: read_ahead(run.plan, dict(self._next_steps())))
        for warning in warnings:
            self._warn(warning)

    def for_step(self) -> Delivery:
        """Start the rollouts that the present weights are to draw, and wait for those of the next step."""
        step, started, syncing = self._run.progress.iteration + 1, time.perf_counter(), 0.0
        # They have been kept until now, since a step that fails is saved as not taken.
        self._ahead = {later: each for later, each in self._ahead.items() if later >= step and not each.raised}
        for later, numbers in self._next_steps():
            if later not in self._ahead and self._may_be_used(later):
                syncing += self._start(later, "train", numbers, later - 1, self._grace)
                self._ahead[later] = Ahead(numbers, step)
        ahead = self._ahead[step]
        if isinstance(outcome := self._await(step), Exception):
            ahead.raised = True
            raise outcome
        while self._queue.work_ahead():
            self._check_signal(self._grace)
        waited = time.perf_counter() - started - syncing
        seconds = {"sync_seconds": syncing, "generation_seconds": outcome.seconds, "wait_seconds": waited}
        return Delivery(outcome.collected, step - ahead.drawn_at, seconds)

    def for_validation(self, prompts: str, numbers: Sequence[int]) -> Collected:
        """The present weights draw these, whatever the lag."""
        self._check_signal(0)
        self._start(VALIDATION, prompts, numbers, self._run.progress.iteration, 0)
        try:
            while (drawn := self._queue.poll(VALIDATION)) is None:
                self._check_signal(0)
        except StoppedError:
            self._queue.drop(VALIDATION)
            raise
        return drawn.collected

    def while_training(self) -> contextlib.AbstractContextManager[None]:
        return self._queue.while_training()

    def moved(self) -> None:
        self._queue.moved()

    def attachments(self) -> Attachments:
        """Finish the rollouts whose weights a checkpoint will not have. No failure of theirs keeps it from saving."""
        iteration = self._run.progress.iteration
        needed = [step for step, each in self._ahead.items() if each.drawn_at <= iteration < step]
        # After a failure, the later ones are not worth a wait.
        cause = next(filter(None, map(self._failure_of, sorted(needed))), None)
        finished = {step: self._ahead[step] for step in needed if isinstance(self._ahead[step].outcome, Drawn)}
        unfinished = sorted(set(needed) - finished.keys())
        if unfinished:
            steps = f"step{'s' * (len(unfinished) > 1)} {', '.join(map(str, unfinished))}"
            # The error that ends the run is printed anyway.
            why = "" if self._ahead[unfinished[0]].raised else f" The cause: {cause}"
            self._warn(
                f"the checkpoint of step {iteration} lacks the rollouts of {steps}. A resume draws them from its own "
                f"weights, and so leaves the path of an undisturbed run.{why}"
            )
        if not (finished or unfinished):
            return {}
        return {FILE: functools.partial(write_ahead, self._run.plan, finished, unfinished)}

    def _next_steps(self) -> Iterator[tuple[int, range]]:
        """Yield the next step and the K after it, each with its prompts, but for those that are skipped."""
        run = self._run
        consumed, step = run.progress.consumed_samples, run.progress.iteration + 1
        for later in range(step, step + self._lag + 1):
            numbers = run.numbers_from(consumed)
            if later not in run.plan.config.run.iterations_to_skip:
                yield later, numbers
            consumed = numbers.stop

    def _may_be_used(self, step: int) -> bool:
        """A run that saves may be resumed with a higher --train-iters, and a script may step past the end."""
        plan = self._run.plan
        past_the_end = self._run.progress.iteration >= plan.last_iteration
        return step <= plan.last_iteration or past_the_end or bool(plan.config.checkpoint.save)

    def _start(self, key: int, prompts: str, numbers: Sequence[int], iteration: int, grace: float) -> float:
        """Return the seconds that the weights took."""
        while (slot := self._queue.reserve()) is None:
            self._check_signal(grace)
        started = time.perf_counter()
        self._queue.sync(slot)
        seconds = time.perf_counter() - started
        self._queue.begin(key, slot, prompts, numbers, iteration)
        return seconds

    def _await(self, step: int) -> Drawn | Exception:
        ahead = self._ahead[step]
        while ahead.outcome is None:
            try:
                ahead.outcome = self._queue.poll(step)
            except Exception as error:
                if not on_all(self._ranks, error):
                    raise
                ahead.outcome = error
            if ahead.outcome is None:
                self._check_signal(self._grace)
        return ahead.outcome

    def _failure_of(self, step: int) -> Exception | None:
        try:
            outcome = self._await(step)
        except StoppedError as error:
            return error
        return outcome if isinstance(outcome, Exception) else None

    def _check_signal(self, grace: float) -> None:
        late = time.monotonic() >= self._run.stopper.signalled_at + grace
        self._ranks.together(_stop_waiting if late else lambda: None)

    def _warn(self, message: str) -> None:
        if self._ranks.rank == 0:
            warn(message)


def _stop_waiting() -> None:
    raise StoppedError("a stop signal has cut the wait for rollouts short; see --rollout-grace-seconds.")
