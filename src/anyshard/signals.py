"""The signals that ask a job to save and stop."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)


def on_main_thread() -> bool:
    """Only there can a program handle signals."""
    return threading.current_thread() is threading.main_thread()


@contextlib.contextmanager
def handling_stop_signals(handle: Callable[[int], None]) -> Iterator[None]:
    """Hand the stop signals to `handle`. A second Ctrl-C aborts, and under `nohup` SIGHUP stays ignored."""
    seen: list[int] = []

    def note(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in seen:
            raise KeyboardInterrupt
        seen.append(number)
        handle(number)

    numbers = list(STOP_SIGNALS) if on_main_thread() else []
    if numbers and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        numbers.remove(signal.SIGHUP)
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)


def interruptible() -> contextlib.AbstractContextManager[None]:
    """Make every stop signal act as Ctrl-C does, so that a command removes its partial files as it ends."""

    def interrupt(number: int) -> None:
        raise KeyboardInterrupt

    return handling_stop_signals(interrupt)
