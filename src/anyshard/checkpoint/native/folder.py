"""A run's folder of checkpoints: which there are, and which is the newest."""

import re

from anyshard.checkpoint.native.manifest import MANIFEST
from anyshard.retry import retried
from anyshard.store.paths import AnyPath, entries_in
from anyshard.store.url import Url

TRACKER = "latest_checkpointed_iteration.txt"
UNFINISHED = ".unfinished"
ATTEMPT = "attempt-"
"""How the name begins of the folder in which a checkpoint from a store has its files."""
_ITERATION = re.compile(r"iter_([0-9]{7,18})")


def iteration_folder(root: AnyPath, iteration: int) -> AnyPath:
    return root / f"iter_{iteration:07d}"


def is_native(folder: AnyPath) -> bool:
    """Whether this is one iteration's folder in anyshard's format, whole or not."""
    patterns = ("weights-[0-9]*.safetensors", ATTEMPT + "[0-9a-f]" * 12)
    return (folder / MANIFEST).is_file() or any(any(folder.glob(pattern)) for pattern in patterns)


def iterations_in(root: AnyPath) -> list[int]:
    """Return the iterations that have a folder, in any format, newest first."""
    entries = entries_in(root, "iter_*")
    folders = {path.name for path in entries if path.is_dir()}
    # A store's save has its folder from the start, and beside it a mark until it is done.
    marked = [path.with_suffix("") for path in entries if path.suffix == UNFINISHED and path.name not in folders]
    folders -= {folder.name for folder in marked if not (folder / MANIFEST).is_file()}
    found = sorted((int(name[1]) for name in map(_ITERATION.fullmatch, folders) if name), reverse=True)
    if not (found and isinstance(root, Url)):
        return found
    # A job that was killed or replaced can still deliver a file after its successor has removed the mark.
    tracked = tracked_iteration(root) or -1
    return [number for number in found if number <= tracked or not is_uncommitted(iteration_folder(root, number))]


def is_uncommitted(folder: AnyPath) -> bool:
    """Whether a store's save has left files in this folder, but no manifest."""
    return not (folder / MANIFEST).is_file() and any(folder.glob(f"{ATTEMPT}*"))


def tracked_iteration(root: AnyPath) -> int | None:
    def read() -> bytes:
        with (root / TRACKER).open("rb") as file:
            return file.read(32)

    try:
        return int(retried(root / TRACKER, read))
    except (OSError, ValueError):
        return None
