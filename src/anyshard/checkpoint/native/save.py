"""Saving from many ranks at once: all or nothing, and never at the cost of an earlier checkpoint."""

import itertools
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from anyshard.checkpoint.destination import sync_path
from anyshard.checkpoint.native.folder import TRACKER, is_native, iteration_folder, iterations_in
from anyshard.checkpoint.native.manifest import write_synced
from anyshard.checkpoint.native.read import open_native, verify_checkpoint
from anyshard.checkpoint.native.write import write_boxes, write_description
from anyshard.checkpoint.stored import Checkpoint
from anyshard.comm.group import Group
from anyshard.errors import InputError, TrainingError
from anyshard.locks import try_lock
from anyshard.state.param import Held
from anyshard.state.pinned import host_copies
from anyshard.terminal import warn

_UNFINISHED = ".unfinished"
_LOCK = ".lock"
_ByRole = Mapping[str, Sequence[Held]]


class FolderLock:
    """Makes sure that `root` can be written, and keeps other jobs out until it is closed or the process dies."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._file = self._take()
        for leftover in root.glob(f"iter_*{_UNFINISHED}"):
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


class Saver:
    """Every rank of `group` makes the same calls. To save in the background, give it a group of its own."""

    def __init__(self, root: Path, group: Group, keep_last: int | None = None, background: bool = False) -> None:
        self.root, self._group, self._keep_last = root, group, keep_last
        self._thread = ThreadPoolExecutor(1, "anyshard-save") if background else None
        self._pending: Future[None] | None = None
        self._snapshot: list[Tensor] = []

    def save(self, held: Sequence[Held], about: Checkpoint, companions: _ByRole | None = None) -> Path:
        """Save this rank's boxes, and those of each of `about.companions`; `about` gives all the rest."""
        assert about.progress is not None
        self.wait()
        folder = iteration_folder(self.root, about.progress.iteration)
        # A role is also the name of its folder, so the run's own model has the empty one.
        by_role = {"": held, **(companions or {})}
        if self._thread:
            copies = iter(self._copy([box for boxes in by_role.values() for box in boxes]))
            by_role = {role: [next(copies) for _ in boxes] for role, boxes in by_role.items()}
            self._pending = self._thread.submit(self._write, folder, by_role, about)
        else:
            self._write(folder, by_role, about)
        return folder

    def wait(self) -> None:
        """Finish the save under way, and raise its error if it failed."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def close(self) -> None:
        if self._thread:
            self._thread.shutdown()

    def _copy(self, held: Sequence[Held]) -> list[Held]:
        if [(t.shape, t.dtype) for t in self._snapshot] != [(h.tensor.shape, h.tensor.dtype) for h in held]:
            self._snapshot = host_copies([h.tensor for h in held], pinned=any(h.tensor.is_cuda for h in held))
        copies = [h._replace(tensor=to.copy_(h.tensor, non_blocking=True)) for h, to in zip(held, self._snapshot)]
        if any(h.tensor.is_cuda for h in held):
            torch.cuda.synchronize()
        return copies

    def _write(self, folder: Path, by_role: _ByRole, about: Checkpoint) -> None:
        unfinished = folder.with_name(folder.name + _UNFINISHED)

        @_reporting(folder)
        def prepare() -> None:
            shutil.rmtree(unfinished, ignore_errors=True)
            for role in by_role:
                (unfinished / role).mkdir(parents=True)

        def write_role(role: str, held: Sequence[Held]) -> dict[str, Any]:
            boxes = [(name, box, tensor.dtype) for name, box, tensor in held]
            return write_boxes(unfinished / role, self._group.rank, boxes, lambda index: held[index].tensor)

        @_reporting(folder)
        def write_own() -> dict[str, Any]:
            return {role: write_role(role, held) for role, held in by_role.items()}

        try:
            self._group.on_first(prepare)
            records = self._group.gather_json(self._group.together(write_own), to=0)
            self._group.on_first(_reporting(folder)(lambda: self._commit(unfinished, folder, about, records)))
        except TrainingError:
            if self._group.rank == 0:
                shutil.rmtree(unfinished, ignore_errors=True)
            raise

    def _commit(self, unfinished: Path, folder: Path, about: Checkpoint, records: list[dict[str, Any]]) -> None:
        assert about.progress is not None
        for role, model in {**about.companions, "": about}.items():
            write_description(unfinished / role, model, [of_rank[role] for of_rank in records])
        for path in (*unfinished.glob("*/"), unfinished):
            sync_path(path)
        # Everything that needs disk space comes before the first rename.
        write_synced(self.root / (TRACKER + _UNFINISHED), str(about.progress.iteration).encode())
        if folder.exists():
            _set_aside(folder)
        unfinished.rename(folder)
        sync_path(self.root)
        (self.root / (TRACKER + _UNFINISHED)).replace(self.root / TRACKER)
        sync_path(self.root)
        older = [iteration for iteration in iterations_in(self.root) if iteration <= about.progress.iteration]
        for iteration in older[self._keep_last or len(older) :]:
            old = iteration_folder(self.root, iteration)
            if iteration != about.progress.best_iteration and is_native(old):
                _remove(old)


def _remove(folder: Path) -> None:
    """Of a checkpoint that was moved elsewhere and linked back, only the link goes."""
    try:
        if folder.is_symlink():
            folder.unlink()
        else:
            shutil.rmtree(folder.rename(folder.with_name(folder.name + _UNFINISHED)))
    except OSError as error:
        warn(f"--keep-last cannot remove {folder} ({error.strerror}).")


@contextmanager
def _reporting(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"{error.strerror}: {error.filename}" if error.filename else error.strerror
        raise TrainingError(f"saving {folder} failed ({cause}). Earlier checkpoints are untouched.") from None


def _set_aside(folder: Path) -> None:
    suffix = "replaced"
    try:
        verify_checkpoint(open_native(folder))
    except InputError:
        suffix = "damaged" if is_native(folder) or not any(folder.iterdir()) else suffix
    names = (f"{folder.name}.{suffix}{f'.{count}' if count else ''}" for count in itertools.count())
    folder.rename(next(path for path in map(folder.with_name, names) if not path.exists()))
