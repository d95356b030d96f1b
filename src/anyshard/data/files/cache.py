"""Folders that are built once, however many ranks ask for them at the same time."""

import contextlib
import errno
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from anyshard.data.files.mapped import map_array
from anyshard.errors import InputError
from anyshard.locks import try_lock
from anyshard.retry import retried
from anyshard.store.client import Info
from anyshard.store.files import copy
from anyshard.store.paths import AnyPath, path_of
from anyshard.store.url import Url
from anyshard.terminal import say

VERSION = 3
"""Part of every key. Raise it when the same input would be stored or tokenized differently."""
_SMALL_INDEX = 1 << 18
_LARGE_FILE = 1 << 28
_QUIET_WAIT_SECONDS, _ABANDONED_SECONDS = 5.0, 3600.0
IN_MEMORY = "in-memory"
"""The kind of the entries that hold what a script has given as objects."""
Arrays = Mapping[str, np.ndarray]


def digest(*parts: Any) -> str:
    """Return a short hash of byte strings and JSON values."""
    state = xxhash.xxh3_128()
    for part in parts:
        content = part if isinstance(part, bytes) else json.dumps(part, sort_keys=True).encode()
        state.update(len(content).to_bytes(8, "little"))
        state.update(content)
    return state.hexdigest()


@dataclass(frozen=True)
class Cache:
    root: Path

    @classmethod
    def at(cls, path: str | None = None) -> "Cache":
        user = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "anyshard"
        root = path_of(path or os.environ.get("ANYSHARD_CACHE") or user)
        if isinstance(root, Url):
            raise InputError(
                f"the cache {root} is mapped into memory, so it cannot be in a store; name a local folder."
            )
        return cls(root)

    def folder(self, kind: str, key: Any, build: Callable[[Path], None], whole: Callable[[Path], bool]) -> Path:
        """Return the folder for `key`, which `build` fills if it is absent or not `whole`."""
        folder = self.root / f"{kind}-{digest(VERSION, key)}"
        if folder.is_dir() and whole(folder):
            return folder
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            with _locked(folder.with_suffix(".lock")) as held_before:
                # Listing the folder makes an NFS client forget that the entry was absent a moment ago.
                if not (held_before and folder.name in os.listdir(self.root) and whole(folder)):
                    _build(folder, build, whole)
        except OSError as error:
            fix = "set --data-cache-path or $ANYSHARD_CACHE to a writable folder with room"
            raise InputError(f"the cache {self.root} cannot be written ({error.strerror}); {fix}.") from None
        return folder

    def json(self, kind: str, key: Any, compute: Callable[[], Any]) -> Any:
        """Return a JSON value, computed once. Where the cache cannot be written, it is computed each time."""
        path = self.root / f"{kind}-{digest(VERSION, key)}.json"
        try:
            return json.loads(path.read_bytes())
        except (OSError, ValueError):
            value = compute()
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            partial = path.with_suffix(f".{os.urandom(6).hex()}.partial")
            partial.write_text(json.dumps(value))
            partial.replace(path)
        except OSError:
            pass
        return value

    def arrays(self, kind: str, key: Any, size: int, compute: Callable[[], Arrays]) -> Arrays:
        """Return an index of about `size` entries. A large one is built once and memory-mapped by every rank."""
        if size < _SMALL_INDEX:
            return compute()

        def build(folder: Path) -> None:
            arrays = compute()
            for name, array in arrays.items():
                np.save(folder / f"{name}.npy", array)
            (folder / "names.json").write_text(json.dumps(list(arrays)))

        def load(folder: Path) -> Arrays:
            try:
                names = json.loads((folder / "names.json").read_text())
                return {name: map_array(folder / f"{name}.npy") for name in names}
            except (OSError, ValueError, EOFError):
                return {}

        return load(self.folder(kind, key, build, lambda folder: bool(load(folder))))

    def local(self, path: AnyPath) -> Path:
        """Return a file that can be mapped: the file itself, or else a copy of the object."""
        if not isinstance(path, Url):
            return path
        url = path.pinned()

        def whole(folder: Path) -> bool:
            return (folder / url.name).is_file() and (folder / url.name).stat().st_size == url.stat().st_size

        def build(folder: Path) -> None:
            copy(url, folder / url.name)
            if url.resolve().stat() != url.stat():
                raise InputError(f"{url} changed while it was being read; start again once it is complete.")

        return self.folder("object", self.file_digest(url), build, whole) / url.name

    def file_digest(self, path: AnyPath) -> str:
        """Return the hash of a file's content. That of a large file is remembered until the file is touched.

        A store tells when an object has changed, so none is read for this.
        """

        def compute() -> str:
            state = xxhash.xxh3_128()
            with path.open("rb") as file:
                while block := file.read(1 << 20):
                    state.update(block)
            return state.hexdigest()

        try:
            stat = path.stat()
            if isinstance(stat, Info):
                return digest(str(path), stat.st_size, stat.version) if stat.version else compute()
            if stat.st_size < _LARGE_FILE:
                return retried(path, compute)
            stamp = [str(path.resolve()), stat.st_size, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns]
            return str(self.json("digest", stamp, lambda: retried(path, compute)))
        except OSError as error:
            raise InputError(f"{path} cannot be read ({error.strerror}).") from None


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[bool]:
    """Yield whether anyone has held the lock before. It only saves work: it may be local to a host, or not exist."""
    with path.open("a+") as lock:
        started, next_word = time.monotonic(), _QUIET_WAIT_SECONDS
        while not try_lock(lock):
            if (waited := time.monotonic() - started) >= next_word:
                lock.seek(0)
                holder = lock.read(200).strip() or "another process"
                say(f"waiting for {holder}, which has been building {path.with_suffix('')} for {waited:.0f} s or more")
                next_word *= 4
            time.sleep(0.05)
        held_before = os.fstat(lock.fileno()).st_size > 0
        lock.truncate(0)
        lock.write(f"process {os.getpid()} on {os.uname().nodename}")
        lock.flush()
        yield held_before


def _build(folder: Path, build: Callable[[Path], None], whole: Callable[[Path], bool]) -> None:
    """Other hosts may be building the same entry. Each works in a folder of its own, and the first to finish wins."""
    (workshop := folder.parent / "unfinished").mkdir(exist_ok=True)
    for left in workshop.glob(f"{folder.name}.*"):
        with contextlib.suppress(OSError):
            if time.time() - max(path.stat().st_mtime for path in (left, *left.iterdir())) > _ABANDONED_SECONDS:
                shutil.rmtree(left)
    partial, damaged = (workshop / f"{folder.name}.{os.urandom(6).hex()}.partial" for _ in range(2))
    partial.mkdir()
    try:
        build(partial)
        if not _renamed(partial, folder) and not whole(folder):
            with contextlib.suppress(FileNotFoundError):
                folder.rename(damaged)
            _renamed(partial, folder)
    finally:
        for own in (partial, damaged):
            shutil.rmtree(own, ignore_errors=True)


def _renamed(partial: Path, folder: Path) -> bool:
    try:
        partial.rename(folder)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        return False
    return True


def local_file(path: AnyPath) -> Path:
    """As `Cache.local` of the default cache, which a file on a disk has no need to look up."""
    return Cache.at().local(path) if isinstance(path, Url) else path
