"""The index of a PyTorch distributed checkpoint: which box of which tensor lies where."""

import math
import mmap
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from anyshard.checkpoint.megatron.archive import BUILDERS, Archive, StoredTensor, damaged, dtype_named, reading
from anyshard.checkpoint.megatron.unpickle import attributes, unpickle
from anyshard.data.files.cache import local_file
from anyshard.layout.boxes import Box, Shape
from anyshard.store.paths import AnyPath

INDEX_FILE = ".metadata"
_MAX_OPCODES = 200_000_000
"""About 150 for each chunk, and each of a large mixture's 20,000 experts has a dozen or two of them."""


@dataclass(frozen=True)
class Chunk:
    box: Box
    dtype: torch.dtype
    archive: Archive

    @cached_property
    def _stored(self) -> StoredTensor:
        tensor = self.archive.load()
        if not isinstance(tensor, StoredTensor) or (tensor.shape, tensor.dtype) != (self.box.size, self.dtype):
            raise damaged(self.archive.path, f"what is at byte {self.archive.start} is not what {INDEX_FILE} lists")
        return tensor

    def load(self) -> Tensor:
        return self._stored.load()


@dataclass(frozen=True)
class ChunkedTensor:
    shape: Shape
    chunks: list[Chunk]
    unflattened_shape: Shape | None = None
    """If set, `shape` is (shards along each axis of this shape..., elements of one shard)."""


@dataclass(frozen=True)
class Index:
    tensors: dict[str, ChunkedTensor]
    objects: dict[str, Archive]
    written_to: str
    """The folder's name when it was saved, if that is recorded."""

    @property
    def archives(self) -> list[Archive]:
        return [chunk.archive for tensor in self.tensors.values() for chunk in tensor.chunks] + [*self.objects.values()]


def read_index(folder: AnyPath) -> Index:
    path = folder / INDEX_FILE
    with reading(path):
        with local_file(path).open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            metadata = attributes(unpickle(data, builders=BUILDERS, max_opcodes=_MAX_OPCODES)[0])
        archives = dict(_locate(folder, *entry) for entry in metadata["storage_data"].items())
        _check_lengths(list(archives.values()))
        tensors, objects = {}, {}
        for key, entry in metadata["state_dict_metadata"].items():
            if "chunks" in attributes(entry):
                extra = (metadata.get("mcore_data") or {}).get(key, {})
                tensors[_text(key)] = _tensor(key, attributes(entry), archives, extra)
            else:
                objects[_text(key)] = archives[key, None]
        origin = attributes(metadata.get("storage_meta")).get("checkpoint_id")
    return Index(tensors, objects, Path(origin).name if isinstance(origin, str) else "")


def _locate(folder: AnyPath, index: Any, place: Any) -> tuple[tuple[str, Shape | None], Archive]:
    index, place = attributes(index), attributes(place)
    name, start, length = _text(place["relative_path"]), *_shape((place["offset"], place["length"]))
    if Path(name).name != name:
        raise ValueError(f"it points to {name}, outside its folder")
    if place.get("transform_descriptors"):
        raise ValueError("its chunks are compressed or encrypted")
    offset = None if index.get("offset") is None else _shape(index["offset"])
    return (_text(index["fqn"]), offset), Archive(folder / name, start, length)


def _check_lengths(archives: list[Archive]) -> None:
    needed: dict[AnyPath, int] = {}
    for archive in archives:
        needed[archive.path] = max(needed.get(archive.path, 0), archive.start + (archive.length or 0))
    for path, length in needed.items():
        with reading(path):
            if (size := path.stat().st_size) < length:
                raise damaged(path, f"it is cut short, at {size} of {length} bytes")


def _tensor(key: str, entry: Any, archives: dict[tuple[str, Shape | None], Archive], extra: Any) -> ChunkedTensor:
    properties, shape = entry["properties"], _shape(entry["size"])
    dtype = dtype_named(attributes(properties).get("dtype") or properties.state[0])
    if dtype is None:
        raise ValueError(f"{key} has a type that weights do not have")
    chunks = []
    for listed in map(attributes, entry["chunks"]):
        box = Box(_shape(listed["offsets"]), _shape(listed["sizes"]))
        if not box.numel:
            continue
        archive = archives.pop((key, box.offset))
        fits = len(box.offset) == len(box.size) == len(shape) and box.intersect(Box.whole(shape)) == box
        if not fits or box.numel * dtype.itemsize > (archive.length or 0):
            raise ValueError(f"a chunk of {key} is larger than its tensor or its data")
        chunks.append(Chunk(box, dtype, archive))
    if math.prod(shape) and not chunks:
        raise ValueError(f"{key} has no chunks")
    unflattened = extra.get("nd_reformulated_orig_global_shape")
    return ChunkedTensor(shape, chunks, None if unflattened is None else _shape(unflattened))


def _shape(value: Any) -> Shape:
    shape: Shape = BUILDERS["torch.Size"](value)
    return shape


def _text(value: Any) -> str:
    if not isinstance(value, str) or len(value) > 1024:
        raise TypeError("a key or a file name is no short text")
    return value
