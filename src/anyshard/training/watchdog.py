"""Interrupting the user's code when it hangs, or when it keeps a job from stopping."""

import math
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import TypeVar

from anyshard.errors import StoppedError, TrainingError
from anyshard.signals import on_main_thread

T = TypeVar("T")
_GRACE_SECONDS = 5.0
"""How long the code may go on after a stop signal."""
# The code stays on the main thread, and SIGALRM stays free, since answer checkers set alarms of their own.
_SIGNAL = signal.SIGVTALRM


class _Overdue(BaseException):
    """No `except Exception` in the user's code can swallow it."""


class Watchdog:
    def __init__(self, timeout_seconds: float, signalled_at: Callable[[], float], grace: float | None = None) -> None:
        """signalled_at: gives the monotonic time of the first stop signal, or infinity."""
        # The other ranks wait for the whole timeout, and must still be there to save.
        self.limit, self._signalled_at = max(0.8 * timeout_seconds, timeout_seconds - 30), signalled_at
        self._grace = grace

    def stops(self, started: float) -> bool:
        """Whether code that started at this monotonic time has held up a stop for too long."""
        return time.monotonic() > max(self._signalled_at(), started) + (
            _GRACE_SECONDS if self._grace is None else self._grace
        )

    def run(self, name: str, code: Callable[[], T], limited: bool = True) -> T:
        """Return `code()`. Unless `limited`, it may take any time until a stop signal comes."""
        if not on_main_thread():
            return code()
        started, done, main = time.monotonic(), threading.Event(), threading.get_ident()
        deadline = started + self.limit if limited else math.inf

        def overdue() -> bool:
            return not done.is_set() and (time.monotonic() > deadline or self.stops(started))

        def interrupt(number: int, frame: FrameType | None) -> None:
            if frame and overdue():
                raise _Overdue(f"{frame.f_code.co_name} ({frame.f_code.co_filename}, line {frame.f_lineno})")

        def watch() -> None:
            while not done.wait(0.25):
                if overdue():
                    signal.pthread_kill(main, _SIGNAL)

        previous = signal.signal(_SIGNAL, interrupt)
        # The thread catches code that waits. This timer catches code that computes and lets no thread run.
        signal.setitimer(signal.ITIMER_VIRTUAL, 1, 1)
        thread = threading.Thread(target=watch, name="anyshard-watchdog", daemon=True)
        thread.start()
        try:
            return code()
        except _Overdue as place:
            if self._signalled_at() < deadline:
                raise StoppedError(f"{name} was interrupted in {place}, after a stop signal.") from None
            raise TrainingError(
                f"{name} timed out after {self.limit:.0f} s, in {place}. "
                "If it is only slow, raise --distributed-timeout-minutes."
            ) from None
        finally:
            done.set()
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            thread.join()
            signal.signal(_SIGNAL, previous if callable(previous) else signal.SIG_IGN)
