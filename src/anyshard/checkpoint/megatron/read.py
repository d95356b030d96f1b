"""Finding a Megatron checkpoint of any format, and opening it."""

import re
from collections.abc import Callable

from anyshard.checkpoint.megatron.archive import Archive, damaged, reading
from anyshard.checkpoint.megatron.chunks import INDEX_FILE, read_index
from anyshard.checkpoint.megatron.read_deepspeed import open_deepspeed, zero_paths
from anyshard.checkpoint.megatron.read_dist import BACKEND_FILE, COMMON_FILE, open_dist
from anyshard.checkpoint.megatron.read_ranks import DISTRIBUTED_OPTIMIZER_FILE, MODEL_FILE, open_ranks
from anyshard.checkpoint.stored import Checkpoint
from anyshard.errors import DamagedCheckpointError, InputError
from anyshard.store.paths import AnyPath

TRACKER = "latest_checkpointed_iteration.txt"
FORMATS = ("megatron-legacy", "megatron-core", "megatron-dist", "epfllm", "megatron-deepspeed")
_DEEPSPEED_TRACKER = "latest"


def is_megatron(path: AnyPath) -> bool:
    """Tell cheaply whether `path` is a Megatron run's folder, or one iteration's."""
    if _format_of(path) or (path / _DEEPSPEED_TRACKER).is_file():
        return True
    return (path / TRACKER).is_file() and any(map(_format_of, path.iterdir()))


def open_megatron(path: AnyPath, iteration: int | None = None) -> Checkpoint:
    """Open the iteration that is asked for, or else the one that the tracker file names."""
    folder = path if _format_of(path) else _iteration_folder(path, iteration)
    if _format_of(folder) == "dcp":
        raise InputError(
            f"{folder} is a plain torch.distributed.checkpoint, as Megatron's --ckpt-format torch_dcp and fsdp_dtensor "
            "write, which anyshard does not read; save it from Megatron again with --ckpt-format torch_dist."
        )
    openers: dict[str | None, Callable[..., Checkpoint]] = {"dist": open_dist, "deepspeed": open_deepspeed}
    checkpoint = openers.get(_format_of(folder), open_ranks)(folder)
    found = checkpoint.progress.iteration if checkpoint.progress else 0
    if folder == path and iteration not in (None, found):
        raise InputError(
            f"{path} holds iteration {found}, not {iteration}; name the run's folder, or drop --ckpt-step."
        )
    return checkpoint


def check_archives(checkpoint: Checkpoint) -> None:
    """Compare every file of a Megatron checkpoint with the checksums in it."""
    archives = [Archive(path) for pattern in ("*.pt", "mp_rank_*/*.pt") for path in checkpoint.path.glob(pattern)]
    if checkpoint.unreadable_state and checkpoint.settings.get("use_distributed_optimizer"):
        beside = checkpoint.path.glob(f"mp_rank_*/{MODEL_FILE}")
        archives += [Archive(path.with_name(DISTRIBUTED_OPTIMIZER_FILE)) for path in beside]
    if checkpoint.unreadable_state and checkpoint.format == "megatron-deepspeed":
        archives += [Archive(path) for path in zero_paths(checkpoint)]
    if checkpoint.format == "megatron-dist":
        archives += read_index(checkpoint.path).archives
    for archive in sorted(set(archives), key=lambda archive: (str(archive.path), archive.start)):
        archive.check()


def _format_of(folder: AnyPath) -> str | None:
    if not folder.is_dir():
        return None
    with reading(folder):
        names = {entry.name for entry in folder.iterdir()}
    if COMMON_FILE in names or {INDEX_FILE, BACKEND_FILE} <= names:
        return "dist"
    if INDEX_FILE in names and any(name.endswith(".distcp") for name in names):
        return "dcp"
    if any(name.endswith("model_states.pt") for name in names):
        return "deepspeed"
    return "ranks" if any(name.startswith("mp_rank_") for name in names) else None


def _iteration_folder(root: AnyPath, iteration: int | None) -> AnyPath:
    # Microsoft's Megatron-DeepSpeed writes both trackers, but only DeepSpeed's folders.
    megatron = (root / TRACKER).exists() and (any(root.glob("iter_*")) or (root / "release").exists())
    deepspeed = not megatron and (root / _DEEPSPEED_TRACKER).exists()
    tracker = root / (_DEEPSPEED_TRACKER if deepspeed else TRACKER)
    if iteration is None:
        with reading(tracker), tracker.open("rb") as file:
            name = file.read(256).decode(errors="replace").strip()
        if not re.fullmatch(r"\w[\w.-]*" if deepspeed else r"[0-9]+|release", name):
            raise damaged(tracker, f"it says {name!r:.60}, which names no iteration")
    else:
        name = f"global_step{iteration}" if deepspeed else str(iteration)
    folder = root / (f"iter_{int(name):07d}" if name.isdecimal() and not deepspeed else name)
    if not folder.is_dir():
        others = ", ".join(sorted(entry.name for entry in root.iterdir() if _format_of(entry))[-5:]) or "none"
        if iteration is None:
            raise DamagedCheckpointError(f"{tracker} names {folder}, which is missing; the last ones there: {others}.")
        raise InputError(f"{root} has no iteration {iteration}; the last ones there: {others}.")
    return folder
