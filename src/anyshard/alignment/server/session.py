"""Requests in flight at a server. Threads of the first rank wait for them, so they go on while the job trains."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from anyshard.alignment.news import from_first
from anyshard.alignment.server.client import Client, Exchange, ServerFailure
from anyshard.alignment.server.completions import PATH, body_of
from anyshard.comm.group import Group
from anyshard.inference.requests import Completion, Request, Sampling

Reader = Callable[[Any, dict[str, Any]], Completion]
"""From an answer and the body of its request."""
_WAIT_SECONDS = 0.02
_PAUSES = (0.1, 0.5)
"""Before each further try. A request has its seed, so sending it again changes nothing."""


class ServerSession:
    def __init__(self, client: Client, ranks: Group, sampling: Sampling, read: Reader, most_open: int) -> None:
        self._ranks, self._sampling = ranks, sampling
        self._flight = _Flight(client, read, most_open) if ranks.rank == 0 else None
        self._tickets = 0
        self._pending: set[int] = set()

    @property
    def pending(self) -> int:
        return len(self._pending)

    def submit(self, request: Request) -> int:
        ticket, self._tickets = self._tickets, self._tickets + 1
        self._pending.add(ticket)
        if self._flight:
            self._flight.add(ticket, body_of(request, self._sampling))
        return ticket

    def advance(self) -> dict[int, Completion]:
        flight = self._flight
        told = from_first(self._ranks, bool(flight and flight.has_news()), lambda: flight and flight.take())
        finished = {ticket: Completion(*fields) for ticket, *fields in told or () if ticket in self._pending}
        self._pending -= finished.keys()
        return finished

    def cancel(self, ticket: int) -> None:
        self._pending.discard(ticket)
        if self._flight:
            self._flight.cancel(ticket)

    def release(self) -> None:
        """The cache is the server's."""

    def close(self) -> None:
        """This involves no other rank."""
        self._pending.clear()
        if self._flight:
            self._flight.close()


class _Flight:
    """At most `most_open` requests are at the server, each with a thread. The clock of the others has not started."""

    def __init__(self, client: Client, read: Reader, most_open: int) -> None:
        self._client, self._read, self._most_open = client, read, most_open
        self._changed, self._closed = threading.Condition(), threading.Event()
        self._queued: deque[int] = deque()
        self._bodies: dict[int, dict[str, Any]] = {}
        """Of the requests that are still wanted."""
        self._open: dict[int, Exchange] = {}
        self._finished: list[tuple[int, list[int], list[float], str]] = []
        self._failure: Exception | None = None
        self._threads = 0

    def add(self, ticket: int, body: dict[str, Any]) -> None:
        with self._changed:
            self._bodies[ticket] = body
            self._queued.append(ticket)
            if self._threads < self._most_open:
                self._threads += 1
                threading.Thread(target=self._work, name="anyshard-server", daemon=True).start()

    def has_news(self) -> bool:
        """Wait for a moment if there is none."""
        with self._changed:
            if late := next((exchange for exchange in self._open.values() if exchange.overdue), None):
                self._fail(late.too_slow())
            return self._changed.wait_for(lambda: bool(self._finished or self._failure), _WAIT_SECONDS)

    def take(self) -> list[tuple[int, list[int], list[float], str]]:
        with self._changed:
            if self._failure:
                raise self._client.error(self._failure) if isinstance(self._failure, ServerFailure) else self._failure
            finished, self._finished = self._finished, []
            return finished

    def cancel(self, ticket: int) -> None:
        with self._changed:
            self._bodies.pop(ticket, None)
            if exchange := self._open.pop(ticket, None):
                exchange.abandon()

    def close(self) -> None:
        with self._changed:
            self._closed.set()
            for ticket in list(self._bodies):
                self.cancel(ticket)

    def _fail(self, error: Exception) -> None:
        self._failure = self._failure or error
        self.close()

    def _work(self) -> None:
        while (ticket := self._next_ticket()) is not None:
            try:
                outcome = self._draw(ticket)
            except Exception as error:
                outcome = error
            with self._changed:
                self._open.pop(ticket, None)
                if self._bodies.pop(ticket, None) is None:
                    continue
                if isinstance(outcome, Exception):
                    self._fail(outcome)
                elif outcome:
                    self._finished.append((ticket, outcome.tokens, outcome.log_probs, outcome.finished_by))
                self._changed.notify()

    def _next_ticket(self) -> int | None:
        with self._changed:
            if self._queued and not self._closed.is_set():
                return self._queued.popleft()
            self._threads -= 1
            return None

    def _draw(self, ticket: int) -> Completion | Exception | None:
        """Return None if the request has been cancelled."""
        failure = None
        for pause in (0, *_PAUSES):
            self._closed.wait(pause)
            with self._changed:
                if (body := self._bodies.get(ticket)) is None:
                    return None
                exchange = self._open[ticket] = self._client.prepare("POST", PATH, body)
            try:
                return self._read(exchange.run(), body)
            except ServerFailure as error:
                if not error.passing:
                    return error
                failure = error
        return failure
