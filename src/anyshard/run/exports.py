"""Where the exports of --export-hf and --export-peft go."""

import itertools
import tempfile
from collections.abc import Callable
from pathlib import Path

from anyshard.checkpoint.destination import check_destination
from anyshard.checkpoint.formats import holds_checkpoint
from anyshard.checkpoint.huggingface.peft import check_peft_exportable
from anyshard.checkpoint.huggingface.write import check_exportable
from anyshard.config.fields import dashed
from anyshard.config.train import TrainConfig
from anyshard.errors import AnyshardError, InputError, StoreError
from anyshard.run.plan import RunPlan
from anyshard.store.files import move, remove, same_content
from anyshard.store.paths import AnyPath, entries_in, lies_in, path_of
from anyshard.store.url import Url

EXPORTS = ("export_hf", "export_peft")
_WRITTEN_MEANWHILE = ("save", "metrics_file", "tensorboard_dir", "wandb_save_dir", "data_cache_path", "profile_dir")


def check_export_folders(config: TrainConfig, finished: bool | None = None) -> None:
    """finished: whether the run has no step left, and so may have exported before. None if that is not known yet."""
    settings, save = config.to_dict(), config.checkpoint.save
    if finished is None:
        finished = bool(save and holds_checkpoint(path_of(save)))
    paths = {name: path_of(settings[name]) for name in (*EXPORTS, *_WRITTEN_MEANWHILE) if settings[name]}
    if not config.log.profile:
        paths.pop("profile_dir", None)
    for name in paths.keys() & EXPORTS:
        if not (finished and paths[name].is_dir()):
            check_destination(paths[name])
        for other, path in paths.items():
            if other != name and lies_in(path, paths[name]):
                raise InputError(
                    f"{dashed(name)} must be a folder of its own, but {dashed(other)} lies in it; choose another."
                )


def check_exports(plan: RunPlan) -> None:
    """Refuse now what would otherwise fail at the end of the run."""
    resumed = plan.origin.progress is not None and plan.trains
    check_export_folders(plan.config, resumed and plan.progress.iteration >= plan.last_iteration)
    if plan.config.checkpoint.export_hf:
        check_exportable(plan.architecture)
    if plan.config.checkpoint.export_peft:
        check_peft_exportable(plan.architecture)


def free_folder_near(folder: AnyPath, label: str) -> AnyPath:
    """Return a new folder that can be written: beside `folder`, else in the working or the temporary folder."""
    for parent in (
        (folder if isinstance(folder, Url) else folder.absolute()).parent,
        Path.cwd(),
        Path(tempfile.gettempdir()),
    ):
        names = (f"{folder.name}-{label}" + (f"-{count}" if count > 1 else "") for count in itertools.count(1))
        try:
            free = next(path for path in (parent / name for name in names) if not (path.is_symlink() or path.exists()))
            check_destination(free)
        except (InputError, StoreError, OSError):
            continue
        return free
    raise InputError(f"no folder beside {folder}, nor the working or the temporary folder, can be written.")


def deliver(folder: AnyPath, write: Callable[[AnyPath], None]) -> None:
    """Have `write` fill a new folder that ends up as `folder`, whatever has appeared there since the start."""
    try:
        check_destination(folder)
    except InputError:
        spare = free_folder_near(folder, "new")
    else:
        write(folder)
        return
    write(spare)
    # A folder passes for a model once it has its config, so that moves last.
    files = sorted(entries_in(spare), key=lambda file: file.name.endswith("config.json"))
    try:
        differing = [f for f in files if (folder / f.name).exists() and not _same(f, folder / f.name)]
        weights = [file for file in files if file.suffix == ".safetensors"]
        if differing and not all((folder / file.name).exists() and file not in differing for file in weights):
            raise FileExistsError(f"it holds another {differing[0].name}")
        for file in files:
            if not (folder / file.name).exists():
                move(file, folder / file.name)
    except OSError as error:
        raise AnyshardError(f"{folder} cannot take the export ({error}), so the model is in {spare}.") from None
    remove([spare])


def _same(ours: AnyPath, theirs: AnyPath) -> bool:
    return ours.is_dir() or same_content(ours, theirs)
