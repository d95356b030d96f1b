"""The requests that anyshard makes of any fsspec file system, each with a time-out and tried until the store answers.

A missing object raises FileNotFoundError. No other failure is an OSError, so none can be taken for damage.
"""

import contextlib
import math
import random
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

from anyshard.errors import StoreError, StoreRefusedError
from anyshard.terminal import warn

T = TypeVar("T")
PATIENCE_SECONDS = 300.0
"""For which a request is tried again: half of the default --distributed-timeout-minutes."""
FIRST_PATIENCE_SECONDS = 30.0
"""Until the store has answered once, the likelier cause is a wrong address."""
TIMEOUT_SECONDS = 10.0
"""Of a first try, with a second more for each MiB. It doubles with each try that runs into it."""
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS, _QUIET_SECONDS = 0.05, 5.0, 5.0
_REQUESTS_IN_FLIGHT = 16
_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "mtime", "LastModified", "last_modified", "created")


class Info(NamedTuple):
    is_dir: bool
    st_size: int
    version: str
    """Changes when the object does."""


class Upload(Protocol):
    """An object that is written from start to end, and appears whole at `finish` or not at all."""

    def write(self, content: bytes | memoryview, /) -> object: ...

    def finish(self) -> None: ...

    def close(self) -> None:
        """Drop what has been sent, unless it was finished."""


class Client:
    """One bucket or host. Objects are named by their keys below it."""

    credentials = "the credentials that fsspec has for it"
    address = "its address and the network"

    def __init__(self, origin: str, **options: Any) -> None:
        import fsspec

        self.origin, self._answered = origin, False
        self._slots, self._warned_at = threading.Semaphore(_REQUESTS_IN_FLIGHT), -math.inf
        try:
            # Other processes change the store, so no listing may be remembered.
            self.fs, root = fsspec.url_to_fs(origin, use_listings_cache=False, skip_instance_cache=True, **options)
        except Exception as error:  # A backend that is missing or cannot log in raises its own library's errors.
            raise StoreRefusedError(f"{origin} cannot be opened ({_one_line(error)}); check the URL.") from None
        self._root = root.rstrip("/")

    def info(self, key: str) -> Info:
        return _info(self.request(key, "read", lambda **limit: self.fs.info(self.place(key), **limit)))

    def entries(self, key: str) -> dict[str, Info]:
        """Return what lies directly in a folder, by name."""
        listed = self.request(key, "listed", lambda **limit: self.fs.ls(self.place(key), detail=True, **limit))
        return self._below(key, listed)

    def files(self, key: str) -> dict[str, Info]:
        """Return all the files below a folder, by their paths in it."""
        found = self.request(key, "listed", lambda **limit: self.fs.find(self.place(key), detail=True, **limit))
        return self._below(key, list(found.values()))

    def read(self, key: str, start: int | None = None, stop: int | None = None) -> bytes:
        def call(**limit: float) -> bytes:
            return bytes(self.fs.cat_file(self.place(key), start=start, end=stop, **limit))

        return self.request(key, "read", call, (stop or 0) - (start or 0))

    def read_with_version(self, key: str, start: int, stop: int) -> tuple[bytes, str]:
        return self.read(key, start, stop), self.info(key).version

    def write(self, key: str, content: bytes, **options: str) -> None:
        def call(**limit: float) -> None:
            self.make_parent(key)
            self.fs.pipe_file(self.place(key), content, **options, **limit)

        self.request(key, "written", call, len(content))

    def upload(self, key: str) -> Upload:
        return _SpooledUpload(self, key)

    def copy(self, source: str, key: str, size: int) -> None:
        def call(**limit: float) -> None:
            self.make_parent(key)
            self.fs.cp_file(self.place(source), self.place(key), **limit)

        self.request(key, "written", call, size)

    def delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            with contextlib.suppress(FileNotFoundError):
                self.request(key, "deleted", partial(self.fs.rm_file, self.place(key)))

    def prune(self, key: str) -> None:
        """Remove the empty folders at and below `key`, which a store that is built on a file system still lists."""

    def abandon_uploads(self, key: str) -> None:
        """Free what uploads below a folder have sent, if their writers were killed."""

    def place(self, key: str) -> str:
        return f"{self._root}/{key}" if key else self._root

    def make_parent(self, key: str) -> None:
        self.fs.makedirs(self.place(key.rpartition("/")[0]), exist_ok=True)

    def request(
        self, key: str, verb: str, call: Callable[..., T], size: int = 0, dropped: threading.Event | None = None
    ) -> T:
        """Return `call(timeout=...)`. The message of a failure says that `key` cannot be `verb`.

        Once `dropped` is set, nobody waits for the result, and there is no further try.
        """
        what = f"{self.origin}/{key}".rstrip("/") + f" cannot be {verb}"
        started, pause = time.monotonic(), _FIRST_PAUSE_SECONDS
        timeout = shortest = TIMEOUT_SECONDS + size / 2**20
        patience = PATIENCE_SECONDS if self._answered else FIRST_PATIENCE_SECONDS
        while True:
            try:
                with self._slots:
                    # A blocking file system has time-outs of its own, and takes none here.
                    result = call(timeout=timeout) if self.fs.async_impl else call()
                self._answered = True
                return result
            except Exception as error:  # Every backend raises the errors of its own HTTP library.
                if lasting := self.lasting(error, what):
                    self._answered = True
                    raise lasting from None
                cause = _one_line(error)
                if isinstance(error, TimeoutError):
                    cause, timeout = f"no answer in {timeout:.0f} s", 2 * timeout
            waited = time.monotonic() - started
            if waited >= patience or (dropped and dropped.is_set()):
                raise StoreError(f"{what}: the store has failed for {waited:.0f} s ({cause}); check {self.address}.")
            if waited > _QUIET_SECONDS and self._answered and self._warned_at < started:
                self._warned_at = time.monotonic()
                warn(f"{what} for now ({cause}); trying again for up to {patience:.0f} s.")
            # At random, so that thousands of ranks do not all come back at once.
            time.sleep(pause * random.uniform(0.5, 1))
            timeout, pause = min(timeout, max(patience - waited, shortest)), min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def lasting(self, error: Exception, what: str) -> Exception | None:
        """Return what to raise, if trying again cannot help."""
        if isinstance(error, FileNotFoundError | NotADirectoryError):
            return FileNotFoundError(2, "No such object")
        if isinstance(error, FileExistsError):
            return error
        if isinstance(error, PermissionError):
            return StoreRefusedError(f"{what} ({_one_line(error)}); check {self.credentials}.")
        if isinstance(error, NotImplementedError | IsADirectoryError | ValueError | TypeError):
            return StoreRefusedError(f"{what} ({_one_line(error)}); check the URL.")
        return None

    def _below(self, key: str, listed: Sequence[dict[str, Any]]) -> dict[str, Info]:
        folder = self.place(key) + "/"
        # Consoles mark a folder with an empty object whose name ends in a slash.
        inside = [e for e in listed if e["type"] == "directory" or not e["name"].endswith("/")]
        named = {entry["name"].rstrip("/"): entry for entry in inside}
        return {name.removeprefix(folder): _info(named[name]) for name in sorted(named) if name.startswith(folder)}


class _SpooledUpload:
    """fsspec's own streams cannot send a part again, so the object waits in a temporary file."""

    def __init__(self, client: Client, key: str) -> None:
        self._client, self._key = client, key
        self._file = tempfile.NamedTemporaryFile(prefix="anyshard-upload-")  # noqa: SIM115
        self.write = self._file.write

    def finish(self) -> None:
        client = self._client

        def call(**limit: float) -> None:
            client.make_parent(self._key)
            client.fs.put_file(self._file.name, client.place(self._key), **limit)

        self._file.flush()
        client.request(self._key, "written", call, self._file.tell())

    def close(self) -> None:
        self._file.close()


def _info(entry: dict[str, Any]) -> Info:
    version = next((str(entry[key]) for key in _VERSION_KEYS if entry.get(key)), "")
    return Info(entry["type"] == "directory", int(entry.get("size") or 0), version)


def _one_line(error: Exception) -> str:
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return " ".join(str(text).split())[:200].rstrip(".")
