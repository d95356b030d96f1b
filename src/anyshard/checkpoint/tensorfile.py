"""Safetensors files, written one tensor at a time and read one box at a time.

The safetensors library needs all of a file's tensors in memory to write it, and cannot check what it reads.
"""

import json
import math
import os
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType

import torch
import xxhash
from torch import Tensor

from anyshard.errors import DamagedCheckpointError
from anyshard.layout.boxes import Box, Shape
from anyshard.retry import retried
from anyshard.store.paths import AnyPath
from anyshard.store.threads import for_each
from anyshard.store.url import Url

BLOCK_BYTES = 1 << 20
"""Each checksum covers this much of a tensor, so that a read verifies little more than it needs."""
DIGEST_LENGTH = 16
MAX_HEADER_BYTES = 100 << 20
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_READ_BYTES = 16 << 20


@dataclass(frozen=True)
class Entry:
    shape: Shape
    dtype: torch.dtype
    start: int
    """Where the tensor's bytes begin in the file."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def checksum(content: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(content)


def block_checksums(content: memoryview) -> str:
    return "".join(checksum(content[start : start + BLOCK_BYTES]) for start in range(0, len(content), BLOCK_BYTES))


def raw_bytes(tensor: Tensor) -> memoryview:
    """Return the memory of a contiguous CPU tensor."""
    return tensor.detach().view(-1).view(torch.uint8).numpy().data


class _DiskFile:
    """As an `Upload`."""

    def __init__(self, path: Path) -> None:
        self._descriptor, self._position = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666), 0

    def write(self, content: memoryview) -> None:
        while content:
            written = os.pwrite(self._descriptor, content[:_READ_BYTES], self._position)
            if written > BLOCK_BYTES and hasattr(os, "posix_fadvise"):
                # Starts the disk on these pages now, so that the final sync has little left to wait for.
                os.posix_fadvise(self._descriptor, self._position, written, os.POSIX_FADV_DONTNEED)
            self._position, content = self._position + written, content[written:]

    def finish(self) -> None:
        os.fsync(self._descriptor)

    def close(self) -> None:
        os.close(self._descriptor)


class TensorFileWriter:
    """A context manager that takes the declared tensors in the order of `entries`, and syncs the file at its end."""

    def __init__(
        self, path: AnyPath, tensors: Mapping[str, tuple[Shape, torch.dtype]], metadata: Mapping[str, str] | None = None
    ) -> None:
        header: dict[str, object] = {"__metadata__": {"format": "pt", **(metadata or {})}}
        starts, end = {}, 0
        # Widest elements first keeps every tensor aligned.
        for name, (shape, dtype) in sorted(tensors.items(), key=lambda item: -item[1][1].itemsize):
            starts[name], end = end, end + math.prod(shape) * dtype.itemsize
            header[name] = {"dtype": DTYPE_NAMES[dtype], "shape": list(shape), "data_offsets": [starts[name], end]}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self.header = len(text).to_bytes(8, "little") + text
        self.entries = {
            name: Entry(tuple(tensors[name][0]), tensors[name][1], len(self.header) + start)
            for name, start in starts.items()
        }
        self.size = len(self.header) + end
        self._unwritten = iter(self.entries)
        self._file = path.upload() if isinstance(path, Url) else _DiskFile(path)

    def write(self, name: str, tensor: Tensor) -> memoryview:
        """Write a tensor, cast to its declared dtype, and return the bytes written."""
        entry = self._next_entry(name)
        if tuple(tensor.shape) != entry.shape:
            raise ValueError(f"{name} was declared as {entry.shape} but is {tuple(tensor.shape)}")
        content = raw_bytes(tensor.to("cpu", entry.dtype).contiguous())
        self._file.write(content)
        return content

    def write_slabs(self, name: str, slabs: Iterable[Tensor]) -> None:
        """Write a tensor that comes as consecutive runs of its first dimension."""
        entry, written = self._next_entry(name), 0
        for slab in slabs:
            self._file.write(content := raw_bytes(slab.to("cpu", entry.dtype).contiguous()))
            written += len(content)
        if written != entry.nbytes:
            raise ValueError(f"{name} was declared with {entry.nbytes} bytes but has {written}")

    def _next_entry(self, name: str) -> Entry:
        if name != next(self._unwritten, None):
            raise ValueError(f"{name} is not the next tensor of its file")
        return self.entries[name]

    def __enter__(self) -> "TensorFileWriter":
        try:
            self._file.write(memoryview(self.header))
        except BaseException:
            self._file.close()
            raise
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        with closing(self._file):
            if error is None:
                if missing := next(self._unwritten, None):
                    raise ValueError(f"{missing} was declared but never written")
                self._file.finish()


class TensorFile:
    """A file's header. No descriptor or mapping is held between reads."""

    def __init__(self, path: AnyPath) -> None:
        self.path = path
        length = int.from_bytes(read_range(path, 0, 8), "little")
        size = path.stat().st_size
        if length > min(MAX_HEADER_BYTES, size - 8):
            raise DamagedCheckpointError(f"{path} is cut short, or is no safetensors file.")
        self.entries: dict[str, Entry] = {}
        try:
            header = json.loads(bytes(read_range(path, 8, length)))
            self.metadata: dict[str, str] = header.pop("__metadata__", None) or {}
            for name, fields in header.items():
                if fields["dtype"] not in DTYPES:
                    raise DamagedCheckpointError(f"{path}: {name} has the unsupported dtype {fields['dtype']}.")
                start, stop = map(int, fields["data_offsets"])
                entry = Entry(tuple(map(int, fields["shape"])), DTYPES[fields["dtype"]], 8 + length + start)
                if min((start, *entry.shape)) < 0 or entry.nbytes != stop - start or 8 + length + stop > size:
                    raise DamagedCheckpointError(f"{path} is cut short or damaged: {name} does not fit in it.")
                self.entries[name] = entry
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
            raise DamagedCheckpointError(f"{path} has a damaged header.") from None

    def copy_to(self, name: str, box: Box, out: Tensor) -> None:
        """Fill `out`: [*box.size] with a box of a tensor."""
        entry = self.entries[name]
        if len(entry.shape) < 3 or box.size[1] == entry.shape[1]:
            read_box(self.path, entry, box, out)
            return
        # Matrix by matrix, since `read_box` reads all of each index of the first dimension.
        for index, into in zip(box.along(0), out):
            matrix = Entry(entry.shape[1:], entry.dtype, entry.start + index * (entry.nbytes // entry.shape[0]))
            read_box(self.path, matrix, Box(box.offset[1:], box.size[1:]), into)

    def read(self, name: str) -> Tensor:
        entry = self.entries[name]
        out = torch.empty(entry.shape, dtype=entry.dtype)
        self.copy_to(name, Box.whole(entry.shape), out)
        return out


def read_box(path: AnyPath, entry: Entry, box: Box, out: Tensor, checksums: str | None = None) -> None:
    """Fill `out`: [*box.size] with a box of a stored tensor, verifying the blocks read against `checksums`."""
    if not box.numel:
        return
    if box.size == entry.shape and out.is_cpu and out.dtype == entry.dtype and out.is_contiguous():
        _read_blocks(path, entry, 0, raw_bytes(out), checksums)
        return
    shape = entry.shape or (1,)
    if not entry.shape:
        box, out = Box.whole(shape), out[None]
    row_bytes, rows = entry.nbytes // shape[0], box.along(0)
    step = min(len(rows), max(1, _READ_BYTES // row_bytes))
    block = 1 if checksums is None else BLOCK_BYTES
    scratch = torch.empty(min(entry.nbytes, step * row_bytes + 2 * block), dtype=torch.uint8)
    for index in range(0, len(rows), step):
        some = rows[index : index + step]
        start, stop = some.start * row_bytes, some.stop * row_bytes
        first, last = start - start % block, min(entry.nbytes, stop + -stop % block)
        _read_blocks(path, entry, first, raw_bytes(scratch[: last - first]), checksums)
        values = scratch[start - first : stop - first].view(entry.dtype).view(len(some), *shape[1:])
        out[index : index + step].copy_(values[box.narrow(0, some).within(Box.whole(shape).narrow(0, some))])


def read_range(path: AnyPath, start: int, length: int) -> memoryview:
    content = memoryview(bytearray(length))
    _read_into(path, start, content)
    return content


def _read_blocks(path: AnyPath, entry: Entry, first: int, content: memoryview, checksums: str | None) -> None:
    def read(start: int) -> None:
        # A few blocks at a time, so that they are hashed while they are still in the processor's cache.
        blocks = content[start : start + 4 * BLOCK_BYTES]
        _read_into(path, entry.start + first + start, blocks)
        at = (first + start) // BLOCK_BYTES * DIGEST_LENGTH
        if checksums is not None and not checksums.startswith(block_checksums(blocks), at):
            raise DamagedCheckpointError(f"{path} is damaged: wrong checksum after byte {entry.start + first + start}.")

    for_each(path, read, range(0, len(content), 4 * BLOCK_BYTES))


def _read_into(path: AnyPath, start: int, content: memoryview) -> None:
    def read() -> int:
        if isinstance(path, Url):
            found = path.read_range(start, len(content))
            content[: len(found)] = found
            return len(found)
        with path.open("rb") as file:
            file.seek(start)
            return file.readinto(content)

    try:
        if retried(path, read) != len(content):
            raise DamagedCheckpointError(f"{path} is cut short.")
    except OSError as error:
        raise DamagedCheckpointError(f"{path} cannot be read ({error.strerror}).") from None
