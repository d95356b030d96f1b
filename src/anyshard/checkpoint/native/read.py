"""Opening and verifying a checkpoint in anyshard's format."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from anyshard.checkpoint.native.manifest import MANIFEST, file_in, read_manifest
from anyshard.checkpoint.stored import Base, Checkpoint, Piece, by_name
from anyshard.checkpoint.tensorfile import DTYPES, Entry, checksum, read_box, read_range
from anyshard.config.architecture import Architecture
from anyshard.config.progress import Progress
from anyshard.config.records import LaterFormatError, read_record
from anyshard.errors import DamagedCheckpointError, InputError
from anyshard.layout.boxes import Box
from anyshard.layout.grid import Layout
from anyshard.retry import retried

FORMAT = "anyshard"
_VERIFY_ELEMENTS = 1 << 24


def open_native(folder: Path) -> Checkpoint:
    """Open one iteration's folder. Every file's size is checked now, and its bytes as they are read."""
    manifest = read_manifest(folder)
    try:
        for name, record in manifest["files"].items():
            _check_size(file_in(folder, name), record["size"])
        architecture, progress = manifest["architecture"], manifest["progress"]
        return Checkpoint(
            format=FORMAT,
            path=folder,
            architecture=None if architecture is None else Architecture.from_json(architecture),
            pieces=by_name(_pieces(folder, manifest["files"])),
            progress=None if progress is None else Progress.from_json(progress),
            layout=read_record(Layout, manifest["layout"]),
            compute_dtype=manifest["compute_dtype"] and DTYPES[manifest["compute_dtype"]],
            assets={
                name: _read_head(folder, f"assets/{name}", manifest["files"][f"assets/{name}"])
                for name in manifest["assets"]
            },
            settings=dict(manifest["settings"]),
            base=_base(folder, manifest["base"]) if "base" in manifest else None,
            companions={role: _companion(folder, role) for role in manifest.get("companions", ())},
        )
    except LaterFormatError as error:
        # The checksum is right, so this is no damage, and an earlier checkpoint must not take its place.
        raise InputError(f"{folder} is from a later release: {error}. Upgrade anyshard to read it.") from None
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise DamagedCheckpointError(f"{folder / MANIFEST} is malformed ({type(error).__name__}: {error}).") from None


def verify_checkpoint(checkpoint: Checkpoint) -> None:
    """Read every byte of an opened checkpoint; raise DamagedCheckpointError at the first that is wrong."""
    if checkpoint.format == FORMAT:
        for name, record in read_manifest(checkpoint.path)["files"].items():
            _read_head(checkpoint.path, name, record)
    for pieces in checkpoint.pieces.values():
        for piece in pieces:
            for start in range(0, piece.box.numel, _VERIFY_ELEMENTS):
                for part in piece.box.cut_flat(start, min(piece.box.numel, start + _VERIFY_ELEMENTS)):
                    piece.copy_to(part, torch.empty(part.size, dtype=piece.dtype))
    for companion in checkpoint.companions.values():
        verify_checkpoint(companion)


def _base(folder: Path, record: dict[str, Any]) -> Base:
    tensors = {
        str(name): (tuple(map(int, shape)), tuple(map(str, checksums)))
        for name, (shape, checksums) in record["tensors"].items()
    }
    if not all(shape and min(shape) > 0 for shape, _ in tensors.values()):
        raise ValueError("a tensor of the base has no elements")
    moved = Path(os.path.normpath(folder.resolve() / record["relative_path"]))
    return Base(Path(record["path"]), record["hub_name"] and str(record["hub_name"]), tensors, moved)


def _companion(folder: Path, role: str) -> Checkpoint:
    if "companions" in read_manifest(path := file_in(folder, role)):
        raise ValueError(f"{role} has companions of its own")
    return open_native(path)


def _check_size(path: Path, expected: int) -> None:
    if not retried(path, path.is_file):
        raise DamagedCheckpointError(f"{path} is missing.")
    if (size := retried(path, path.stat).st_size) != expected:
        raise DamagedCheckpointError(f"{path} has {size} bytes but was written with {expected}.")


def _read_head(folder: Path, name: str, record: dict[str, Any]) -> bytes:
    """Return and verify the bytes before a file's tensors: a safetensors header, or all of any other file."""
    path = file_in(folder, name)
    content = bytes(read_range(path, 0, min(record["head_size"], record["size"])))
    if checksum(content) != record["head_checksum"]:
        raise DamagedCheckpointError(f"{path} is damaged: its checksum is wrong.")
    return content


def _pieces(folder: Path, files: dict[str, Any]) -> Iterator[Piece]:
    for name, record in files.items():
        for fields in record.get("boxes", ()):
            box = Box(tuple(map(int, fields["offset"])), tuple(map(int, fields["size"])))
            entry = Entry(box.size, DTYPES[fields["dtype"]], int(fields["start"]))
            end = entry.start + math.prod(box.size) * entry.dtype.itemsize
            if (
                min((entry.start, *box.offset, *box.size)) < 0
                or end > record["size"]
                or len(box.offset) != len(box.size)
            ):
                raise ValueError(f"a box of {fields['name']} does not fit in {name}")
            yield _piece(file_in(folder, name), str(fields["name"]), box, entry, str(fields["checksums"]))


def _piece(path: Path, name: str, box: Box, entry: Entry, checksums: str) -> Piece:
    def copy_to(part: Box, out: Tensor) -> None:
        inside = Box(tuple(a - b for a, b in zip(part.offset, box.offset)), part.size)
        read_box(path, entry, inside, out, checksums)

    return Piece(name, box, entry.dtype, copy_to)
