"""Saving from many ranks at once: all or nothing, and never at the cost of an earlier checkpoint."""

import itertools
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor

from anyshard.checkpoint.native.aside import set_aside
from anyshard.checkpoint.native.folder import is_native, is_uncommitted, iteration_folder, iterations_in
from anyshard.checkpoint.native.in_store import FolderLease, StoreCommit, remove_from_store
from anyshard.checkpoint.native.index import Json, describe_files
from anyshard.checkpoint.native.on_disk import DiskCommit, FolderLock, remove_from_disk
from anyshard.checkpoint.native.write import write_boxes, write_description
from anyshard.checkpoint.stored import Checkpoint
from anyshard.comm.group import Group
from anyshard.config.progress import Progress
from anyshard.errors import StoreError, TrainingError
from anyshard.state.param import Held
from anyshard.state.pinned import host_copies
from anyshard.store.lease import Lease
from anyshard.store.paths import AnyPath
from anyshard.store.url import Url
from anyshard.terminal import warn

T = TypeVar("T")
_ByRole = Mapping[str, Sequence[Held]]


def lock_folder(root: AnyPath) -> FolderLock | FolderLease:
    return FolderLease(root) if isinstance(root, Url) else FolderLock(root)


class Saver:
    """Every rank of `group` makes the same calls. To save in the background, give it a group of its own."""

    def __init__(
        self,
        root: AnyPath,
        group: Group,
        keep_last: int | None = None,
        background: bool = False,
        lease: Lease | None = None,
    ) -> None:
        """lease: rank 0's on a `root` in a store. No save is committed once it is lost."""
        self.root, self._group, self._keep_last, self._lease = root, group, keep_last, lease
        self._thread = ThreadPoolExecutor(1, "anyshard-save") if background else None
        self._pending: Future[None] | None = None
        self._snapshot: list[Tensor] = []

    def save(self, held: Sequence[Held], about: Checkpoint, companions: _ByRole | None = None) -> AnyPath:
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

    def _write(self, folder: AnyPath, by_role: _ByRole, about: Checkpoint) -> None:
        group = self._group
        commit: DiskCommit | StoreCommit = (
            StoreCommit(folder, group.broadcast_json(secrets.token_hex(6), 0))
            if isinstance(folder, Url)
            else DiskCommit(folder)
        )

        def write_role(role: str, held: Sequence[Held]) -> Json:
            boxes = [(name, box, tensor.dtype) for name, box, tensor in held]
            return write_boxes(commit.draft / role, group.rank, boxes, lambda index: held[index].tensor)

        def finish() -> None:
            assert about.progress is not None
            for role, model in about.companions.items():
                write_description(commit.draft / role, model, listed[role])
            if self._lease:
                self._lease.renew()
            write_description(commit.draft, about, listed[""], commit.manifest_in)
            commit.finish(about.progress.iteration, aside)
            self._remove_old(about.progress)

        def together(action: Callable[[], T]) -> T:
            return group.together(_reporting(folder)(action))

        try:
            aside = set_aside(folder, group, together)
            group.on_first(_reporting(folder)(lambda: commit.begin(by_role)))
            own = together(lambda: {role: write_role(role, held) for role, held in by_role.items()})
            listed = {role: describe_files(commit.draft / role, own[role], group, together) for role in by_role}
            group.on_first(_reporting(folder)(finish))
        except TrainingError:
            if group.rank == 0:
                commit.discard()
            raise

    def _remove_old(self, progress: Progress) -> None:
        if not self._keep_last:
            return
        try:
            older = [iteration for iteration in iterations_in(self.root) if iteration <= progress.iteration]
            whole = (iteration for iteration in older if not is_uncommitted(iteration_folder(self.root, iteration)))
            kept = list(itertools.islice(whole, self._keep_last))
        except (OSError, StoreError) as error:
            warn(f"--keep-last cannot remove anything: {error}")
            return
        for iteration in older:
            old = iteration_folder(self.root, iteration)
            try:
                if iteration not in (*kept, progress.best_iteration) and is_native(old):
                    remove_from_store(old) if isinstance(old, Url) else remove_from_disk(old)
            except OSError as error:
                warn(f"--keep-last cannot remove {old} ({error.strerror}).")
            except StoreError as error:
                warn(f"--keep-last cannot remove {old}: {error}")
                return


@contextmanager
def _reporting(folder: AnyPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"{error.strerror}: {error.filename}" if error.filename else error.strerror
        raise TrainingError(f"saving {folder} failed ({cause}). Earlier checkpoints are untouched.") from None
    except StoreError as error:
        raise TrainingError(f"saving {folder} failed: {error} Earlier checkpoints are untouched.") from None
