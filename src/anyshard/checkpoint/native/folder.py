"""A run's folder of checkpoints: which there are, and which is the newest."""

import re
from pathlib import Path

from anyshard.checkpoint.native.manifest import MANIFEST
from anyshard.retry import retried

TRACKER = "latest_checkpointed_iteration.txt"
_ITERATION = re.compile(r"iter_([0-9]{7,18})")


def iteration_folder(root: Path, iteration: int) -> Path:
    return root / f"iter_{iteration:07d}"


def is_native(folder: Path) -> bool:
    """Whether this is one iteration's folder in anyshard's format, whole or not."""
    return (folder / MANIFEST).is_file() or any(folder.glob("weights-[0-9]*.safetensors"))


def iterations_in(root: Path) -> list[int]:
    """Return the iterations that have a folder, in any format, newest first."""
    names = (_ITERATION.fullmatch(path.name) for path in root.glob("iter_*") if path.is_dir())
    return sorted((int(name[1]) for name in names if name), reverse=True)


def tracked_iteration(root: Path) -> int | None:
    def read() -> bytes:
        with (root / TRACKER).open("rb") as file:
            return file.read(32)

    try:
        return int(retried(root / TRACKER, read))
    except (OSError, ValueError):
        return None
