"""Messages between two ranks that do not run in step."""

import contextlib
import json
import queue
import threading
from typing import Any

import torch

from anyshard.comm.group import Group

_SIGN_OF_LIFE, _GOODBYE = 0, -1
"""They stand where a message has its length."""
_SECONDS_TO_PART = 5.0


class LineClosedError(RuntimeError):
    """The other rank has closed the line, has died, or has given no sign of life in time."""


class Line:
    """Carries JSON values both ways. A thread receives them, so sending never waits for the other rank's work."""

    def __init__(self, pair: Group, timeout_seconds: float) -> None:
        """pair: a gloo group of two with that timeout, which serves nothing else."""
        self._pair, self._peer, self._interval = pair, 1 - pair.rank, timeout_seconds / 4
        self._received: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._sending, self._closed = threading.Lock(), threading.Event()
        self._reason = "it has ended"
        self._threads = [
            threading.Thread(target=work, name="anyshard-line", daemon=True) for work in (self._listen, self._beat)
        ]
        for thread in self._threads:
            thread.start()

    def send(self, value: Any) -> None:
        encoded = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
        with self._sending:
            if self._closed.is_set():
                raise LineClosedError(self._reason)
            try:
                self._send_length(len(encoded))
                self._pair.start_send(encoded, self._peer)()
            except RuntimeError as error:
                raise LineClosedError(_briefly(error)) from None

    def receive(self, seconds: float) -> Any:
        """Return the next value, or None if none comes within that time."""
        try:
            encoded = self._received.get(timeout=seconds)
        except queue.Empty:
            return None
        if encoded is None:
            self._received.put(None)
            raise LineClosedError(self._reason)
        return json.loads(encoded)

    def close(self) -> None:
        self._say_goodbye()
        for thread in self._threads:
            thread.join(_SECONDS_TO_PART)

    def _listen(self) -> None:
        try:
            while (length := int(self._next(1, torch.int64))) != _GOODBYE:
                if length != _SIGN_OF_LIFE:
                    self._received.put(self._next(length, torch.uint8).numpy().tobytes())
        except RuntimeError as error:
            self._reason = _briefly(error)
        self._received.put(None)
        # That ends the other rank's listener too.
        self._say_goodbye()

    def _next(self, length: int, dtype: torch.dtype) -> torch.Tensor:
        buffer = torch.empty(length, dtype=dtype)
        self._pair.start_receive(buffer, self._peer)()
        return buffer

    def _beat(self) -> None:
        """Keep the other rank's listener from timing out, so that its timeout means that this one is gone."""
        while not self._closed.wait(self._interval):
            with self._sending, contextlib.suppress(RuntimeError):
                if not self._closed.is_set():
                    self._send_length(_SIGN_OF_LIFE)

    def _say_goodbye(self) -> None:
        with self._sending, contextlib.suppress(RuntimeError):
            if not self._closed.is_set():
                self._closed.set()
                self._send_length(_GOODBYE)

    def _send_length(self, length: int) -> None:
        self._pair.start_send(torch.tensor([length]), self._peer)()


def _briefly(error: RuntimeError) -> str:
    return f"{' '.join(str(error).split()):.300}"
