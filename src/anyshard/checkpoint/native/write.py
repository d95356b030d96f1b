"""Writing the files of a checkpoint in anyshard's format."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard.checkpoint.base import LINK
from anyshard.checkpoint.destination import new_folder
from anyshard.checkpoint.native.folder import TRACKER, iteration_folder
from anyshard.checkpoint.native.index import Json, describe_files
from anyshard.checkpoint.native.manifest import file_in, file_record, write_manifest, write_synced
from anyshard.checkpoint.stored import CARRIED, Checkpoint
from anyshard.checkpoint.tensorfile import DTYPE_NAMES, TensorFileWriter, block_checksums
from anyshard.comm.group import Group
from anyshard.config.records import version_needed, write_record
from anyshard.layout.boxes import Box
from anyshard.layout.grid import Layout
from anyshard.layout.specs import weight_name
from anyshard.store.paths import AnyPath, relative_path

Declared = tuple[str, Box, torch.dtype]
_PART_ELEMENTS = 1 << 26


def write_boxes(
    folder: AnyPath, rank: int, boxes: Sequence[Declared], fetch: Callable[[int], Tensor]
) -> dict[str, dict[str, Any]]:
    """Write one rank's boxes, each fetched by its index when its turn comes, and return the files' records."""
    records = {}
    for kind in ("weights", "optimizer", "carried"):
        file = f"{kind}-{rank:05d}.safetensors"
        keys = {
            f"{name}@{','.join(map(str, box.offset))}": index
            for index, (name, box, _) in enumerate(boxes)
            if _kind_of(name) == kind
        }
        if not keys:
            continue
        with TensorFileWriter(
            folder / file, {key: (boxes[i][1].size, boxes[i][2]) for key, i in keys.items()}
        ) as writer:
            described = [
                {
                    "name": boxes[keys[key]][0],
                    **dataclasses.asdict(boxes[keys[key]][1]),
                    "dtype": DTYPE_NAMES[entry.dtype],
                    "start": entry.start,
                    "checksums": block_checksums(writer.write(key, fetch(keys[key]))),
                }
                for key, entry in writer.entries.items()
            ]
        records[file] = file_record(writer.header, writer.size) | {"boxes": described}
    return records


def _kind_of(name: str) -> str:
    if name.startswith(CARRIED):
        return "carried"
    return "weights" if weight_name(name) == name else "optimizer"


def write_description(folder: AnyPath, about: Checkpoint, listed: Json, manifest_in: AnyPath | None = None) -> None:
    """Write the assets and, last, the manifest: beside the files, or in the folder above them.

    `about` gives everything but the tensors, and `listed` is what `describe_files` gave.
    """
    files, manifest_in = dict(listed["files"]), manifest_in or folder
    for name, content in about.assets.items():
        write_synced(file_in(folder, f"assets/{name}"), content)
        files[f"assets/{name}"] = file_record(content, len(content))
    optional: dict[str, Any] = {"index": listed["index"]} if "index" in listed else {}
    optional |= {"folder": folder.name} if manifest_in != folder else {}
    version = max(3 if optional else 1, version_needed(about.architecture, about.progress, about.layout))
    if about.carried_names:
        # An earlier release would take them for optimizer state, and drop them.
        version = max(version, 4)
    if about.settings.get("ema_decay") or about.settings.get("freeze"):
        # An earlier release would drop the average, or train what is frozen.
        version = max(version, 5)
    if about.attachments and about.progress:
        for name, read in about.attachments.items():
            write_synced(file_in(folder, name), content := read())
            files[name] = file_record(content, len(content))
        optional["attachments"] = list(about.attachments)
        # An earlier release would resume without them.
        version = max(version, 6)
    optional |= {"companions": list(about.companions)} if about.companions else {}
    if base := about.base:
        places = {"path": str(base.path), "relative_path": relative_path(base.path, manifest_in.resolve()) or LINK}
        optional["base"] = places | {"hub_name": base.hub_name, "tensors": dict(base.tensors)}
    write_manifest(
        manifest_in,
        {
            "version": version,
            **optional,
            "architecture": about.architecture and about.architecture.to_json(),
            "progress": about.progress and about.progress.to_json(),
            "layout": write_record(about.layout),
            "compute_dtype": about.compute_dtype and DTYPE_NAMES[about.compute_dtype],
            "settings": dict(about.settings),
            "assets": list(about.assets),
            "files": files,
        },
    )


def write_checkpoint(
    source: Checkpoint,
    destination: AnyPath,
    dtype: torch.dtype | None = None,
    progress: Callable[[int], None] | None = None,
) -> None:
    """Copy a checkpoint of any format into a new folder, a part of a tensor at a time. `dtype` casts the weights.

    The copy of an adapters-only checkpoint holds the base's weights too.
    """
    iteration = source.progress.iteration if source.progress else 0
    with new_folder(destination) as root:
        folder = iteration_folder(root, iteration)
        for role, companion in source.companions.items():
            _write_copy(companion, file_in(folder, role), dtype, progress)
        _write_copy(dataclasses.replace(source, base=None), folder, dtype, progress)
        write_synced(root / TRACKER, str(iteration).encode())


def _write_copy(
    source: Checkpoint, folder: AnyPath, dtype: torch.dtype | None, progress: Callable[[int], None] | None
) -> None:
    boxes: list[Declared] = []
    for name in source.pieces:
        whole = Box.whole(source.shape(name))
        # An expert bias moves in steps too small for 16 bits.
        casts = weight_name(name) == name and not name.endswith(".expert_bias")
        kind = dtype if dtype and casts else source.dtype(name)
        if not whole.numel:
            boxes.append((name, whole, kind))
            continue
        row = math.prod(whole.size[1:])
        step = max(1, _PART_ELEMENTS // row) * row
        for start in range(0, whole.numel, step):
            boxes += [(name, part, kind) for part in whole.cut_flat(start, min(whole.numel, start + step))]

    def fetch(index: int) -> Tensor:
        tensor = source.read(*boxes[index])
        if progress:
            progress(tensor.nbytes)
        return tensor

    folder.mkdir(parents=True, exist_ok=True)
    about = dataclasses.replace(source, layout=Layout(), compute_dtype=None if dtype else source.compute_dtype)
    records, alone = write_boxes(folder, 0, boxes, fetch), Group()
    write_description(folder, about, describe_files(folder, records, alone, alone.together))
