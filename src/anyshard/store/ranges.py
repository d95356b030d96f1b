"""Reading many byte ranges from a store: neighbours in one request, and requests side by side."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from anyshard.store.url import Url

T = TypeVar("T")
R = TypeVar("R")
REQUEST_BYTES = 8 << 20
_GAP_BYTES = 1 << 16
"""A gap up to this size costs less to read than to skip."""
_REQUESTS_IN_FLIGHT = 16


class Range(NamedTuple):
    url: Url
    start: int
    stop: int
    take: Callable[[memoryview | None], object]
    """Gets the bytes: fewer if the object ends before, and None if it is missing."""


def read_ranges(ranges: Iterable[Range]) -> None:
    """Each `take` runs in the caller's thread."""

    def read(request: list[Range]) -> memoryview | None:
        first = request[0]
        try:
            return memoryview(bytearray(first.url.read_range(first.start, max(r.stop for r in request) - first.start)))
        except FileNotFoundError:
            return None

    requests = list(_coalesced(ranges))
    for request, content in zip(requests, side_by_side(read, requests)):
        for wanted in request:
            start = wanted.start - request[0].start
            wanted.take(None if content is None else content[start : start + wanted.stop - wanted.start])


def read_in_blocks(url: Url, start: int, stop: int) -> Iterator[bytes]:
    """Yield a long range in order."""
    starts = range(start, stop, REQUEST_BYTES)
    return side_by_side(lambda first: url.read_range(first, min(REQUEST_BYTES, stop - first)), starts)


def side_by_side(request: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Yield the results in order, with few of them in memory at a time."""
    threads, ahead = ThreadPoolExecutor(_REQUESTS_IN_FLIGHT, "anyshard-store"), deque[Future[R]]()
    try:
        for item in items:
            if len(ahead) == _REQUESTS_IN_FLIGHT:
                yield ahead.popleft().result()
            ahead.append(threads.submit(request, item))
        while ahead:
            yield ahead.popleft().result()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def _coalesced(ranges: Iterable[Range]) -> Iterator[list[Range]]:
    request: list[Range] = []
    end = 0
    for wanted in sorted(ranges, key=lambda wanted: (wanted.url, wanted.start, -wanted.stop)):
        joins = bool(request) and wanted.url == request[0].url and wanted.start <= end + _GAP_BYTES
        if not (joins and wanted.stop <= max(end, request[0].start + REQUEST_BYTES)):
            if request:
                yield request
            request, end = [], 0
        request.append(wanted)
        end = max(end, wanted.stop)
    if request:
        yield request
