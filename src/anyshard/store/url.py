"""A place in an object store, with the methods of `Path` that anyshard uses. A folder exists while it holds a file."""

import contextlib
import functools
import io
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Any, BinaryIO, Literal

from anyshard.errors import StoreRefusedError
from anyshard.store.client import Client, Info, Upload

_LEAST_READ_AHEAD, _MOST_READ_AHEAD = 1 << 16, 1 << 24


@dataclass(frozen=True, order=True)
class Url:
    """It is no `os.PathLike`, so that it can never end up as the name of a local folder."""

    origin: str
    """Such as s3://bucket."""
    parts: tuple[str, ...] = ()
    listed: Info | None = field(default=None, compare=False, repr=False)
    """What the listing that gave it said, which saves a request for each file. `resolve` drops it."""

    def __str__(self) -> str:
        return "/".join((self.origin, *self.parts))

    def __truediv__(self, name: str | PurePosixPath) -> "Url":
        parts = list(self.parts)
        for part in str(name).split("/"):
            if part == "..":
                del parts[-1:]
            elif part not in ("", "."):
                parts.append(part)
        return Url(self.origin, tuple(parts))

    @property
    def key(self) -> str:
        return "/".join(self.parts)

    @property
    def client(self) -> Client:
        settings = frozenset(item for item in os.environ.items() if item[0].startswith("AWS_"))
        return _connect(self.origin, os.getpid(), settings)

    @property
    def name(self) -> str:
        return self.parts[-1] if self.parts else ""

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def suffixes(self) -> list[str]:
        return PurePosixPath(self.name).suffixes

    @property
    def parent(self) -> "Url":
        return self / ".."

    def with_name(self, name: str) -> "Url":
        return self.parent / name

    def with_suffix(self, suffix: str) -> "Url":
        return self.with_name(self.name.removesuffix(self.suffix) + suffix)

    def resolve(self) -> "Url":
        return Url(self.origin, self.parts)

    def pinned(self) -> "Url":
        """Return it with a `stat` that stays what it is now."""
        return Url(self.origin, self.parts, self.stat())

    def stat(self) -> Info:
        return self.listed or self.client.info(self.key)

    def exists(self) -> bool:
        return self._found() is not None

    def is_dir(self) -> bool:
        found = self._found()
        return found is not None and found.is_dir

    def is_file(self) -> bool:
        found = self._found()
        return found is not None and not found.is_dir

    def is_symlink(self) -> bool:
        return False

    def iterdir(self) -> Iterator["Url"]:
        with contextlib.suppress(FileNotFoundError):
            for name, info in self.client.entries(self.key).items():
                yield Url(self.origin, (*self.parts, name), info)

    def files(self) -> dict[str, "Url"]:
        """Return all the files below this folder, by their paths in it."""
        try:
            found = self.client.files(self.key)
        except FileNotFoundError:
            return {}
        return {name: Url(self.origin, (*self.parts, *name.split("/")), info) for name, info in found.items()}

    def glob(self, pattern: str) -> Iterator["Url"]:
        """As in a shell, a wildcard passes over names that begin with a dot."""
        first, slash, rest = pattern.partition("/")
        if not first:
            yield self
        elif first == "**":
            yield from self.glob(rest or "*")
            for entry in self.iterdir():
                if entry.is_dir() and not entry.name.startswith("."):
                    yield from entry.glob(pattern)
        elif not set(first) & set("*?["):
            if rest or (self / first).exists():
                yield from (self / first).glob(rest)
        else:
            for entry in self.iterdir():
                visible = first.startswith(".") or not entry.name.startswith(".")
                if visible and fnmatchcase(entry.name, first) and (not slash or entry.is_dir()):
                    yield from entry.glob(rest)

    def open(self, mode: Literal["rb"]) -> BinaryIO:
        return io.BufferedReader(_Reader(self))

    def upload(self) -> Upload:
        return self.client.upload(self.key)

    def read_range(self, start: int, length: int) -> bytes:
        """It is shorter if the object ends before."""
        return self.client.read(self.key, start, start + length) if length else b""

    def read_bytes(self) -> bytes:
        return self.client.read(self.key)

    def read_text(self, encoding: str = "utf-8") -> str:
        return self.read_bytes().decode(encoding)

    def write_bytes(self, content: bytes) -> None:
        self.client.write(self.key, content)

    def write_text(self, text: str) -> None:
        self.write_bytes(text.encode())

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        """Writing a file makes its folder."""

    def unlink(self, missing_ok: Literal[True]) -> None:
        self.client.delete([self.key])

    def _found(self) -> Info | None:
        try:
            return self.stat()
        except FileNotFoundError:
            return None


class _Reader(io.RawIOBase):
    """Its requests grow for as long as it is read in order."""

    def __init__(self, url: Url) -> None:
        self._url, self._size, self._position = url, url.stat().st_size, 0
        self._held, self._held_from = memoryview(b""), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        skip = self._position - self._held_from
        if not 0 <= skip < len(self._held):
            ahead = min(2 * skip, _MOST_READ_AHEAD) if skip == len(self._held) else 0
            length = min(max(len(buffer), ahead, _LEAST_READ_AHEAD), max(0, self._size - self._position))
            self._held, self._held_from, skip = (
                memoryview(self._url.read_range(self._position, length)),
                self._position,
                0,
            )
        content = self._held[skip : skip + len(buffer)]
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)


@functools.cache
def _connect(origin: str, process: int, settings: frozenset[tuple[str, str]]) -> Client:
    """Connections are kept, but not across a fork or a change of credentials."""
    if not origin.startswith(("s3://", "s3a://")):
        return Client(origin)
    try:
        from anyshard.store.s3 import S3Client
    except ImportError:
        raise StoreRefusedError(f"{origin} needs s3fs; run `pip install 'anyshard[s3]'`.") from None
    return S3Client(origin)
