"""Opening and verifying a checkpoint in anyshard's format."""

import functools
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from anyshard.checkpoint.native.index import BOX_FIELDS, Json, page_reader
from anyshard.checkpoint.native.manifest import MANIFEST, MAX_MANIFEST_BYTES, file_in, read_manifest
from anyshard.checkpoint.quantized_base import without_codes
from anyshard.checkpoint.stored import Base, Checkpoint, Piece, by_name, copy_from_pieces
from anyshard.checkpoint.tensorfile import DTYPES, MAX_HEADER_BYTES, Entry, checksum, read_box, read_range
from anyshard.config.architecture import Architecture
from anyshard.config.progress import Progress
from anyshard.config.records import LaterFormatError, read_record
from anyshard.errors import DamagedCheckpointError, InputError
from anyshard.layout.boxes import Box, share
from anyshard.layout.grid import Layout
from anyshard.retry import retried
from anyshard.store.paths import AnyPath, path_of
from anyshard.store.threads import for_each
from anyshard.store.url import Url

FORMAT = "anyshard"
_VERIFY_ELEMENTS = 1 << 24


def open_native(folder: AnyPath) -> Checkpoint:
    """Open one iteration's folder. Only the manifest and the assets are read; other bytes are checked as they are."""
    manifest = read_manifest(folder)
    with _understood(folder):
        files = _Files(folder, manifest)
        companions = {role: _companion(file_in(files.root, role)) for role in manifest.get("companions", ())}

        def check_files(rank: int, ranks: int) -> None:
            files.check(files.check_size, rank, ranks)
            for companion in companions.values():
                companion.check_files(rank, ranks)

        architecture, progress = manifest["architecture"], manifest["progress"]
        stored = Checkpoint(
            format=FORMAT,
            path=folder,
            architecture=None if architecture is None else Architecture.from_json(architecture),
            pieces=by_name(files.pieces()),
            progress=None if progress is None else Progress.from_json(progress),
            layout=read_record(Layout, manifest["layout"]),
            compute_dtype=manifest["compute_dtype"] and DTYPES[manifest["compute_dtype"]],
            assets={
                name: files.read_head(f"assets/{name}", manifest["files"][f"assets/{name}"])
                for name in manifest["assets"]
            },
            settings=dict(manifest["settings"]),
            base=_base(folder, manifest["base"]) if "base" in manifest else None,
            companions=companions,
            attachments={
                name: functools.partial(files.read_whole, name, manifest["files"][name])
                for name in manifest.get("attachments", ())
            },
            check_files=check_files,
        )
        return without_codes(stored)


def verify_checkpoint(checkpoint: Checkpoint, rank: int = 0, ranks: int = 1) -> None:
    """Read every byte, or one rank's share of them; raise DamagedCheckpointError at the first that is wrong."""
    if checkpoint.format == FORMAT:
        files = _Files(checkpoint.path, read_manifest(checkpoint.path))
        files.check(files.check_size, rank, ranks)
        files.check(files.read_head, rank, ranks)

    def read(piece: Piece) -> None:
        for start in range(0, piece.box.numel, _VERIFY_ELEMENTS):
            for part in piece.box.cut_flat(start, min(piece.box.numel, start + _VERIFY_ELEMENTS)):
                piece.copy_to(part, torch.empty(part.size, dtype=piece.dtype))

    for_each(checkpoint.path, read, [piece for held in checkpoint.pieces.values() for piece in held][rank::ranks])
    for companion in checkpoint.companions.values():
        verify_checkpoint(companion, rank, ranks)


class _Files:
    """What a manifest lists, in itself or in its index."""

    def __init__(self, folder: AnyPath, manifest: Json) -> None:
        self._folder, self._records = folder, manifest["files"]
        self.root = file_in(folder, manifest["folder"]) if "folder" in manifest else folder
        self._index = manifest.get("index", {"files": [], "tensors": {}})
        self._read_page = page_reader(self.root)

    def pieces(self) -> Iterator[Piece]:
        for file, record in self._records.items():
            path = file_in(self.root, file)
            for fields in record.get("boxes", ()):
                yield _piece(path, str(fields["name"]), record["size"], *(fields[key] for key in BOX_FIELDS))
        for name, tensor in self._index["tensors"].items():
            yield self._indexed(name, tensor)

    def check(self, check: Callable[[str, Json], object], rank: int, ranks: int) -> None:
        """Call `check` with the name and the record of each file in a rank's share."""
        with _understood(self._folder):
            own, first = list(self._records.items())[rank::ranks], 0
            span = share(sum(count for _, count in self._index["files"]), ranks, rank)
            for place, count in self._index["files"]:
                if (start := max(span.start, first)) < min(span.stop, first + count):
                    own += self._page(place)[start - first : span.stop - first]
                first += count
            for_each(self.root, lambda file: check(*file), own)

    def check_size(self, name: str, record: Json) -> None:
        path = file_in(self.root, name)
        try:
            size = retried(path, lambda: path.stat().st_size)
        except OSError:
            raise DamagedCheckpointError(f"{path} is missing.") from None
        if size != record["size"]:
            raise DamagedCheckpointError(f"{path} has {size} bytes but was written with {record['size']}.")

    def read_head(self, name: str, record: Json) -> bytes:
        """Return and verify the bytes before a file's tensors: a safetensors header, or all of an asset."""
        path = file_in(self.root, name)
        if record["head_size"] > MAX_HEADER_BYTES:
            # Before taking that much memory.
            self.check_size(name, record)
        content = bytes(read_range(path, 0, min(record["head_size"], record["size"])))
        if checksum(content) != record["head_checksum"]:
            raise DamagedCheckpointError(f"{path} is damaged: its checksum is wrong.")
        return content

    def read_whole(self, name: str, record: Json) -> bytes:
        with _understood(self._folder):
            self.check_size(name, record)
            return self.read_head(name, record)

    def _page(self, place: list[Any]) -> list[Any]:
        name, start, length, _ = place
        if not 0 <= start <= start + length <= min(self._records[name]["size"], start + MAX_MANIFEST_BYTES):
            raise ValueError(f"a page does not fit in {name}")
        return self._read_page(*place)

    def _indexed(self, name: str, tensor: Json) -> Piece:
        """Return a whole tensor as one piece, which looks its boxes up when it is read."""
        pages = tensor["pages"]
        axes = range(len(pages[0][1]))
        whole = _box([0] * len(axes), [max(offset[axis] + size[axis] for _, offset, size in pages) for axis in axes])

        def copy_to(part: Box, out: Tensor) -> None:
            with _understood(self._folder):
                places = [place for place, offset, size in pages if _box(offset, size).intersect(part)]
                rows = [row for place in places for row in self._page(place)]
                if part.size:
                    # Making a piece of each row would take longer than reading the tensor.
                    span = part.along(0)
                    rows = [row for row in rows if span.start - row[1][0] < row[0][0] < span.stop]
                pieces = [_piece(file_in(self.root, row[-1]), name, math.inf, *row[:-1]) for row in rows]
            copy_from_pieces(self._folder, name, pieces, part, out)

        return Piece(name, whole, DTYPES[tensor["dtype"]], copy_to)


@contextmanager
def _understood(folder: AnyPath) -> Iterator[None]:
    try:
        yield
    except LaterFormatError as error:
        # The checksum is right, so this is no damage, and an earlier checkpoint must not take its place.
        raise InputError(f"{folder} is from a later release: {error}. Upgrade anyshard to read it.") from None
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise DamagedCheckpointError(f"{folder / MANIFEST} is malformed ({type(error).__name__}: {error}).") from None


def _base(folder: AnyPath, record: Json) -> Base:
    tensors = {
        str(name): (tuple(map(int, shape)), tuple(map(str, checksums)))
        for name, (shape, checksums) in record["tensors"].items()
    }
    if any(size <= 0 for shape, _ in tensors.values() for size in shape):
        raise ValueError("a tensor of the base has no elements")
    moved = folder.resolve() / record["relative_path"]
    moved = moved if isinstance(moved, Url) else Path(os.path.normpath(moved))
    return Base(path_of(record["path"]), record["hub_name"] and str(record["hub_name"]), tensors, moved)


def _companion(folder: AnyPath) -> Checkpoint:
    if "companions" in read_manifest(folder):
        raise ValueError(f"{folder.name} has companions of its own")
    return open_native(folder)


def _box(offset: Any, size: Any) -> Box:
    box = Box(tuple(map(int, offset)), tuple(map(int, size)))
    if min((0, *box.offset, *box.size)) < 0 or len(box.offset) != len(box.size):
        raise ValueError(f"{box} is no box")
    return box


def _piece(
    path: AnyPath, name: str, file_size: float, offset: Any, size: Any, dtype: str, start: int, checksums: str
) -> Piece:
    box = _box(offset, size)
    entry = Entry(box.size, DTYPES[dtype], int(start))
    if not 0 <= entry.start <= file_size - entry.nbytes:
        raise ValueError(f"a box of {name} does not fit in {path.name}")

    def copy_to(part: Box, out: Tensor) -> None:
        inside = Box(tuple(a - b for a, b in zip(part.offset, box.offset)), part.size)
        read_box(path, entry, inside, out, str(checksums))

    return Piece(name, box, entry.dtype, copy_to)
