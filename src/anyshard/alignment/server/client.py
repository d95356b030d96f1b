"""JSON over HTTP to one server. Every request has a time limit, and every failure is one sentence."""

import contextlib
import http.client
import json
import math
import os
import socket
import threading
import time
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from anyshard.config.placement import PlacementConfig
from anyshard.errors import StoppedError, TrainingError
from anyshard.training.watchdog import Watchdog

NEEDED = "vLLM 0.36 or later, started with VLLM_SERVER_DEV_MODE=1"
_LOOK_UP_SECONDS = 0.05


class ServerFailure(Exception):
    """What the server did, as words that follow its name. `Client.error` makes a message of it."""

    def __init__(self, words: str, status: int | None = None, passing: bool = False) -> None:
        """status: of a refusal. passing: the same request may well succeed in a moment."""
        super().__init__(words)
        self.status, self.passing = status, passing


class Client:
    def __init__(self, flags: PlacementConfig, watchdog: Watchdog) -> None:
        assert flags.rollout_server is not None
        self.url, self.timeout = flags.rollout_server, flags.rollout_server_timeout
        self._watchdog, self._parts = watchdog, urlsplit(self.url)
        self._headers = {"Content-Type": "application/json", "Connection": "close"}
        if key := os.environ.get("VLLM_API_KEY", "").strip():
            self._headers["Authorization"] = f"Bearer {key}"

    def error(self, words: object) -> TrainingError:
        return TrainingError(f"--rollout-server {self.url} {words}")

    def prepare(self, method: str, path: str, body: Any = None) -> "Exchange":
        """A connection serves one request, so that none is found closed by the server's idle timer."""
        parts = self._parts
        kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        connection = kind(parts.netloc, timeout=self.timeout)
        return Exchange(connection, method, parts.path.rstrip("/") + path, body, self._headers, self.timeout)

    def call(
        self,
        method: str,
        path: str,
        body: Any = None,
        beside: Callable[[], object] | None = None,
        most_seconds: float = math.inf,
    ) -> Any:
        """Return the answer, or raise ServerFailure. The job's other ranks may be waiting for this one.

        beside: this side's half of what the server does before it answers. It gets a thread, and may never return.
        """
        exchange, started = self.prepare(method, path, body), time.monotonic()
        jobs = [_Job(exchange.run), *([_Job(beside)] if beside else [])]
        limit = min(self.timeout, self._watchdog.limit, most_seconds)
        try:
            while True:
                running = [job for job in jobs if not job.done.is_set()]
                if error := next((job.error for job in jobs if job.error), None):
                    raise error
                if not running:
                    return jobs[0].value
                if self._watchdog.stops(started):
                    raise StoppedError(f"a stop signal has cut the wait for --rollout-server {self.url} short.")
                if time.monotonic() - started > limit:
                    flag = "--rollout-server-timeout" if limit == self.timeout else "--distributed-timeout-minutes"
                    raise exchange.too_slow(limit, flag)
                running[0].done.wait(_LOOK_UP_SECONDS)
        finally:
            exchange.abandon()


class Exchange:
    """One request. One thread runs it, and others may watch or abandon it."""

    def __init__(
        self,
        connection: http.client.HTTPConnection,
        method: str,
        path: str,
        body: Any,
        headers: dict[str, str],
        timeout: float,
    ) -> None:
        self._connection, self._method, self._path, self._headers = connection, method, path, headers
        self._content = None if body is None else json.dumps(body, separators=(",", ":")).encode()
        self._timeout, self._made, self._name = timeout, time.monotonic(), f"{method} {path.partition('?')[0]}"
        self._socket: socket.socket | None = None
        self._abandoned = False

    @property
    def overdue(self) -> bool:
        """The socket's own limit misses a name that does not resolve, and an answer that comes in drops."""
        return time.monotonic() - self._made > self._timeout

    def run(self) -> Any:
        try:
            status, content = self._transfer()
        except TimeoutError:
            raise self.too_slow() from None
        except (OSError, http.client.HTTPException, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
            event = f"broke off {self._name}" if self._socket else "cannot be reached"
            words = f"{event} ({cause[:200]}); check that it runs at that address, and look at its log."
            raise ServerFailure(words, passing=True) from None
        if status != http.HTTPStatus.OK:
            words = f"answers {self._name} with status {status}{_explanation(status, content)}"
            raise ServerFailure(words, status, passing=status in (502, 503, 504))
        try:
            return json.loads(content or b"null")
        except (ValueError, RecursionError):
            raise ServerFailure(f"answers {self._name} with {content[:60]!r}, not JSON; it must be {NEEDED}.") from None

    def abandon(self) -> None:
        """vLLM stops working on a completion whose connection closes."""
        self._abandoned = True
        if self._socket:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def too_slow(self, limit: float | None = None, flag: str = "--rollout-server-timeout") -> ServerFailure:
        seconds = limit or self._timeout
        return ServerFailure(f"has not answered {self._name} within {seconds:g} s. If it is only slow, raise {flag}.")

    def _transfer(self) -> tuple[int, bytes]:
        with contextlib.closing(self._connection) as connection:
            connection.connect()
            self._socket = connection.sock
            if self._abandoned:
                raise ConnectionAbortedError
            connection.request(self._method, self._path, self._content, self._headers)
            with connection.getresponse() as response:
                return response.status, response.read()


class _Job:
    """Its thread is a daemon, so that one which hangs cannot keep the process from ending."""

    def __init__(self, action: Callable[[], Any]) -> None:
        self.value: Any = None
        self.error: Exception | None = None
        self.done = threading.Event()
        threading.Thread(target=self._run, args=(action,), name="anyshard-server", daemon=True).start()

    def _run(self, action: Callable[[], Any]) -> None:
        try:
            self.value = action()
        except Exception as error:
            self.error = error
        self.done.set()


def _explanation(status: int, content: bytes) -> str:
    if status == http.HTTPStatus.UNAUTHORIZED:
        return "; set VLLM_API_KEY to the server's --api-key."
    if status == http.HTTPStatus.NOT_FOUND:
        return f"; it must be {NEEDED}."
    said: Any = content.decode(errors="replace")
    with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
        said = json.loads(said)["error"]
        said = said["message"]
    said = " ".join(str(said).split())[:300].rstrip(".")
    return f" ({said}); look at its log." if said else "; look at its log."
