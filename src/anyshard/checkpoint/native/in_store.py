"""Committing a checkpoint in an object store, which cannot rename.

Each attempt writes into a folder of its own below `iter_N`, so nothing is ever overwritten, not even by a request that
arrives late. The commit is the one write of `iter_N/manifest.json`, which names that folder. While the object
`iter_N.unfinished` exists, `iter_N` may hold files that belong to no checkpoint.
"""

from collections.abc import Iterable
from contextlib import suppress

from anyshard.checkpoint.destination import RUN_LEASE
from anyshard.checkpoint.native.folder import ATTEMPT, TRACKER, UNFINISHED
from anyshard.checkpoint.native.manifest import MANIFEST, read_manifest
from anyshard.errors import InputError, StoreError
from anyshard.store.files import remove
from anyshard.store.lease import Lease
from anyshard.store.url import Url
from anyshard.terminal import warn


class FolderLease(Lease):
    """As `FolderLock`."""

    def __init__(self, root: Url) -> None:
        # Some servers would replace the object with a folder.
        if root.is_file():
            raise InputError(f"--save {root} is a file; name a folder.")
        super().__init__(root / RUN_LEASE, f"--save {root}")
        try:
            for mark in root.glob(f"iter_*{UNFINISHED}"):
                sweep(mark.with_suffix(""))
        except StoreError as error:
            warn(f"an unfinished save stays: {error}")


class StoreCommit:
    def __init__(self, folder: Url, attempt: str) -> None:
        self.draft, self.manifest_in = folder / (ATTEMPT + attempt), folder

    def begin(self, roles: Iterable[str]) -> None:
        _mark_of(self.manifest_in).write_bytes(b"")

    def finish(self, iteration: int, aside: str | None) -> None:
        (self.manifest_in.parent / TRACKER).write_text(str(iteration))
        try:
            _keep_only(self.manifest_in, self.draft.name)
            # An upload whose first answer was lost has been begun twice.
            self.draft.client.abandon_uploads(self.manifest_in.key)
            _mark_of(self.manifest_in).unlink(missing_ok=True)
        except StoreError as error:
            warn(f"{self.manifest_in} is saved, but not tidied: {error}")

    def discard(self) -> None:
        """The store is likely to be away, so this is left to the next `sweep`."""


def sweep(folder: Url) -> None:
    """Remove what a save or a removal that was cut short has left."""
    if not _mark_of(folder).is_file():
        return
    # A manifest that cannot be read does not tell which files it needs, so they all stay.
    with suppress(InputError):
        if kept := (folder / MANIFEST).is_file() and read_manifest(folder).get("folder"):
            _keep_only(folder, kept)
        else:
            remove(folder.glob(f"{ATTEMPT}*"))
            folder.client.prune(folder.key)
    folder.client.abandon_uploads(folder.key)
    _mark_of(folder).unlink(missing_ok=True)


def remove_from_store(folder: Url) -> None:
    _mark_of(folder).write_bytes(b"")
    (folder / MANIFEST).unlink(missing_ok=True)
    remove([folder])
    _mark_of(folder).unlink(missing_ok=True)


def _keep_only(folder: Url, attempt: str) -> None:
    remove(entry for entry in folder.iterdir() if entry.name not in (MANIFEST, attempt))


def _mark_of(folder: Url) -> Url:
    return folder.with_name(folder.name + UNFINISHED)
