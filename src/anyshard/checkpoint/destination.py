"""Writing a new folder so that it appears whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from anyshard.errors import AnyshardError, InputError, StoreError
from anyshard.store.files import remove
from anyshard.store.lease import Lease, leases_in
from anyshard.store.paths import AnyPath
from anyshard.store.url import Url

RUN_LEASE = ".lease"
"""In a store's --save folder."""
_UNFINISHED = ".unfinished"
_WRITTEN = (
    "config.json",
    "adapter_config.json",
    "latest_checkpointed_iteration.txt",
    "iter_*",
    "release",
    "*.safetensors*",
)


def check_destination(path: AnyPath) -> None:
    """Raise InputError unless `new_folder(path)` can succeed. Nothing is created."""
    if isinstance(path, Url):
        _check_in_store(path)
        return
    target = Path(os.path.realpath(path))
    try:
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise InputError(f"{path} already exists and is not an empty folder; choose another, or remove it.")
        if target.exists() and (os.path.ismount(target) or target == Path.cwd()):
            raise InputError(f"{path} is in use as a mount point or working folder; name a new folder inside it.")
        existing = next(parent for parent in target.parents if parent.exists())
        probe = _sibling(existing / target.name)
        probe.mkdir()
        probe.rmdir()
    except OSError as error:
        raise InputError(f"{path} cannot be written ({error.strerror}); choose another folder.") from None


@contextmanager
def new_folder(path: AnyPath) -> Iterator[AnyPath]:
    """Yield an empty folder to fill, which becomes `path` on success and is removed on failure.

    In a store it is `path` itself, so write last the file by which readers know it, such as a config or a tracker.
    """
    check_destination(path)
    if isinstance(path, Url):
        with _filling(path):
            yield path
        return
    target = Path(os.path.realpath(path))
    partial = _sibling(target)
    try:
        partial.mkdir(parents=True)
        yield partial
        for entry in (*partial.rglob("*"), partial):
            sync_path(entry)
        # Renaming replaces an empty folder only, so what appeared there meanwhile is safe.
        partial.rename(target)
        sync_path(target.parent)
    except OSError as error:
        raise AnyshardError(f"{path} was not written: {error}.") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _check_in_store(folder: Url) -> None:
    names = {entry.name for entry in folder.iterdir()} - {_UNFINISHED}
    if folder.is_file() or RUN_LEASE in names or (names and not leases_in(folder / _UNFINISHED)):
        raise InputError(f"{folder} already exists and is not an empty folder; choose another, or remove it.")
    (probe := folder / _UNFINISHED / "probe").write_bytes(b"")
    probe.unlink(missing_ok=True)


@contextmanager
def _filling(folder: Url) -> Iterator[None]:
    """The lease stays if the writer fails or is killed, which lets the next one clear up after it."""
    with closing(Lease(folder / _UNFINISHED, str(folder))) as lease:
        _clear(folder)
        try:
            yield
        except StoreError:
            raise
        except BaseException:
            with suppress(AnyshardError):
                lease.renew()
                _clear(folder)
            raise
        lease.renew()
    remove([folder / _UNFINISHED])


def _clear(folder: Url) -> None:
    """Remove the model's own files, those by which readers know it first. Any others may be someone else's."""
    for pattern in _WRITTEN:
        remove(folder.glob(pattern))
    folder.client.abandon_uploads(folder.key)


def _sibling(path: Path) -> Path:
    return path.with_name(f".{path.name[:100]}.partial-{secrets.token_hex(4)}")


def sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
