"""Megatron's indexed datasets, PREFIX.bin and PREFIX.idx, read in place. Opening one takes constant time."""

import dataclasses
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from anyshard.data.files.cache import Cache, digest
from anyshard.data.files.mapped import FileArray, Stamp, changed, map_file, stamp_of
from anyshard.data.files.remote import ObjectArray
from anyshard.errors import InputError
from anyshard.store.paths import AnyPath, path_of
from anyshard.store.url import Url

MAGIC = b"MMIDIDX\0\0"
HEADER = struct.Struct("<9sQBQQ")
DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}
_OLD_MAGIC = b"TNTIDX\0\0"
_OLD_HEADER = struct.Struct("<8s6Q")
_BLOCKS, _BLOCK_LENGTH = 64, 1 << 15


def spread(array: np.ndarray | FileArray | ObjectArray) -> list[np.ndarray]:
    """Return all of a short array, or evenly spaced blocks of a long one, its two ends included."""
    parts = [slice(None)]
    if len(array) > _BLOCKS * _BLOCK_LENGTH:
        step = (len(array) - _BLOCK_LENGTH) / (_BLOCKS - 1)
        parts = [slice(start, start + _BLOCK_LENGTH) for start in (round(block * step) for block in range(_BLOCKS))]
    return array.remembered(parts) if isinstance(array, ObjectArray) else [array[part] for part in parts]


@dataclass(frozen=True)
class Corpus:
    """Sequences of tokens, back to back. A document is a run of sequences."""

    name: str
    tokens: np.ndarray | FileArray | ObjectArray
    lengths: np.ndarray
    """[sequences], in tokens."""
    offsets: np.ndarray
    """[sequences], where each begins, in `offset_unit`s per token."""
    boundaries: np.ndarray
    """[documents + 1]: 0, then one past each document's last sequence."""
    offset_unit: int = 1
    stamps: dict[Path, Stamp] = field(default_factory=dict)
    """Of a user's files, when they were last known to hold this content."""

    @property
    def documents(self) -> int:
        return len(self.boundaries) - 1

    def start(self, sequence: int) -> int:
        """Return the place of a sequence's first token; the sequence after the last begins at the end."""
        return int(self.offsets[sequence]) // self.offset_unit if sequence < len(self.lengths) else len(self.tokens)

    def starts(self, sequences: np.ndarray) -> np.ndarray:
        inside = self.offsets[np.minimum(sequences, len(self.lengths) - 1)] // self.offset_unit
        return np.where(sequences < len(self.lengths), inside, len(self.tokens))

    def sequence(self, number: int) -> np.ndarray:
        start = self.start(number)
        return self.tokens[start : start + int(self.lengths[number])]

    def document(self, number: int) -> list[np.ndarray]:
        first, last = self.boundaries[number : number + 2]
        tokens = self.tokens[self.start(first) : self.start(last)]
        return np.split(tokens, self.lengths[first : last - 1].cumsum()) if last > first else []

    def check_unchanged(self) -> None:
        """Raise if the files now hold something else. Files that were only touched, or copied again, do not."""
        for path, stamp in list(self.stamps.items()):
            try:
                if stamp_of(path) == stamp:
                    continue
                now = open_users_files(path.with_suffix(""))
            except FileNotFoundError:
                continue  # It can still be read if it is open, and reading will tell.
            except InputError:
                raise changed(path) from None
            if now.fingerprint != self.fingerprint:
                raise changed(path)
            self.stamps.update(now.stamps)

    @cached_property
    def fingerprint(self) -> str:
        """The identity of the content, whatever its dtype. Of a large corpus, only spread blocks are hashed."""
        arrays = (self.tokens, self.lengths, self.boundaries)
        blocks = [digest(block.astype(np.int64).tobytes()) for array in arrays for block in spread(array)]
        return digest([len(array) for array in arrays], blocks)


def check_ids(tokens: np.ndarray, vocab_size: int | None, name: str) -> None:
    if len(tokens) and not 0 <= tokens.min() <= tokens.max() < (vocab_size or np.inf):
        worst = tokens.max() if tokens.min() >= 0 else tokens.min()
        raise InputError(
            f"{name} holds token id {worst}, beyond the vocabulary ({vocab_size} ids); "
            "use the tokenizer and model that the data was made for."
        )


def open_indexed(prefix: str | Path, cache_path: str | None = None) -> Corpus:
    """Of a dataset in a store, the index is copied to the cache, and the tokens stay where they are."""
    index_path, data_path, cache = path_of(f"{prefix}.idx"), path_of(f"{prefix}.bin"), Cache.at(cache_path)
    with _needed(index_path):
        index = map_file(cache.local(index_path))
    with _needed(data_path):
        data = ObjectArray(data_path, cache) if isinstance(data_path, Url) else map_file(data_path)
    magic = index[: len(MAGIC)].tobytes()
    if magic == MAGIC:
        corpus = _read_mmap(index_path, index, data)
    elif magic.startswith(_OLD_MAGIC):
        corpus = _read_lazy(index_path, index, data)
    else:
        raise InputError(
            f"{index_path} is not a Megatron index: it begins with {magic!r}, not MMIDIDX or TNTIDX. "
            "Make one with `anyshard preprocess`."
        )
    consistent = corpus.start(0) == 0 and corpus.boundaries[0] == 0 and corpus.boundaries[-1] == len(corpus.lengths)
    for offsets, lengths in zip(spread(corpus.offsets), spread(corpus.lengths)):
        steps = lengths[:-1].astype(np.int64) * corpus.offset_unit
        consistent = consistent and (lengths >= 0).all() and np.array_equal(np.diff(offsets), steps)
    if not consistent or any((block[1:] < block[:-1]).any() for block in spread(corpus.boundaries)):
        raise InputError(f"{index_path} is damaged: its offsets and lengths disagree. Copy or preprocess it again.")
    return corpus


def open_users_files(prefix: str | Path, cache_path: str | None = None) -> Corpus:
    """Open a dataset that others may change while it is in use."""
    mapped = open_indexed(prefix, cache_path)
    if isinstance(mapped.tokens, ObjectArray):
        return mapped
    paths = [Path(mapped.name), Path(mapped.name).with_suffix(".idx")]
    tokens = FileArray(paths[0], mapped.tokens.dtype, len(mapped.tokens))
    corpus = dataclasses.replace(mapped, tokens=tokens, stamps={path: stamp_of(path) for path in paths})
    _ = corpus.fingerprint  # Taken now, to compare with later.
    return corpus


@contextmanager
def _needed(path: AnyPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}); a dataset needs its .bin and .idx.") from None


def _arrays(path: AnyPath, index: np.ndarray, start: int, *shapes: tuple[str, int]) -> list[np.ndarray]:
    arrays = []
    for dtype, count in shapes:
        end = start + count * np.dtype(dtype).itemsize
        if end > len(index):
            raise InputError(f"{path} is truncated at {len(index):,} bytes; copy or preprocess it again.")
        arrays.append(index[start:end].view(dtype))
        start = end
    return arrays


def _dtype(path: AnyPath, version: int, code: int) -> np.dtype:
    if version != 1 or code not in DTYPES:
        raise InputError(f"{path} has version {version} and dtype code {code}; only version 1, codes 1 to 8, exist.")
    return np.dtype(DTYPES[code])


def _read_mmap(path: AnyPath, index: np.ndarray, data: np.ndarray | ObjectArray) -> Corpus:
    _, version, code, count, bounds = HEADER.unpack(_arrays(path, index, 0, ("u1", HEADER.size))[0].tobytes())
    dtype = _dtype(path, version, code)
    lengths, offsets, boundaries = _arrays(path, index, HEADER.size, ("<i4", count), ("<i8", count), ("<i8", bounds))
    if code == 7 and count and int(offsets[-1]) + 8 * int(lengths[-1]) == len(data):
        dtype = np.dtype("<f8")  # The forks' meaning of this code.
    return _corpus(path, data, dtype, lengths, offsets, boundaries, dtype.itemsize)


def _read_lazy(path: AnyPath, index: np.ndarray, data: np.ndarray | ObjectArray) -> Corpus:
    header = _arrays(path, index, 0, ("u1", _OLD_HEADER.size))[0].tobytes()
    _, version, code, width, count, sizes, bounds = _OLD_HEADER.unpack(header)
    dtype = np.dtype("<f8") if (code, width) == (7, 8) else _dtype(path, version, code)
    if sizes != count:
        raise InputError(f"{path} holds arrays of several dimensions, not lists of tokens.")
    shapes = [("<i8", length) for length in (count + 1, count + 1, sizes, bounds)]
    _, offsets, lengths, boundaries = _arrays(path, index, _OLD_HEADER.size, *shapes)
    return _corpus(path, data, dtype, lengths, offsets[:-1], boundaries, 1)


def _corpus(
    index_path: AnyPath,
    data: np.ndarray | ObjectArray,
    dtype: np.dtype,
    lengths: np.ndarray,
    offsets: np.ndarray,
    boundaries: np.ndarray,
    unit: int,
) -> Corpus:
    path = index_path.with_suffix(".bin")
    size = (int(offsets[-1]) // unit + int(lengths[-1])) * dtype.itemsize if len(lengths) else 0
    if size != len(data):
        problem = "is truncated" if size > len(data) else "does not belong to its index"
        raise InputError(
            f"{path} {problem}: it has {len(data):,} bytes and {index_path.name} expects {size:,}. "
            "Copy or preprocess it again."
        )
    if len(boundaries) <= 1:  # Some writers never close a document.
        boundaries = np.arange(len(lengths) + 1)
    elif boundaries[-1] < len(lengths):
        boundaries = np.append(boundaries, len(lengths))
    return Corpus(str(path), data.view(dtype), lengths, offsets, boundaries, unit)
