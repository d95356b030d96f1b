"""The reasons to stop before the run's end, which all ranks must agree on."""

import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from anyshard.config.run import RunConfig
from anyshard.engine.ballot import Ballot
from anyshard.signals import handling_stop_signals


class Stopper:
    def __init__(self, config: RunConfig) -> None:
        self._config, self._started = config, time.monotonic()
        self.signalled_at = math.inf
        self.requested = False

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Turn the stop signals into a stop at the next step boundary."""
        try:
            with handling_stop_signals(lambda number: self.note_signal()):
                yield
        finally:
            self.signalled_at = math.inf

    def note_signal(self) -> None:
        self.signalled_at = min(self.signalled_at, time.monotonic())

    @property
    def questions(self) -> dict[str, Callable[[], object]]:
        """Each reason, with this rank's view of it."""
        minutes, switch = self._config.exit_duration_in_mins, self._config.kill_switch_path
        return {
            "signal": lambda: self.signalled_at < math.inf,
            "request": lambda: self.requested,
            "exit-duration": lambda: minutes is not None and time.monotonic() - self._started >= 60 * minutes,
            "kill-switch": lambda: switch and os.path.exists(switch),
        }

    def reason(self, iteration: int, ballot: Ballot) -> str | None:
        if reason := next(filter(ballot.carried, self.questions), None):
            self.requested = False
            return reason
        interval = self._config.exit_interval
        return "exit-interval" if interval and iteration % interval == 0 else None
