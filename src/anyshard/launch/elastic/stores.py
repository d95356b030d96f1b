"""Where hosts leave word for each other, and torch's built-in store as such a place."""

import socket
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import Protocol, TypeVar

import torch.distributed as dist
from torch.distributed.elastic.rendezvous import RendezvousConnectionError

from anyshard.config.launch import Endpoint
from anyshard.errors import InputError

T = TypeVar("T")


class RendezvousStore(Protocol):
    """Every call returns or raises RendezvousConnectionError in bounded time. A missing key holds no bytes."""

    def read(self, keys: Sequence[str]) -> list[bytes]: ...

    def swap(self, key: str, expected: bytes, value: bytes) -> bool:
        """Write `value` if the key holds `expected`, and tell whether it did."""


def serve_store(address: str, port: int = 0) -> dist.TCPStore:
    """Start a store that listens on that address alone. Left to itself, torch's listens on all."""
    try:
        listener = socket.create_server((address, port), backlog=4096)
    except OSError as error:
        raise InputError(f"cannot listen on {address}:{port} ({error.strerror}); change --rdzv-endpoint.") from None
    address, port = listener.getsockname()
    return dist.TCPStore(address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


class HostedStore:
    """The built-in store, in the launcher. It opens a port only once another host needs one."""

    def __init__(self) -> None:
        self._store: dist.Store = dist.HashStore()
        self._written: dict[str, bytes] = {}
        self.endpoint: Endpoint | None = None

    def listen(self, address: str, port: int = 0) -> None:
        self._store = store = serve_store(address, port)
        self.endpoint = Endpoint(store.host, store.port)
        for key, value in self._written.items():
            _swap(store, key, b"", value)

    def read(self, keys: Sequence[str]) -> list[bytes]:
        return _read(self._store, keys)

    def swap(self, key: str, expected: bytes, value: bytes) -> bool:
        self._written[key] = value
        return _swap(self._store, key, expected, value)


class RemoteStore:
    """The built-in store, from another host."""

    def __init__(self, endpoint: Endpoint, timeout: float) -> None:
        self._endpoint, self._timeout = endpoint, timeout
        self._store: dist.Store | None = None

    def read(self, keys: Sequence[str]) -> list[bytes]:
        return self._call(lambda store: _read(store, keys))

    def swap(self, key: str, expected: bytes, value: bytes) -> bool:
        return self._call(lambda store: _swap(store, key, expected, value))

    def _call(self, action: Callable[[dist.Store], T]) -> T:
        """Over a cut link torch's client blocks for many minutes, so a thread makes the call and may be left behind."""
        store, self._store = self._store, None
        outcome: Future[tuple[dist.Store, T]] = Future()

        def call() -> None:
            try:
                connected = store or self._connect()
                outcome.set_result((connected, action(connected)))
            except (OSError, RuntimeError) as error:
                outcome.set_exception(error)

        threading.Thread(target=call, name="anyshard-store", daemon=True).start()
        try:
            self._store, result = outcome.result(self._timeout)
        except (OSError, RuntimeError) as error:
            raise RendezvousConnectionError(
                f"{self._endpoint}: {str(error).partition(chr(10))[0] or 'no answer'}"
            ) from None
        return result

    def _connect(self) -> dist.Store:
        host, port, _ = self._endpoint
        # Torch would retry until its timeout, and log a stack trace each time.
        socket.create_connection((host, port), self._timeout).close()
        return dist.TCPStore(host, port, timeout=timedelta(seconds=self._timeout))


def _read(store: dist.Store, keys: Sequence[str]) -> list[bytes]:
    # A store's `get` waits for a missing key, whereas this creates it empty.
    return (
        list(store.multi_get(list(keys)))
        if store.check(list(keys))
        else [store.compare_set(key, "", "") for key in keys]
    )


def _swap(store: dist.Store, key: str, expected: bytes, value: bytes) -> bool:
    return store.compare_set(key, expected.decode(), value.decode()) == value
