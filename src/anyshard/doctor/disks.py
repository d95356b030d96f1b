"""Whether the disks can take all that a run will write, and whether all ranks see the same ones."""

import math
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from anyshard.checkpoint.native.manifest import write_synced
from anyshard.comm.group import Group
from anyshard.config.train import TrainConfig
from anyshard.data.files.cache import Cache
from anyshard.doctor.finding import Finding, in_bytes
from anyshard.errors import StoreError
from anyshard.optim.freezing import with_frozen
from anyshard.optim.groups import state_elements
from anyshard.run.plan import RunPlan
from anyshard.store.paths import AnyPath, path_of
from anyshard.store.url import Url

_PROBE_BYTES = 8 << 20
_SHARING_SECONDS = 3.0


def check_cache(config: TrainConfig) -> Iterator[Finding]:
    """Tokenized text takes about the room of the raw text, at most."""
    data = config.data
    named = map(path_of, (*data.data_path, *data.train_data_path, *data.valid_data_path, *data.test_data_path))
    files = [file for path in named for file in (path.glob("**/*") if path.is_dir() else [path]) if file.is_file()]
    if raw := sum(file.stat().st_size for file in files if file.suffix not in (".bin", ".idx")):
        folder = Cache.at(data.data_cache_path).root
        free = shutil.disk_usage(_existing(folder)).free
        text = f"{in_bytes(raw)} of raw data is tokenized into {folder}, which has {in_bytes(free)} free"
        advice = "; unless that is done already, set --data-cache-path to a larger disk."
        yield Finding("disk", "ok", text) if raw <= free else Finding("disk", "warning", text + advice)


def check_saves(plan: RunPlan, ranks: Group) -> Iterator[Finding]:
    flags, weights = plan.config.checkpoint, plan.model.tensors().values()
    exported = sum(spec.numel for spec in weights) * plan.dtype.itemsize
    export = path_of(flags.export_hf) if flags.export_hf else None
    if isinstance(export, Path):
        yield _room(export, exported, "the export takes", "choose another --export-hf.")
    if not plan.trains:
        return
    if not flags.save:
        yield Finding("disk", "warning", "without --save, a run that stops must start over.")
        return
    size, count, folder = checkpoint_bytes(plan), checkpoints_at_once(plan), path_of(flags.save)
    what = f"{count} checkpoint{'s' * (count > 1)} of {in_bytes(size)}"
    if isinstance(folder, Url):
        yield Finding("disk", "ok", f"{what}: {in_bytes(count * size)} in {folder}")
    else:
        beside = isinstance(export, Path) and _existing(folder).stat().st_dev == _existing(export).stat().st_dev
        fix = "choose another --save, or set --keep-last or a larger --save-interval."
        yield _room(
            folder, count * size + (exported if beside else 0), f"{what}{' and the export' if beside else ''}:", fix
        )
    yield _try_writing(folder, size, ranks)
    if not flags.save_interval:
        yield Finding("disk", "warning", "without --save-interval, a crash loses the whole run.")


def checkpoint_bytes(plan: RunPlan) -> int:
    """Frozen weights that came from a file stay there."""
    frozen = 0 if plan.origin.checkpoint else plan.dtype.itemsize
    specs = plan.model.tensors().values()
    trained = with_frozen(plan.config.optimizer.frozen, plan.model.tensors())
    state = 0 if plan.config.checkpoint.no_save_optim else state_elements(plan.config.optimizer, trained)
    a = plan.model.architecture
    resting = [] if a and a.lora and plan.origin.checkpoint else plan.kept_names
    kept = sum(math.prod(plan.source.shape(name)) * plan.source.dtype(name).itemsize for name in resting)
    return 4 * state + kept + sum(spec.numel * (4 if spec.trainable else frozen) for spec in specs)


def checkpoints_at_once(plan: RunPlan) -> int:
    """Return the most new checkpoints that --save holds. An old one goes only after the next is whole."""
    flags, run, first, last = plan.config.checkpoint, plan.config.run, plan.progress.iteration, plan.last_iteration
    intervals = [flags.save_interval, run.eval_interval if flags.keep_best else None]
    count = 1 + flags.keep_best + sum(max(0, (last - 1) // every - first // every) for every in intervals if every)
    return min(count, flags.keep_last + flags.keep_best + 1) if flags.keep_last else count


def _existing(path: Path) -> Path:
    return next(folder for folder in (path.absolute(), *path.absolute().parents) if folder.exists())


def _room(folder: Path, needed: int, what: str, fix: str) -> Finding:
    free = shutil.disk_usage(_existing(folder)).free
    text = f"{what} {in_bytes(needed)}, and {folder} has {in_bytes(free)} free"
    return Finding("disk", "ok", text) if needed <= free else Finding("disk", "failed", f"{text}; {fix}")


def _remove_quietly(probe: AnyPath) -> None:
    with suppress(OSError, StoreError):
        probe.unlink(missing_ok=True)


def _try_writing(folder: AnyPath, size: int, ranks: Group) -> Finding:
    """Write a file where the checkpoints will go, have every rank look for it, and leave nothing behind."""
    with ExitStack() as files:
        outcome: dict[str, object] = {}
        try:
            if ranks.rank == 0:
                probe = (folder if isinstance(folder, Url) else _existing(folder)) / f".doctor-{os.urandom(4).hex()}"
                content, started = os.urandom(_PROBE_BYTES), time.perf_counter()
                files.callback(_remove_quietly, probe)
                write_synced(probe, content)
                outcome = {"path": str(probe), "rate": _PROBE_BYTES / (time.perf_counter() - started)}
        except OSError as error:
            outcome = {"error": error.strerror}
        except StoreError as error:
            outcome = {"error": str(error).rstrip(".")}
        found = ranks.broadcast_json(outcome, 0)
        if "error" in found:
            return Finding("disk", "failed", f"{folder} cannot be written ({found['error']}); choose another --save.")
        deadline = time.monotonic() + _SHARING_SECONDS
        while not path_of(found["path"]).exists() and time.monotonic() < deadline:
            time.sleep(0.1)
        sees = ranks.gather_json(path_of(found["path"]).exists())
    if not all(sees):
        text = f"rank {sees.index(False)} does not see what rank 0 writes to {folder}; save on a shared file system."
        return Finding("disk", "failed", text)
    speed = f"{found['rate'] / 1e6:,.0f} MB/s, or {size / found['rate']:.2g} s for a checkpoint"
    return Finding("disk", "ok", f"all ranks see {folder}; one writes at {speed}")
