"""Giving a run's weights back to the model object that it began with. They travel as an export in the cache."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from anyshard.config.environment import seat_from_environment
from anyshard.config.train import TrainConfig
from anyshard.data.files.cache import Cache
from anyshard.errors import InputError
from anyshard.launch.in_memory import kept, scratch
from anyshard.terminal import warn

_UNCHANGED = "the model object keeps its old weights"


@contextlib.contextmanager
def weights_returning(config: TrainConfig, model: Any) -> Iterator[Path | None]:
    """Yield the folder for the run to export to, or None. Afterwards, load that export into `model`."""
    flags, trains = config.checkpoint, not (config.run.dry_run or config.run.skip_train)
    stores = bool(flags.save or flags.export_hf or flags.export_peft)
    if model is None or not trains:
        yield None
        return
    if why := _why_not(config):
        if not stores:
            raise InputError(f"{why}, so {_UNCHANGED}, and the run would be lost; give `save`.")
        warn(f"{why}, so {_UNCHANGED}.")
        yield None
        return
    cache = Cache.at(config.data.data_cache_path)
    with scratch(cache) as folder:
        yield (export := Path(folder, "trained"))
        if export.is_dir() and not _loaded(model, export):
            place = "" if stores else f" The trained model is in {kept(cache, export)}."
            warn(f"the run has changed the model's class or shapes, so {_UNCHANGED}.{place}")


def _why_not(config: TrainConfig) -> str | None:
    if layers := config.extensions.loaded.layers:
        return f"transformers has no place for the layer {layers[0].__name__}"
    if seat_from_environment(os.environ):
        return "under torchrun or srun each rank has a model object of its own"
    return None


def _loaded(model: Any, folder: Path) -> bool:
    """Return whether the export fits the model. If it does not, the model stays as it is."""
    if json.loads((folder / "config.json").read_text()).get("architectures") != [type(model).__name__]:
        return False
    trained = type(model).from_pretrained(folder, dtype=model.dtype).state_dict()
    if {name: each.shape for name, each in trained.items()} != {
        n: each.shape for n, each in model.state_dict().items()
    }:
        return False
    model.load_state_dict(trained)
    return True
