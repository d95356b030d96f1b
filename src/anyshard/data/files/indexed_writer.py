"""Writing PREFIX.bin and PREFIX.idx byte for byte as Megatron does, in constant memory, whole or not at all."""

import array
import os
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Self

import numpy as np
from numpy.typing import DTypeLike

from anyshard.data.files.indexed import DTYPES, HEADER, MAGIC, Corpus
from anyshard.errors import InputError

_LONGEST_SEQUENCE = (1 << 31) - 1
_CHUNK = 1 << 16


def dtype_for(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size < 65500 else "<i4")


class IndexedWriter:
    """A context manager. Nothing appears under the prefix until `commit`."""

    def __init__(self, prefix: str | Path, dtype: DTypeLike) -> None:
        self.prefix, self.dtype = str(prefix), np.dtype(dtype)
        self.sequences = self.documents = self.tokens = 0
        self._open_length = 0
        self._lengths, self._boundaries = array.array("i"), array.array("q", [0])

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._data, self._index = (self._create(stack, suffix) for suffix in ("bin", "idx"))
            folder = Path(self.prefix).parent
            self._spills = [stack.enter_context(tempfile.TemporaryFile(dir=folder)) for _ in range(2)]
            self._cleanup = stack.pop_all()
        return self

    def _create(self, stack: ExitStack, suffix: str) -> IO[bytes]:
        path = Path(f"{self.prefix}.{suffix}.{os.urandom(4).hex()}.partial")
        file = path.open("wb", buffering=1 << 20)
        stack.callback(path.unlink, missing_ok=True)
        stack.callback(_close_quietly, file)
        return file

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
        lengths.seek(0)
        shutil.copyfileobj(lengths, self._index)
        lengths.seek(0)
        offset = 0
        while block := lengths.read(4 * _CHUNK):
            sizes = np.frombuffer(block, "<i4").astype("<i8") * self.dtype.itemsize
            self._index.write((offset + sizes.cumsum() - sizes).tobytes())
            offset += int(sizes.sum())
        boundaries.seek(0)
        shutil.copyfileobj(boundaries, self._index)
        for file in (self._data, self._index):
            file.flush()
            os.fsync(file.fileno())
        # An old index must never be seen beside the new tokens.
        Path(f"{self.prefix}.idx").unlink(missing_ok=True)
        os.replace(self._data.name, f"{self.prefix}.bin")
        os.replace(self._index.name, f"{self.prefix}.idx")


def _close_quietly(file: IO[bytes]) -> None:
    # On a full disk, closing fails again and would hide the first error.
    with suppress(OSError):
        file.close()
