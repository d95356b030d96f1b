"""manifest.json: what a checkpoint holds, where, and with which checksums."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

from anyshard.checkpoint.tensorfile import checksum
from anyshard.config.records import check_version
from anyshard.errors import DamagedCheckpointError
from anyshard.retry import retried
from anyshard.store.files import writing
from anyshard.store.paths import AnyPath
from anyshard.store.url import Url

MANIFEST = "manifest.json"
VERSION = 6
"""The newest. A checkpoint is written in the earliest version that can hold it."""
MAX_MANIFEST_BYTES = 1 << 30
_HEAD = re.compile(rb'\{"format": "anyshard", "checksum": "([0-9a-f]{16})", ')
_FILE_NAME = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*", re.ASCII)


def write_manifest(folder: AnyPath, content: Mapping[str, Any]) -> None:
    # The checksum covers the exact bytes that follow it.
    rest = json.dumps({"version": 1, **content}).encode()[1:]
    write_synced(folder / MANIFEST, b'{"format": "anyshard", "checksum": "%s", %s' % (checksum(rest).encode(), rest))


def read_manifest(folder: AnyPath) -> dict[str, Any]:
    path = folder / MANIFEST
    try:
        if retried(path, lambda: path.stat().st_size) > MAX_MANIFEST_BYTES:
            raise DamagedCheckpointError(f"{path} is over {MAX_MANIFEST_BYTES} bytes, which no manifest is.")
        text = retried(path, path.read_bytes)
    except OSError as error:
        raise DamagedCheckpointError(f"{path} cannot be read ({error.strerror}).") from None
    head = _HEAD.match(text)
    if not head or head[1].decode() != checksum(text[head.end() :]):
        raise DamagedCheckpointError(f"{path} is damaged: its checksum is wrong.")
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        raise DamagedCheckpointError(f"{path} is damaged: it is not JSON.") from None
    check_version(content.get("version"), VERSION, path)
    return content


def file_in(folder: AnyPath, name: str) -> AnyPath:
    """Return a file that a manifest names, which must lie inside the checkpoint's folder."""
    if not _FILE_NAME.fullmatch(name):
        raise DamagedCheckpointError(f"{folder / MANIFEST} names {name!r:.100}, which is not a file in its folder.")
    return folder / name


def file_record(head: bytes, size: int) -> dict[str, Any]:
    return {"size": size, "head_size": len(head), "head_checksum": checksum(head)}


def write_synced(path: AnyPath, content: bytes) -> None:
    if isinstance(path, Url):
        with writing(path) as upload:
            upload.write(content)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
