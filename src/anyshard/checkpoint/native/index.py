"""The index of a large checkpoint: pages that each list some boxes of one tensor, or some files.

The manifest says where each page lies and what it spans, so a rank reads only those that concern it.
"""

import functools
import json
import math
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from anyshard.checkpoint.native.manifest import file_in, file_record, write_synced
from anyshard.checkpoint.tensorfile import checksum, read_range
from anyshard.comm.group import Group
from anyshard.errors import DamagedCheckpointError
from anyshard.store.paths import AnyPath

Json = dict[str, Any]
Together = Callable[[Callable[[], Any]], Any]
"""As `Group.together`."""
INLINE_BYTES = 2 << 20
"""Up to this size, the files and their boxes stand in the manifest itself."""
PAGE_BYTES = 32 << 10
BOX_FIELDS = ("offset", "size", "dtype", "start", "checksums")
"""A box's row has these, and then the name of its file."""
_BYTES_PER_WRITER = 32 << 20
_FILES = "index-files.jsonl"
_PAGES_KEPT = 16


def describe_files(folder: AnyPath, own: Json, group: Group, together: Together) -> Json:
    """Return, on rank 0, what the manifest says of all ranks' files. own: the records of this rank's.

    Ranks share the writing of a large index, each taking whole tensors.
    """
    total = int(group.all_reduce(torch.tensor([len(json.dumps(own))])))
    if total <= INLINE_BYTES:
        return {"files": merged(group.gather_json(own, to=0))}
    writers = min(group.size, math.ceil(total / _BYTES_PER_WRITER))
    rows = group.deal_json(rows_for_writers(own, writers))
    written = together(lambda: write_boxes_pages(folder, group.rank, rows))
    records = {name: {key: record[key] for key in record if key != "boxes"} for name, record in own.items()}
    gathered = group.gather_json([records, written], to=0)
    return dict(together(lambda: finish_index(folder, *zip(*gathered)) if gathered else {}))


def rows_for_writers(own: Json, writers: int) -> list[dict[str, list[Any]]]:
    rows: list[dict[str, list[Any]]] = [{} for _ in range(writers)]
    for file, record in own.items():
        for box in record["boxes"]:
            of_writer = rows[zlib.crc32(box["name"].encode()) % writers]
            of_writer.setdefault(box["name"], []).append([*(box[field] for field in BOX_FIELDS), file])
    return rows


def write_boxes_pages(folder: AnyPath, rank: int, received: Iterable[dict[str, list[Any]]]) -> Json:
    """Write the pages of one writer's tensors, and return its part of the manifest."""
    by_tensor: dict[str, list[Any]] = {}
    for of_rank in received:
        for name, rows in of_rank.items():
            by_tensor.setdefault(name, []).extend(rows)
    file, tensors = _PagedFile(f"index-{rank:05d}.jsonl"), {}
    for name, rows in by_tensor.items():
        pages = [[place, *_bounds(held)] for place, held in file.add(sorted(rows))]
        tensors[name] = {"dtype": rows[0][2], "pages": pages}
    return {"files": file.write(folder) if tensors else {}, "tensors": tensors}


def finish_index(folder: AnyPath, records: Iterable[Json], written: Iterable[Json]) -> Json:
    """records: of each rank's files, without their boxes. written: what `write_boxes_pages` gave each rank."""
    file, parts = _PagedFile(_FILES), list(written)
    pages = [[place, len(held)] for place, held in file.add(merged(records).items())]
    return {
        "files": merged(part["files"] for part in parts) | file.write(folder),
        "index": {"files": pages, "tensors": merged(part["tensors"] for part in parts)},
    }


def merged(parts: Iterable[Json]) -> Json:
    return {name: value for part in parts for name, value in part.items()}


def page_reader(folder: AnyPath) -> Callable[..., list[Any]]:
    """Return a function from a page's place to its rows."""

    @functools.lru_cache(_PAGES_KEPT)
    def read(name: str, start: int, length: int, expected: str) -> list[Any]:
        content = read_range(path := file_in(folder, name), start, length)
        if checksum(content) != expected:
            raise DamagedCheckpointError(f"{path} is damaged: wrong checksum after byte {start}.")
        return list(json.loads(bytes(content)))

    return read


class _PagedFile:
    """Each line is a page: a JSON list of rows."""

    def __init__(self, name: str) -> None:
        self._name, self._content = name, bytearray()

    def add(self, rows: Iterable[Any]) -> Iterator[tuple[list[Any], list[Any]]]:
        """Yield the place and the rows of each new page."""
        rows = list(rows)
        count = max(1, PAGE_BYTES * len(rows) // len(_encoded(rows)))
        for start in range(0, len(rows), count):
            page = _encoded(held := rows[start : start + count])
            yield [self._name, len(self._content), len(page), checksum(page)], held
            self._content += page

    def write(self, folder: AnyPath) -> Json:
        write_synced(folder / self._name, bytes(self._content))
        return {self._name: file_record(b"", len(self._content))}


def _encoded(rows: list[Any]) -> bytes:
    return json.dumps(rows, separators=(",", ":")).encode() + b"\n"


def _bounds(rows: list[Any]) -> tuple[list[int], list[int]]:
    """Return the offset and the size of the smallest box around those of the rows."""
    axes = range(len(rows[0][0]))
    offset = [min(row[0][axis] for row in rows) for axis in axes]
    return offset, [max(row[0][axis] + row[1][axis] for row in rows) - offset[axis] for axis in axes]
