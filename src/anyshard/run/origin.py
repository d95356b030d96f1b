"""Where a run starts: which checkpoint, if any, and how much of it is taken."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from anyshard.checkpoint.ema import averaged_weights
from anyshard.checkpoint.formats import holds_checkpoint, open_checkpoint, open_hf_model, whole_checkpoints
from anyshard.checkpoint.stored import Checkpoint
from anyshard.config.data import PATH_FLAGS
from anyshard.config.progress import Progress
from anyshard.config.train import TrainConfig
from anyshard.data.text.tokenized import Resumed
from anyshard.errors import DamagedCheckpointError, InputError
from anyshard.store.paths import AnyPath, lies_in, path_of

_READERS = 2
"""The generation of the data readers. A run records all that it has used; one that records none has used the first."""


@dataclass(frozen=True)
class Origin:
    checkpoint: Checkpoint | None = None
    """None for a new model."""
    progress: Progress | None = None
    """What the run goes on from; None if it takes only the weights."""
    load_optimizer: bool = True
    load_rng: bool = True
    reset_progress: bool = False
    found_in_save: bool = False
    """It was picked up from --save unasked, so the run still has to prove to be the same one."""

    def checked(self, rank: int = 0, ranks: int = 1) -> "Origin":
        """Return it, having checked the sizes of one rank's share of its files."""
        if self.checkpoint:
            self.checkpoint.check_files(rank, ranks)
        return self


def candidate_origins(config: TrainConfig, warn: Callable[[str], None]) -> Iterator[Origin]:
    """Yield where to start, best first. The caller asks for the next only if it found this one damaged."""
    for origin in _origins(config, warn):
        yield _for_upcycling(config, origin) if config.model.upcycling.moe_use_upcycling else origin


def _origins(config: TrainConfig, warn: Callable[[str], None]) -> Iterator[Origin]:
    flags = config.checkpoint
    save, load = (path_of(path).resolve() if path else None for path in (flags.save, flags.load))
    if save and holds_checkpoint(save):
        yield from _origins_in_save(config, save, load, warn)
    elif load and flags.load and (holds_checkpoint(load) or (load != save and not flags.pretrained_checkpoint)):
        if not load.exists():
            raise InputError(f"--load {flags.load} does not exist; check the path. For a model's name, use --hf-model.")
        for checkpoint in whole_checkpoints(
            path_of(flags.load),
            flags.ckpt_step,
            warn,
            implementation=config.model.implementation,
            base=config.model.hf_model,
        ):
            yield _as_flags_say(config, checkpoint)
    elif flags.pretrained_checkpoint:
        checkpoint = _without_padding(
            config,
            open_checkpoint(flags.pretrained_checkpoint, flags.ckpt_step, implementation=config.model.implementation),
        )
        yield Origin(averaged_weights(checkpoint) if flags.use_ema else checkpoint)
    elif flags.exit_on_missing_checkpoint or flags.ckpt_step is not None:
        raise InputError(f"there is no checkpoint to load in {flags.load or flags.save or '--load'}; check the path.")
    else:
        yield Origin(
            open_hf_model(config.model.hf_model, implementation=config.model.implementation)
            if config.model.hf_model
            else None
        )


def start_identity(config: TrainConfig) -> dict[str, Any]:
    """Describe how the flags would start a run, were --save empty."""
    flags = config.checkpoint
    loads_elsewhere = flags.load and not (flags.save and path_of(flags.load).resolve() == path_of(flags.save).resolve())
    source = (flags.load if loads_elsewhere else None) or flags.pretrained_checkpoint or config.model.hf_model
    return {
        "source": str(path_of(source).resolve()) if source and path_of(source).exists() else source,
        "restart": "finetune" if flags.finetune else "reset-progress" if flags.reset_progress else None,
    }


def run_identity(config: TrainConfig, origin: Origin, data: Sequence[str]) -> dict[str, Any]:
    """Return the record by which a later start knows this run's checkpoints, having checked those found in --save."""
    stored = origin.progress.run if origin.progress else {}
    # Older readers may have made other samples of the same files.
    reread = "readers" not in stored and reads_the_same_paths(config, origin)
    if origin.found_in_save and data and stored.get("data") and not set(data) & set(stored["data"]) and not reread:
        raise _another_run(config, "was trained on other data")
    starts = list(stored.get("starts", []))
    if start_identity(config) not in starts:
        starts.append(start_identity(config))
    readers = stored.get("readers", [1] if stored else [])
    return {"starts": starts, "data": list(data), "readers": sorted({*readers, _READERS})}


def reads_the_same_paths(config: TrainConfig, origin: Origin) -> bool:
    settings = origin.checkpoint.settings if origin.checkpoint else {}
    given = {name: getattr(config.data, name) for name in PATH_FLAGS}
    return config.data.has_paths and all(list(settings.get(n) or ()) == list(v or ()) for n, v in given.items())


def resumed_as(config: TrainConfig, origin: Origin) -> Resumed:
    if not (origin.progress and origin.progress.run) or origin.reset_progress:
        return None
    is_old = origin.progress.run.get("readers", [1])[0] < _READERS
    return "released" if is_old and reads_the_same_paths(config, origin) else "yes"


def restart_warnings(config: TrainConfig, origin: Origin) -> list[str]:
    """Flags that qualify the --save folder itself apply at every start, which a requeued job would not want."""
    flags, stored = config.checkpoint, origin.checkpoint
    if not (stored and flags.save and stored.path.resolve().parent == path_of(flags.save).resolve()):
        return []
    again = [] if origin.load_optimizer else ["--no-load-optim"]
    if origin.progress is not None and flags.ckpt_step in (origin.progress.iteration, "best"):
        again.append("--ckpt-step")
    return [f"{name} will apply again at every restart; drop it once the run has saved." for name in again]


def _origins_in_save(
    config: TrainConfig, save: AnyPath, load: AnyPath | None, warn: Callable[[str], None]
) -> Iterator[Origin]:
    flags, start = config.checkpoint, start_identity(config)
    # Flags that qualify --load belong to the first start, unless this very folder is what they ask for.
    qualified = load in (save, None) and not start["restart"] and not flags.pretrained_checkpoint
    for checkpoint in whole_checkpoints(
        path_of(flags.save or save),
        flags.ckpt_step if qualified else None,
        warn,
        implementation=config.model.implementation,
    ):
        starts = checkpoint.progress.run.get("starts", []) if checkpoint.progress else []
        if load == save and not start["restart"]:
            known = True
        elif load == save or not (start["source"] or config.model.num_layers):
            known = any(start["restart"] in (None, earlier["restart"]) for earlier in starts)
        else:
            known = start in starts
        if known and qualified:
            yield dataclasses.replace(_as_flags_say(config, checkpoint), found_in_save=load is None)
        elif known:
            yield Origin(checkpoint, checkpoint.progress, found_in_save=load != save)
        elif load and load.parent == save and not start["restart"]:
            yield _as_flags_say(config, open_checkpoint(load, implementation=config.model.implementation))
            return
        else:
            how = f"did not start with --{start['restart']}" if load == save else "started from another model"
            raise _another_run(config, how)


def first_usable(origins: Iterator[Origin], use: Callable[[Origin], Any], warn: Callable[[str], None]) -> Any:
    """Return `use(origin)` for the first origin that does not turn out damaged."""
    origin = next(origins)
    while True:
        try:
            return use(origin)
        except DamagedCheckpointError as error:
            if (earlier := next(origins, None)) is None:
                raise
            warn(f"{error} Using an earlier checkpoint; nothing is deleted.")
            origin = earlier


def _as_flags_say(config: TrainConfig, checkpoint: Checkpoint) -> Origin:
    flags = config.checkpoint
    checkpoint = averaged_weights(checkpoint) if flags.use_ema else checkpoint
    progress, load_optimizer = checkpoint.progress, not flags.no_load_optim
    if progress and flags.finetune_keeps:
        load_optimizer &= flags.finetune_keeps != "data"
        schedule = progress.schedule if load_optimizer else None
        anew: dict[str, Any] = dict.fromkeys(("dropout_seed", "best_valid_loss", "best_iteration"))
        progress = dataclasses.replace(progress, iteration=0, schedule=schedule, run={}, **anew)
    elif flags.finetune:
        progress = None
    return Origin(
        _without_padding(config, checkpoint),
        progress,
        load_optimizer,
        not flags.no_load_rng,
        flags.reset_progress,
    )


def _for_upcycling(config: TrainConfig, origin: Origin) -> Origin:
    """Of a dense checkpoint a new run takes only the weights. A restart finds the mixture, and goes on with it."""
    stored, flags = origin.checkpoint, config.checkpoint
    if stored is None:
        raise InputError("--moe-use-upcycling needs a dense model to start from; give --load or --hf-model.")
    if stored.transformer.hosted:
        return origin
    if stored.transformer.experts:
        if not (origin.progress or stored.settings.get("moe_use_upcycling")):
            raise InputError(f"the model in {stored.path} has experts already; drop --moe-use-upcycling.")
        return origin
    if flags.save and lies_in(stored.path, flags.save):
        raise InputError(
            f"--save {flags.save} holds the dense model, and --moe-use-upcycling starts a new run; "
            "give that folder as --load, and save elsewhere."
        )
    return dataclasses.replace(origin, progress=origin.progress if flags.finetune_keeps else None, load_optimizer=False)


def _without_padding(config: TrainConfig, checkpoint: Checkpoint) -> Checkpoint:
    size = config.checkpoint.true_vocab_size
    if size is None or checkpoint.architecture is None:
        return checkpoint
    if size > (rows := checkpoint.architecture.vocab_size):
        raise InputError(f"--true-vocab-size {size} is more than the {rows} rows in {checkpoint.path}; lower it.")
    return checkpoint.with_vocab_size(size)


def _another_run(config: TrainConfig, how: str) -> InputError:
    save = config.checkpoint.save
    return InputError(
        f"--save {save} holds checkpoints of another run, which {how}. Choose another folder, "
        f"or continue that run with --load {save} and without --finetune or --reset-progress."
    )
