"""Writing a PyTorch distributed checkpoint from one process.

Its index is a pickle of classes of `torch.distributed.checkpoint`. They are written by name: one is private, and
importing them takes as long as writing a gigabyte.
"""

import pickle
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from anyshard.checkpoint.megatron.archive_writer import PendingTensor, write_archives
from anyshard.checkpoint.megatron.chunks import INDEX_FILE
from anyshard.checkpoint.megatron.unpickle import Global, Instance
from anyshard.layout.boxes import Shape
from anyshard.store.paths import AnyPath

_FILE_BYTES = 1 << 32
_PACKAGE = "torch.distributed.checkpoint."


@dataclass(frozen=True)
class ChunkEntry:
    """The chunk at `offset` of a tensor of `shape`, or else any other value."""

    key: str
    value: Any
    shape: Shape = ()
    offset: Shape | None = None


def write_chunks(entries: Iterable[ChunkEntry], folder: AnyPath) -> None:
    described: dict[str, Instance] = {}
    places = {}
    for entry, place in _write_data(entries, folder):
        offset = None if entry.offset is None else _size(entry.offset)
        index = _object("metadata.MetadataIndex", fqn=entry.key, offset=offset, index=None)
        places[index] = place
        if isinstance(entry.value, PendingTensor):
            chunk = _object("metadata.ChunkStorageMetadata", offsets=offset, sizes=_size(entry.value.shape))
            described.setdefault(entry.key, _tensor(entry)).state["chunks"].append(chunk)
        else:
            described[entry.key] = _object("metadata.BytesStorageMetadata")
    origin = _object("metadata.StorageMeta", checkpoint_id=folder.name, save_id=None, load_id=None, modules=[])
    fields = {"state_dict_metadata": described, "planner_data": None, "storage_data": places, "storage_meta": origin}
    (folder / INDEX_FILE).write_bytes(
        b"".join([pickle.PROTO, b"\2", *_opcodes(_object("metadata.Metadata", **fields)), pickle.STOP])
    )


def _write_data(entries: Iterable[ChunkEntry], folder: AnyPath) -> Iterator[tuple[ChunkEntry, Instance]]:
    files, filled = list[list[ChunkEntry]](), _FILE_BYTES
    for entry in entries:
        if filled >= _FILE_BYTES:
            files.append([])
            filled = 0
        files[-1].append(entry)
        filled += entry.value.nbytes if isinstance(entry.value, PendingTensor) else 0
    for number, held in enumerate(files):
        lengths = write_archives([entry.value for entry in held], folder / (name := f"__0_{number}.distcp"))
        for entry, offset, length in zip(held, accumulate(lengths, initial=0), lengths):
            yield entry, _object("filesystem._StorageInfo", relative_path=name, offset=offset, length=length)


def _object(name: str, **attributes: Any) -> Instance:
    return Instance(_PACKAGE + name, (), attributes)


def _size(shape: Shape) -> Instance:
    return Instance("torch.Size", (shape,))


def _tensor(entry: ChunkEntry) -> Instance:
    strided = Instance("torch.serialization._get_layout", ("torch.strided",))
    contiguous = Instance(_PACKAGE + "metadata._MEM_FORMAT_ENCODING", (0,))
    state = Global(str(entry.value.dtype)), strided, False, contiguous, False
    properties = Instance(_PACKAGE + "metadata.TensorProperties", (), state)
    return _object("metadata.TensorStorageMetadata", properties=properties, size=_size(entry.shape), chunks=[])


def _opcodes(value: Any) -> Iterator[bytes]:
    """Pickle a value. An Instance with a state stands for an object with attributes, and one without for a call."""
    if isinstance(value, Global):
        yield pickle.GLOBAL + "{0}\n{2}\n".format(*value.name.rpartition(".")).encode()
    elif isinstance(value, Instance):
        yield from (*_opcodes(Global(value.name)), *_opcodes(value.args))
        yield from [pickle.REDUCE] if value.state is None else (pickle.NEWOBJ, *_opcodes(value.state), pickle.BUILD)
    elif isinstance(value, dict | list | tuple):
        items = [item for pair in value.items() for item in pair] if isinstance(value, dict) else value
        opening, closing = _BRACKETS[type(value)]
        yield opening + pickle.MARK
        for item in items:
            yield from _opcodes(item)
        yield closing
    elif isinstance(value, str):
        yield pickle.BINUNICODE + struct.pack("<I", len(value.encode())) + value.encode()
    else:
        yield pickle.dumps(value, protocol=2)[2:-1]


_BRACKETS = {
    dict: (pickle.EMPTY_DICT, pickle.SETITEMS),
    list: (pickle.EMPTY_LIST, pickle.APPENDS),
    tuple: (b"", pickle.TUPLE),
}
