"""Committing a checkpoint on a disk: it is written under another name, and renamed once it is whole."""

import os
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO

from anyshard.checkpoint.destination import sync_path
from anyshard.checkpoint.native.folder import TRACKER, UNFINISHED
from anyshard.checkpoint.native.manifest import write_synced
from anyshard.errors import InputError
from anyshard.locks import try_lock

_LOCK = ".lock"


class FolderLock:
    """Makes sure that `root` can be written, and keeps other jobs out until it is closed or the process dies."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._file = self._take()
        for leftover in root.glob(f"iter_*{UNFINISHED}"):
            shutil.rmtree(leftover, ignore_errors=True)

    def renew(self) -> None:
        """Lock the folder again if it has been deleted or moved, which takes the lock's file with it."""
        with suppress(OSError):
            if os.path.samestat(os.fstat(self._file.fileno()), (self._root / _LOCK).stat()):
                return
        self._file.close()
        self._file = self._take()

    def close(self) -> None:
        self._file.close()

    def _take(self) -> IO[bytes]:
        root = self._root
        try:
            root.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=root).close()
            file = (root / _LOCK).open("ab")
        except OSError as error:
            raise InputError(f"--save {root} cannot be written ({error.strerror}); choose another folder.") from None
        if not try_lock(file):
            file.close()
            raise InputError(f"--save {root} is in use by another job; stop it, or choose another folder.")
        return file


class DiskCommit:
    def __init__(self, folder: Path) -> None:
        self._folder, self.draft = folder, folder.with_name(folder.name + UNFINISHED)
        self.manifest_in = self.draft

    def begin(self, roles: Iterable[str]) -> None:
        self.discard()
        for role in roles:
            (self.draft / role).mkdir(parents=True)

    def finish(self, iteration: int, aside: str | None) -> None:
        root = self._folder.parent
        for path in (*self.draft.glob("*/"), self.draft):
            sync_path(path)
        # Everything that needs disk space comes before the first rename.
        write_synced(root / (TRACKER + UNFINISHED), str(iteration).encode())
        if aside:
            self._folder.rename(root / aside)
        self.draft.rename(self._folder)
        sync_path(root)
        (root / (TRACKER + UNFINISHED)).replace(root / TRACKER)
        sync_path(root)

    def discard(self) -> None:
        shutil.rmtree(self.draft, ignore_errors=True)


def remove_from_disk(folder: Path) -> None:
    """Of a checkpoint that was moved elsewhere and linked back, only the link goes."""
    if folder.is_symlink():
        folder.unlink()
    else:
        shutil.rmtree(folder.rename(folder.with_name(folder.name + UNFINISHED)))
