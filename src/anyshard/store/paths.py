"""Paths that may be URLs."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TypeAlias

from anyshard.errors import InputError
from anyshard.store.url import Url

AnyPath: TypeAlias = Path | Url
_URL = re.compile(r"(?P<protocol>[a-z][a-z0-9+]+(::[a-z][a-z0-9+]+)*)://(?P<host>[^/]*)(?P<key>.*)", re.DOTALL)
_MANGLED = re.compile(r"(s3|gs|gcs|az|abfs):/(?!/)")


def is_url(name: str) -> bool:
    return _URL.fullmatch(name) is not None


def path_of(name: str | AnyPath) -> AnyPath:
    """Return what a flag or an argument names. This makes no request."""
    if isinstance(name, Url):
        return name
    if mangled := _MANGLED.match(text := str(name)):
        raise InputError(f"{text} lacks a slash; write {mangled[1]}://, as text, since pathlib drops one.")
    if not (url := _URL.fullmatch(text)):
        return Path(name).expanduser() if text.startswith("~") else Path(name)
    if url["protocol"] in ("file", "local"):
        return Path(url["host"] + url["key"]).expanduser()
    if "::" in url["protocol"]:
        raise InputError(f"{text} chains file systems, whose caches would hide what other ranks write; name only one.")
    if url["protocol"] == "s3" and not url["host"]:
        raise InputError(f"{text} names no bucket; write s3://BUCKET/FOLDER.")
    return Url(f"{url['protocol']}://{url['host']}") / url["key"]


def entries_in(folder: AnyPath, pattern: str | None = None) -> list[AnyPath]:
    """Return all that lies in a folder, or what matches a glob, in one order for disks and stores."""
    entries: Iterable[AnyPath] = folder.glob(pattern) if pattern else folder.iterdir()
    return sorted(entries, key=lambda entry: entry.parts)


def relative_path(path: AnyPath, start: AnyPath) -> str | None:
    """Return the way from `start` to `path`, unless they are in different stores. Both must be resolved."""
    if getattr(path, "origin", None) != getattr(start, "origin", None):
        return None
    return os.path.relpath(Path("/", *path.parts), Path("/", *start.parts))


def lies_in(path: AnyPath, folder: str | AnyPath) -> bool:
    """Whether `path` is `folder`, or below it."""
    way = relative_path(path.resolve(), path_of(folder).resolve())
    return way is not None and ".." not in Path(way).parts
