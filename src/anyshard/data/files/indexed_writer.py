"""Writing PREFIX.bin and PREFIX.idx byte for byte as Megatron does, in constant memory, whole or not at all."""

import array
import os
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import IO, Self

import numpy as np
from numpy.typing import DTypeLike

from anyshard.data.files.indexed import DTYPES, HEADER, MAGIC, Corpus
from anyshard.errors import InputError
from anyshard.store.client import Upload
from anyshard.store.paths import AnyPath, path_of
from anyshard.store.url import Url

_LONGEST_SEQUENCE = (1 << 31) - 1
_CHUNK = 1 << 16


def dtype_for(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size < 65500 else "<i4")


class IndexedWriter:
    """A context manager. Nothing appears under the prefix until `commit`."""

    def __init__(self, prefix: str | Path, dtype: DTypeLike) -> None:
        self.prefix, self.dtype = str(prefix), np.dtype(dtype)
        self._paths = path_of(f"{prefix}.bin"), path_of(f"{prefix}.idx")
        self.sequences = self.documents = self.tokens = 0
        self._open_length = 0
        self._lengths, self._boundaries = array.array("i"), array.array("q", [0])

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._data, self._index = (stack.enter_context(closing(_create(path))) for path in self._paths)
            folder = None if isinstance(self._paths[0], Url) else self._paths[0].parent
            self._spills = [stack.enter_context(tempfile.TemporaryFile(dir=folder)) for _ in range(2)]
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def add(self, ids: Sequence[int] | np.ndarray, *, close: bool = True) -> None:
        """Append tokens as a sequence. Without `close`, the next tokens continue the same sequence."""
        if self._open_length + len(ids) > _LONGEST_SEQUENCE:
            self.add([])
        self._data.write(np.ascontiguousarray(ids, self.dtype).data)
        self.tokens += len(ids)
        self._open_length += len(ids)
        if close:
            self._lengths.append(self._open_length)
            self.sequences += 1
            self._open_length = 0

    def end_document(self) -> None:
        self._boundaries.append(self.sequences)
        self.documents += 1
        if len(self._lengths) + len(self._boundaries) > _CHUNK:
            self._spill()

    def _spill(self) -> None:
        for values, file in zip((self._lengths, self._boundaries), self._spills):
            file.write(values.tobytes())
            del values[:]

    def add_corpus(self, corpus: Corpus) -> None:
        if not np.can_cast(corpus.tokens.dtype, self.dtype):
            raise InputError(f"{corpus.name} holds {corpus.tokens.dtype}, which {self.dtype} cannot hold.")
        self._spill()
        copies = (
            (corpus.tokens, self._data, self.dtype, 0),
            (corpus.lengths, self._spills[0], np.dtype("<i4"), 0),
            (corpus.boundaries[1:], self._spills[1], np.dtype("<i8"), self.sequences),
        )
        for values, file, dtype, shift in copies:
            for start in range(0, len(values), _CHUNK):
                file.write((values[start : start + _CHUNK].astype(dtype) + shift).tobytes())
        self.sequences += len(corpus.lengths)
        self.documents += corpus.documents
        self.tokens += len(corpus.tokens)

    def commit(self) -> None:
        if self._open_length:
            self.add([])
            self.end_document()
        self._spill()
        lengths, boundaries = self._spills
        code = next(code for code, dtype in DTYPES.items() if np.dtype(dtype) == self.dtype)
        self._index.write(HEADER.pack(MAGIC, 1, code, self.sequences, self.documents + 1))
        self._copy_to_index(lengths)
        lengths.seek(0)
        offset = 0
        while block := lengths.read(4 * _CHUNK):
            sizes = np.frombuffer(block, "<i4").astype("<i8") * self.dtype.itemsize
            self._index.write((offset + sizes.cumsum() - sizes).tobytes())
            offset += int(sizes.sum())
        self._copy_to_index(boundaries)
        for file in (self._data, self._index):
            if isinstance(file, _PartialFile):
                file.sync()
        # An old index must never be seen beside the new tokens.
        self._paths[1].unlink(missing_ok=True)
        self._data.finish()
        self._index.finish()

    def _copy_to_index(self, spill: IO[bytes]) -> None:
        spill.seek(0)
        while block := spill.read(_CHUNK):
            self._index.write(block)


def _create(path: AnyPath) -> Upload:
    return path.upload() if isinstance(path, Url) else _PartialFile(path)


class _PartialFile:
    """As an `Upload`."""

    def __init__(self, path: Path) -> None:
        self._path, self._partial = path, Path(f"{path}.{os.urandom(4).hex()}.partial")
        self._file = self._partial.open("wb", buffering=1 << 20)
        self.write = self._file.write

    def sync(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())

    def finish(self) -> None:
        os.replace(self._partial, self._path)

    def close(self) -> None:
        # On a full disk, closing fails again and would hide the first error.
        with suppress(OSError):
            self._file.close()
        self._partial.unlink(missing_ok=True)
