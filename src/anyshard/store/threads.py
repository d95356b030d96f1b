"""Making requests side by side, since each takes tens of milliseconds however little it carries."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import TypeVar

from anyshard.store.paths import AnyPath
from anyshard.store.url import Url

T = TypeVar("T")
R = TypeVar("R")
_THREADS = 8


def side_by_side(request: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Yield the results in order, with few of them in memory at a time."""
    threads, ahead = ThreadPoolExecutor(_THREADS, "anyshard-store"), deque[Future[R]]()
    failed = threading.Event()

    def unless_failed(item: T) -> R:
        # Or the next request would wait out the same outage all over again.
        if failed.is_set():
            raise CancelledError
        try:
            return request(item)
        except Exception:
            failed.set()
            raise

    try:
        for item in items:
            if len(ahead) == 2 * _THREADS:
                yield ahead.popleft().result()
            ahead.append(threads.submit(unless_failed, item))
        while ahead:
            yield ahead.popleft().result()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def for_each(place: AnyPath, action: Callable[[T], object], items: Iterable[T]) -> None:
    """Call `action` with each item: side by side if `place` is in a store, and else in turn."""
    items = list(items)
    for _ in side_by_side(action, items) if isinstance(place, Url) and len(items) > 1 else map(action, items):
        pass
