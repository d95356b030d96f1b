"""Writing what `torch.load` reads, a block of one tensor at a time. `torch.save` needs all tensors in memory."""

import io
import math
import os
import pickle
import struct
import zipfile
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any, BinaryIO, cast

import torch
from torch import Tensor

from anyshard.checkpoint.megatron.archive import STORAGE_CLASSES
from anyshard.layout.boxes import Shape
from anyshard.store.client import Upload
from anyshard.store.files import writing
from anyshard.store.paths import AnyPath
from anyshard.store.url import Url

_ALIGNMENT = 64
_QUEUE_BYTES = 1 << 24
_WRITE_BEHIND_BYTES = 1 << 25
_HEADER_BYTES, _ZIP64_BYTES = 30, 20


@dataclass(frozen=True, eq=False)
class PendingTensor:
    shape: Shape
    dtype: torch.dtype
    blocks: Callable[[], Iterable[Tensor]]
    """Yields the elements in row-major order."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @staticmethod
    def of(tensor: Tensor) -> "PendingTensor":
        return PendingTensor(tuple(tensor.shape), tensor.dtype, lambda: [tensor])


@dataclass(frozen=True)
class _StorageOf:
    tensor: PendingTensor


class _Pickler(pickle.Pickler):
    def __init__(self, value: Any) -> None:
        self.output, self.tensors = io.BytesIO(), list[PendingTensor]()
        super().__init__(self.output, protocol=2)
        self.dump(value)

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, PendingTensor):
            return NotImplemented
        stride = tuple(math.prod(value.shape[axis + 1 :]) for axis in range(len(value.shape)))
        return torch._utils._rebuild_tensor_v2, (_StorageOf(value), 0, value.shape, stride, False, OrderedDict())

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, _StorageOf):
            return None
        self.tensors.append(tensor := value.tensor)
        kind = getattr(torch, STORAGE_CLASSES[tensor.dtype])
        return "storage", kind, str(len(self.tensors) - 1), "cpu", math.prod(tensor.shape)


class _Sink:
    """A file for zipfile, whose positions count from `start`. A thread writes while the next block is being made."""

    def __init__(self, descriptor: int, thread: ThreadPoolExecutor) -> None:
        self.descriptor, self.thread = descriptor, thread
        self.start = self.position = self.end = self.queued_bytes = 0
        self.queue: deque[Future[int]] = deque()

    def tell(self) -> int:
        return self.position - self.start

    def seek(self, offset: int) -> None:
        self.position = self.start + offset

    def write(self, data: Any) -> int:
        view = memoryview(data)
        self.queue.append(self.thread.submit(self._write_at, view, self.position))
        self.position += len(view)
        self.end, self.queued_bytes = max(self.end, self.position), self.queued_bytes + len(view)
        self.wait(_QUEUE_BYTES)
        return len(view)

    def flush(self) -> None:
        """zipfile calls this after each archive, when there is no need to wait yet."""

    def wait(self, left: int) -> None:
        while self.queued_bytes > left:
            self.queued_bytes -= self.queue.popleft().result()

    def _write_at(self, data: memoryview, position: int) -> int:
        done = 0
        while done < len(data):
            done += os.pwrite(self.descriptor, data[done:], position + done)
        # Start the disk on what is written and free what it has, so that a huge export does not fill the page cache.
        if hasattr(os, "posix_fadvise") and (position + done) % _WRITE_BEHIND_BYTES < done:
            os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        return done


class _Stream:
    """As `_Sink`, into a store. It cannot seek, so zipfile puts each checksum after its data, as `torch.save` does."""

    def __init__(self, upload: Upload | IO[bytes]) -> None:
        self.upload, self.start, self.position, self.end = upload, 0, 0, 0

    def tell(self) -> int:
        return self.position - self.start

    def write(self, data: Any) -> int:
        self.upload.write(view := memoryview(data))
        self.position = self.end = self.position + len(view)
        return len(view)

    def flush(self) -> None:
        """zipfile calls this after each archive."""


def write_archives(values: Iterable[Any], path: AnyPath) -> list[int]:
    """Write each value as `torch.save` would with its PendingTensors made, back to back. Return their lengths."""
    lengths = []
    with _opened(path) as sink:
        for value in values:
            sink.start = sink.position = sink.end
            _write_zip(_Pickler(value), sink)
            lengths.append(sink.end - sink.start)
    return lengths


@contextmanager
def _opened(path: AnyPath) -> Iterator[_Sink | _Stream]:
    if isinstance(path, Url):
        with writing(path) as upload:
            yield _Stream(upload)
        return
    with path.open("wb", buffering=0) as file, ThreadPoolExecutor(1) as thread:
        yield (sink := _Sink(file.fileno(), thread))
        sink.wait(0)


def _write_zip(pickled: _Pickler, sink: _Sink | _Stream) -> None:
    with zipfile.ZipFile(cast(BinaryIO, sink), "w") as archive:
        for name, content in (("data.pkl", pickled.output.getvalue()), ("byteorder", b"little"), ("version", b"3\n")):
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), content)
        for key, tensor in enumerate(pickled.tensors):
            entry, large = zipfile.ZipInfo(f"archive/data/{key}"), tensor.nbytes > 1 << 30
            # An extra field pads the header, so that a reader that maps the file gets aligned data.
            padding = -(sink.position + _HEADER_BYTES + len(entry.filename) + 4 + large * _ZIP64_BYTES) % _ALIGNMENT
            entry.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
            with archive.open(entry, "w", force_zip64=large) as stream:
                for block in tensor.blocks():
                    stream.write(block.reshape(-1).view(torch.uint8).numpy().data)
