"""Reading large files in place, without holding a descriptor for each of a blend's thousands."""

import os
import resource
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from anyshard.errors import InputError
from anyshard.retry import retried

Stamp = tuple[int, int, int]


def stamp_of(path: Path) -> Stamp:
    stat = retried(path, path.stat)
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


def map_file(path: Path) -> np.ndarray:
    """Return a file's bytes. Python's own mmap would keep the file open."""
    import pyarrow

    def read() -> np.ndarray:
        if not path.stat().st_size:
            return np.zeros(0, np.uint8)
        with pyarrow.memory_map(os.fsencode(path)) as file:
            return np.frombuffer(file.read_buffer(), np.uint8)

    return retried(path, read)


def map_array(path: Path) -> np.ndarray:
    """Return the array in a .npy file."""
    header = np.load(path, mmap_mode="r")
    return map_file(path)[header.offset :].view(header.dtype).reshape(header.shape)


def changed(path: object) -> InputError:
    return InputError(f"{path} has changed during the run; put the original back, or start again to use the new one.")


class FileArray:
    """A file as an array that can be sliced. It is not mapped, since a mapped file that shrinks kills the process."""

    def __init__(self, path: Path, dtype: np.dtype, length: int) -> None:
        self._path, self.dtype, self._length = path, dtype, length
        self._kept: int | None = None
        descriptor = retried(path, lambda: os.open(path, os.O_RDONLY))
        # Opening is slow on a network file system, so the file stays open while descriptors are plentiful.
        if descriptor < min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4, 4096):
            self._kept = descriptor
            weakref.finalize(self, os.close, descriptor)
        else:
            os.close(descriptor)

    def __len__(self) -> int:
        return self._length

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __getitem__(self, part: slice) -> np.ndarray:
        places = range(self._length)[part]
        values = np.empty(len(places), self.dtype)
        try:
            count = retried(self._path, lambda: self._read_into(values, places.start * self.dtype.itemsize))
        except FileNotFoundError:
            count = -1
        if count != values.nbytes:
            raise changed(self._path)
        return values

    def _read_into(self, values: np.ndarray, start: int) -> int:
        kept = self._kept
        descriptor = os.open(self._path, os.O_RDONLY) if kept is None else kept
        try:
            done, content = 0, values.view(np.uint8).data
            while done < len(content) and (count := os.preadv(descriptor, [content[done:]], start + done)):
                done += count
            return done
        except OSError:
            # NFS's stale handles stay stale, so the next try opens the file anew.
            self._kept = None
            raise
        finally:
            if kept is None:
                os.close(descriptor)
