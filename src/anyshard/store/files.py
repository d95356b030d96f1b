"""Operations on whole files, of which some are in a store."""

import contextlib
import mmap
from collections.abc import Iterable, Iterator

from anyshard.store.client import Upload
from anyshard.store.paths import AnyPath
from anyshard.store.ranges import REQUEST_BYTES, read_in_blocks, side_by_side
from anyshard.store.url import Url


@contextlib.contextmanager
def uploading(url: Url) -> Iterator[Upload]:
    """Yield an object to write. It appears when the block ends without an error."""
    upload = url.client.upload(url.key)
    try:
        yield upload
        upload.finish()
    except BaseException:
        upload.abandon()
        raise


def blocks_of(path: AnyPath) -> Iterator[bytes]:
    """Yield a file's content, in blocks of the same sizes wherever it lies."""
    if isinstance(path, Url):
        yield from read_in_blocks(path, 0, path.stat().st_size)
        return
    with path.open("rb") as file:
        yield from iter(lambda: file.read(REQUEST_BYTES), b"")


@contextlib.contextmanager
def mapped(path: AnyPath) -> Iterator[bytes | mmap.mmap]:
    """Yield a file's content: mapped if it is local, and else in memory."""
    if isinstance(path, Url):
        yield b"".join(blocks_of(path))
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        yield content


def copy_file(source: AnyPath, target: AnyPath) -> None:
    """Within a bucket, the store itself does it."""
    if isinstance(source, Url) and isinstance(target, Url) and source.origin == target.origin:
        target.client.copy(source.key, target.key, source.stat().st_size)
        return
    with uploading(target) if isinstance(target, Url) else target.open("wb") as file:
        for block in blocks_of(source):
            file.write(block)


def remove_files(files: Iterable[Url]) -> None:
    for _ in side_by_side(lambda file: file.unlink(missing_ok=True), files):
        pass
