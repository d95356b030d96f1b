"""Reading what `torch.save` wrote, in its zip format or the one before it, without touching tensor data."""

import io
import math
import mmap
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO

import torch
from torch import Tensor

from anyshard.checkpoint.megatron.unpickle import Global, PickleError, unpickle
from anyshard.data.files.cache import local_file
from anyshard.errors import DamagedCheckpointError
from anyshard.layout.boxes import Shape
from anyshard.retry import is_lasting, retried, unreadable
from anyshard.store.paths import AnyPath

STORAGE_CLASSES = {
    torch.float64: "DoubleStorage",
    torch.float32: "FloatStorage",
    torch.float16: "HalfStorage",
    torch.bfloat16: "BFloat16Storage",
    torch.int64: "LongStorage",
    torch.int32: "IntStorage",
    torch.int16: "ShortStorage",
    torch.uint8: "ByteStorage",
    torch.bool: "BoolStorage",
}
_DTYPES = {name: dtype for dtype, storage in STORAGE_CLASSES.items() for name in (storage, str(dtype).split(".")[1])}
_OLD_FORMAT_MAGIC = 0x1950A86A20F9469CFC6C
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_MAX_PICKLE_BYTES = 1 << 28
_BLOCK = 1 << 22


@contextmanager
def reading(path: AnyPath) -> Iterator[None]:
    """Blame `path` if it cannot be read, or if what it holds has not the expected structure."""
    try:
        yield
    except FileNotFoundError:
        raise DamagedCheckpointError(f"{path} is missing; restore it, or use another iteration.") from None
    except OSError as error:
        if is_lasting(error):
            raise DamagedCheckpointError(f"{path} cannot be read ({error.strerror or error}).") from None
        raise unreadable(path, error) from None
    except (PickleError, zipfile.BadZipFile, NotImplementedError) as error:
        raise damaged(path, str(error)) from None
    except KeyError as error:
        raise damaged(path, f"it lacks the entry {error!s:.200}") from None
    except (IndexError, TypeError, ValueError, AttributeError, ArithmeticError, struct.error) as error:
        raise damaged(path, f"it is not laid out as Megatron writes it ({error!s:.200})") from error


def damaged(path: AnyPath, cause: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"{path} is damaged: {cause}. Restore it, or use another iteration.")


def dtype_named(value: Any) -> torch.dtype | None:
    """Return the dtype that a pickled dtype or storage class stands for."""
    return _DTYPES.get(value.name.rpartition(".")[2]) if isinstance(value, Global) else None


@dataclass(eq=False)
class _Storage:
    path: AnyPath
    dtype: torch.dtype
    numel: int
    position: int = -1
    """Of the data in the file; if `header`, of the zip header before the data."""
    header: bool = False


@dataclass(frozen=True, eq=False)
class StoredTensor:
    storage: _Storage
    offset: int
    shape: Shape
    stride: Shape

    @property
    def dtype(self) -> torch.dtype:
        return self.storage.dtype

    @property
    def span(self) -> int:
        """Elements of the storage from this tensor's first to its last."""
        return 1 + sum((size - 1) * step for size, step in zip(self.shape, self.stride)) if all(self.shape) else 0

    def load(self) -> Tensor:
        """Map the tensor into memory. Its pages leave the process again with the result."""
        if not self.span:
            return torch.empty(self.shape, dtype=self.dtype)
        storage, width = self.storage, self.dtype.itemsize

        def map_pages() -> tuple[mmap.mmap, int]:
            with local_file(storage.path).open("rb", buffering=0) as file:
                start = _data_start(file, storage.position) if storage.header else storage.position
                start += self.offset * width
                skip = start % mmap.ALLOCATIONGRANULARITY
                length = skip + self.span * width
                return mmap.mmap(file.fileno(), length, access=mmap.ACCESS_COPY, offset=start - skip), skip

        with reading(storage.path):
            pages, skip = retried(storage.path, map_pages)
        return torch.frombuffer(pages, dtype=self.dtype, offset=skip).as_strided(self.shape, self.stride)


@dataclass(frozen=True)
class Archive:
    """One `torch.save`: a whole file, or `length` bytes of it from `start` on."""

    path: AnyPath
    start: int = 0
    length: int | None = None

    def load(self) -> Any:
        """Return the saved value, with a StoredTensor for each tensor and stand-ins for all classes."""

        def read() -> Any:
            with self.path.open("rb") as file:
                entries = self._entries(file)
                return self._load_old() if entries is None else self._load_zip(file, entries)

        with reading(self.path):
            return retried(self.path, read)

    def check(self) -> None:
        """Compare every byte with the checksums of the zip format. The format before it has none."""
        with reading(self.path), self.path.open("rb") as file:
            for entry in (self._entries(file) or {}).values():
                for _ in self._blocks(file, entry):
                    pass

    def _entries(self, file: BinaryIO) -> dict[str, zipfile.ZipInfo] | None:
        size = file.seek(0, io.SEEK_END)
        end = size if self.length is None else self.start + self.length
        file.seek(self.start)
        magic = file.read(2)
        if end > size or len(magic) < 2:
            raise damaged(self.path, f"it is cut short at {size} bytes")
        if magic[0] == 0x80 and self.length is None:
            return None
        if magic != b"PK":
            raise damaged(self.path, f"what is at byte {self.start} was not written by torch.save")
        try:
            listed = zipfile.ZipFile(_Window(file, self.start, end - self.start)).infolist()
        except zipfile.BadZipFile:
            raise damaged(self.path, "it is cut short, or its zip directory is unreadable") from None
        if any(entry.compress_type for entry in listed):
            raise damaged(self.path, "it has compressed entries, which torch.save never writes")
        if sum(entry.file_size for entry in listed) > end - self.start or any(
            not 0 <= entry.header_offset <= end - self.start - entry.file_size for entry in listed
        ):
            raise damaged(self.path, "its zip directory lists more bytes than there are")
        return {entry.filename.partition("/")[2]: entry for entry in listed}

    def _blocks(self, file: BinaryIO, entry: zipfile.ZipInfo) -> Iterator[bytes]:
        file.seek(_data_start(file, self.start + entry.header_offset))
        checksum = 0
        for done in range(0, entry.file_size, _BLOCK):
            block = file.read(min(_BLOCK, entry.file_size - done))
            checksum = zlib.crc32(block, checksum)
            yield block
        # torch.save can be told to leave its checksums at zero.
        if entry.CRC not in (0, checksum):
            raise damaged(self.path, f"its entry {entry.filename:.200} does not match its checksum")

    def _load_zip(self, file: BinaryIO, entries: dict[str, zipfile.ZipInfo]) -> Any:
        def content(name: str) -> bytes:
            if entries[name].file_size > _MAX_PICKLE_BYTES:
                raise damaged(self.path, f"its {name} is far larger than any checkpoint's")
            return b"".join(self._blocks(file, entries[name]))

        def locate(identity: Any) -> _Storage | None:
            key, storage = self._storage(identity)
            if storage:
                entry = entries.get(f"data/{key}")
                if entry is None or entry.file_size < storage.numel * storage.dtype.itemsize:
                    raise PickleError(f"the data of its tensor {key} is missing")
                storage.position, storage.header = self.start + entry.header_offset, True
            return storage

        if "byteorder" in entries and content("byteorder") != b"little":
            raise damaged(self.path, "its numbers are not little-endian")
        return unpickle(content("data.pkl"), builders=BUILDERS, persistent=locate)[0]

    def _load_old(self) -> Any:
        """Before PyTorch 1.6: five pickles, then each storage after its length."""
        storages: dict[str, _Storage] = {}

        def declare(identity: Any) -> _Storage | None:
            key, storage = self._storage(identity)
            return storage and storages.setdefault(key, storage)

        with (
            local_file(self.path).open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
        ):
            magic, position = unpickle(data)
            if not isinstance(magic, int) or magic != _OLD_FORMAT_MAGIC:
                raise damaged(self.path, "it was not written by torch.save")
            for _ in ("format version", "platform"):
                position = unpickle(data, position)[1]
            value, position = unpickle(data, position, builders=BUILDERS, persistent=declare)
            keys, position = unpickle(data, position)
            for key in keys:
                storage = storages.pop(key if isinstance(key, str) else "")
                storage.position = position + 8
                position = storage.position + storage.numel * storage.dtype.itemsize
            if storages or position > len(data):
                raise damaged(self.path, f"it is cut short at {len(data)} bytes")
        return value

    def _storage(self, identity: Any) -> tuple[str, _Storage | None]:
        """Parse a persistent id. Storages of other types than weights have, such as FP8, are passed over."""
        dtype = dtype_named(identity[1])
        if dtype is None:
            return "", None
        _, _, key, _, numel = identity[:5]
        if not (isinstance(key, str) and len(key) < 64 and isinstance(numel, int) and numel >= 0):
            raise ValueError
        return key, _Storage(self.path, dtype, numel)


class _Window(io.RawIOBase):
    """A range of a file, as a file."""

    def __init__(self, file: BinaryIO, start: int, length: int) -> None:
        self.file, self.start, self.length, self.position = file, start, length, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self.position, self.length)[whence]
        if position < 0:
            raise OSError("a position before the start")
        self.position = position
        return position

    def read(self, size: int = -1) -> bytes:
        left = max(0, self.length - self.position)
        self.file.seek(self.start + self.position)
        data = self.file.read(left if size < 0 else min(size, left))
        self.position += len(data)
        return data


def _data_start(file: BinaryIO, header: int) -> int:
    file.seek(header)
    signature, name_length, extra_length = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
    if signature != b"PK\x03\x04":
        raise zipfile.BadZipFile(f"there is no zip header at byte {header}")
    return header + _LOCAL_HEADER.size + name_length + extra_length


def _shape(sizes: Any) -> Shape:
    if len(sizes) > 8 or not all(type(size) is int and 0 <= size < 1 << 60 for size in sizes):
        raise ValueError
    return tuple(sizes)


def _tensor(storage: Any, offset: Any, shape: Any, stride: Any, *_: Any) -> StoredTensor | None:
    if not isinstance(storage, _Storage):
        return None
    tensor = StoredTensor(storage, _shape([offset])[0], _shape(shape), _shape(stride))
    # The second test refuses a few bytes that pose as a huge tensor by a stride of zero.
    if len(shape) != len(stride) or max(offset + tensor.span, math.prod(tensor.shape)) > storage.numel:
        raise PickleError("one of its tensors is larger than its data")
    return tensor


def _tensor_subclass(rebuild: Any, _kind: Any, args: Any, _state: Any) -> StoredTensor | None:
    return _tensor(*args[:4]) if rebuild == Global("torch._utils._rebuild_tensor_v2") else None


BUILDERS: dict[str, Callable[..., Any]] = {
    "torch.Size": _shape,
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_parameter": lambda data, *_: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
    "torch._tensor._rebuild_from_type_v2": _tensor_subclass,
}
