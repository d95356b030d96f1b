"""Running users' code beside the main thread, which asks for its answers and never waits for one."""

import asyncio
import concurrent.futures
import inspect
import queue
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

_SECONDS_TO_CLEAN_UP = 5.0


class Call:
    """One call of a plain or an async function. Its clock runs only while that does."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self.value: Any = None
        self.error: BaseException | None = None
        self.started: float | None = None
        self.finished: float | None = None
        self._function, self._thread, self._cancelled = function, 0, False
        self._awaited: Any = None
        self._future: concurrent.futures.Future[None] | None = None

    def overdue(self, limit: float) -> bool:
        """An answer that came late counts too, so that it does not matter when the question is asked."""
        return self.started is not None and (self.finished or time.monotonic()) - self.started > limit

    def cancel(self) -> None:
        """Plain code that has started cannot be stopped, and is left to its thread."""
        self._cancelled = True
        if self._future:
            self._future.cancel()

    def place(self, file: Path) -> str:
        """Return where in the user's file the call is now, as words that follow a comma; or nothing."""
        frames, awaited = [], self._awaited
        while frame := getattr(awaited, "cr_frame", None):
            frames.append((frame, frame.f_lineno))
            awaited = awaited.cr_await
        if self._awaited is None and self.finished is None and (top := sys._current_frames().get(self._thread)):
            frames = list(traceback.walk_stack(top))[::-1]
        own = [(frame.f_code.co_name, line) for frame, line in frames if Path(frame.f_code.co_filename) == file]
        return f", in {own[-1][0]} (line {own[-1][1]})" if own else ""

    def run(self, loop: asyncio.AbstractEventLoop) -> None:
        if self._cancelled:
            return
        self._thread, self.started = threading.get_ident(), time.monotonic()
        try:
            self.value = self._function()
            if inspect.isawaitable(self.value):
                self._awaited = self.value
                self._future = asyncio.run_coroutine_threadsafe(self._await(self.value), loop)
                if self._cancelled:
                    self._future.cancel()
                self._future.result()
        except BaseException as error:
            self.error = error
        self.finished = time.monotonic()

    async def _await(self, awaitable: Awaitable[Any]) -> None:
        try:
            self.value = await awaitable
        except BaseException as error:
            # A SystemExit that got any further would end the loop for all calls.
            self.error = error


class Worker:
    """A thread that makes calls in order. An object may keep what belongs to one thread, such as a database handle."""

    def __init__(self, loop: asyncio.AbstractEventLoop, answered: threading.Event) -> None:
        self._loop, self._answered = loop, answered
        self._calls: queue.SimpleQueue[Call | None] = queue.SimpleQueue()
        # A daemon, so that code which hangs cannot keep the process from ending.
        threading.Thread(target=self._serve, name="anyshard-user-code", daemon=True).start()

    def call(self, function: Callable[[], Any]) -> Call:
        call = Call(function)
        self._calls.put(call)
        return call

    def retire(self) -> None:
        """End the thread after the calls that it has."""
        self._calls.put(None)

    def _serve(self) -> None:
        while call := self._calls.get():
            call.run(self._loop)
            self._answered.set()


class UserThreads:
    """All async code shares one event loop, as the clients that it keeps between calls require."""

    def __init__(self) -> None:
        self._answered = threading.Event()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._cleaning: list[Call] = []

    def worker(self) -> Worker:
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            # The default has a few threads only, in whose queue hundreds of calls of `asyncio.to_thread` would wait.
            self._loop.set_default_executor(_ThreadPerCall())
            threading.Thread(target=_run_loop, args=(self._loop,), name="anyshard-user-loop", daemon=True).start()
        return Worker(self._loop, self._answered)

    def wait(self, seconds: float) -> None:
        """Sleep until a call has ended since the last wait, at most that long."""
        self._answered.wait(seconds)
        self._answered.clear()

    def finish_before_closing(self, call: Call) -> None:
        self._cleaning = [each for each in self._cleaning if each.finished is None] + [call]

    def close(self) -> None:
        deadline = time.monotonic() + _SECONDS_TO_CLEAN_UP
        while any(call.finished is None for call in self._cleaning) and time.monotonic() < deadline:
            self.wait(0.05)
        if self._loop:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._loop = None


class _ThreadPerCall(concurrent.futures.ThreadPoolExecutor):
    """Its threads are daemons, whereas Python waits at its exit for those of a pool."""

    def submit(self, function: Any, /, *args: Any, **kwargs: Any) -> concurrent.futures.Future[Any]:
        future: concurrent.futures.Future[Any] = concurrent.futures.Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(*args, **kwargs))
                except BaseException as error:
                    future.set_exception(error)

        threading.Thread(target=run, name="anyshard-user-code", daemon=True).start()
        return future


def _run_loop(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    if tasks := asyncio.all_tasks(loop):
        for task in tasks:
            task.cancel()
        loop.run_until_complete(asyncio.wait(tasks, timeout=_SECONDS_TO_CLEAN_UP))
    loop.close()
