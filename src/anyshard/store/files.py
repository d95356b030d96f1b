"""Operations on whole files and folders, on a disk or in a store."""

import contextlib
import itertools
import shutil
from collections.abc import Iterable, Iterator
from typing import IO

from anyshard.store.client import Upload
from anyshard.store.paths import AnyPath
from anyshard.store.threads import side_by_side
from anyshard.store.url import Url

_BLOCK_BYTES = 8 << 20


@contextlib.contextmanager
def writing(path: AnyPath) -> Iterator[Upload | IO[bytes]]:
    """Yield a stream to a new file. An object appears only when the block ends without an error."""
    if not isinstance(path, Url):
        with path.open("wb") as file:
            yield file
        return
    with contextlib.closing(path.upload()) as upload:
        yield upload
        upload.finish()


def blocks_of(path: AnyPath) -> Iterator[bytes]:
    """Yield a file's content, in blocks of the same sizes wherever it lies."""
    if isinstance(path, Url):
        starts = range(0, path.stat().st_size, _BLOCK_BYTES)
        yield from side_by_side(lambda start: path.read_range(start, _BLOCK_BYTES), starts)
        return
    with path.open("rb") as file:
        yield from iter(lambda: file.read(_BLOCK_BYTES), b"")


def same_content(first: AnyPath, second: AnyPath) -> bool:
    pairs = itertools.zip_longest(blocks_of(first), blocks_of(second))
    return first.stat().st_size == second.stat().st_size and all(ours == theirs for ours, theirs in pairs)


def copy(source: AnyPath, target: AnyPath) -> None:
    """Copy a file or a folder. Within a bucket, the store itself does it."""
    if source.is_dir():
        target.mkdir(exist_ok=True)
        for entry in source.iterdir():
            copy(entry, target / entry.name)
    elif isinstance(source, Url) and isinstance(target, Url) and source.origin == target.origin:
        target.client.copy(source.key, target.key, source.stat().st_size)
    else:
        with writing(target) as file:
            for block in blocks_of(source):
                file.write(block)


def move(source: AnyPath, target: AnyPath) -> None:
    if isinstance(source, Url) or isinstance(target, Url):
        copy(source, target)
        remove([source])
    else:
        shutil.move(source, target)


def remove(entries: Iterable[AnyPath]) -> None:
    """Remove files, and folders with all that they hold. One that is absent is no error."""
    for entry in entries:
        if not entry.is_dir():
            entry.unlink(missing_ok=True)
        elif isinstance(entry, Url):
            entry.client.delete([file.key for file in entry.files().values()])
            entry.client.prune(entry.key)
        else:
            shutil.rmtree(entry, ignore_errors=True)
