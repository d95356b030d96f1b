"""Opening a checkpoint whose format is not known beforehand."""

from collections.abc import Callable, Iterator
from pathlib import Path

from anyshard.checkpoint.base import with_base
from anyshard.checkpoint.huggingface.peft import ADAPTER_CONFIG, adapter_folder, open_peft
from anyshard.checkpoint.huggingface.read import is_huggingface, open_huggingface
from anyshard.checkpoint.implementation import as_implemented, implementation_of, with_trust
from anyshard.checkpoint.megatron.read import is_megatron, open_megatron
from anyshard.checkpoint.native.folder import TRACKER, is_native, iteration_folder, iterations_in, tracked_iteration
from anyshard.checkpoint.native.read import open_native
from anyshard.checkpoint.stored import Checkpoint
from anyshard.config.hosted import AUTO, Implementation
from anyshard.config.run import CheckpointStep
from anyshard.errors import DamagedCheckpointError, InputError
from anyshard.store.paths import AnyPath, path_of


def holds_checkpoint(path: AnyPath) -> bool:
    """Whether there is a checkpoint of any format at `path`, whole or damaged."""
    found = is_native(path) or bool(iterations_in(path)) or (path / TRACKER).exists()
    return found or is_huggingface(path) or is_megatron(path) or (path / ADAPTER_CONFIG).is_file()


def open_checkpoint(
    path: str | AnyPath,
    iteration: CheckpointStep | None = None,
    *,
    implementation: Implementation = AUTO,
    base: str | None = None,
) -> Checkpoint:
    """Open a run's newest checkpoint, one iteration's folder, or a Hugging Face model by folder or name.

    base: if those are PEFT's adapters, the model to take in place of the one that they name.
    """
    _ = implementation.extensions.loaded  # A file that cannot be run is refused even where nothing needs it.
    if (path_of(path).exists() or _looks_like_model_name(str(path))) and (folder := adapter_folder(path)):
        return _open_adapters(folder, implementation, base)
    if isinstance(iteration, str):
        newest = _open_own(path, None, implementation)
        if newest.progress is None or newest.progress.best_iteration is None:
            raise InputError(f"--ckpt-step best needs a run that was trained with --keep-best, which {path} was not.")
        path, iteration = newest.path.parent, newest.progress.best_iteration
    own = with_trust(_open_own(path, iteration, implementation), implementation.trust_remote_code)
    return as_implemented(_with_base(own.with_extensions(implementation.extensions)), implementation)


def open_hf_model(name_or_folder: str, *, implementation: Implementation = AUTO) -> Checkpoint:
    """Open what --hf-model names: a whole model, or PEFT's adapters on their base."""
    if folder := adapter_folder(name_or_folder):
        return _open_adapters(folder, implementation, None)
    return open_huggingface(name_or_folder, implementation=implementation)


def _open_adapters(folder: AnyPath, implementation: Implementation, base: str | None) -> Checkpoint:
    def open_base(place: str) -> Checkpoint:
        if not path_of(place).exists():
            return open_huggingface(place, implementation=implementation)
        own = with_trust(_open_own(place, None, implementation), implementation.trust_remote_code)
        return as_implemented(_with_base(own.with_extensions(implementation.extensions)), implementation)

    return open_peft(folder, open_base, base)


def open_companion(checkpoint: Checkpoint, role: str) -> Checkpoint:
    same = implementation_of(checkpoint)
    return _with_base(with_trust(checkpoint.companions[role], same.trust_remote_code).with_extensions(same.extensions))


def _with_base(checkpoint: Checkpoint) -> Checkpoint:
    same = implementation_of(checkpoint)
    return with_base(checkpoint, lambda place: as_implemented(_open_own(place, None, same), same))


def _open_own(path: str | AnyPath, iteration: int | None, implementation: Implementation) -> Checkpoint:
    folder = path_of(path)
    if is_native(folder):
        return open_native(folder)
    if _is_native_run(folder):
        if iteration is None:
            iteration = _newest_first(folder)[0]
        chosen = iteration_folder(folder, iteration)
        if not chosen.is_dir():
            kind = DamagedCheckpointError if iteration == tracked_iteration(folder) else InputError
            raise kind(f"{chosen} is missing; {folder} holds iterations {sorted(iterations_in(folder))}.")
        return open_megatron(chosen) if not is_native(chosen) and is_megatron(chosen) else open_native(chosen)
    if is_megatron(folder):
        return open_megatron(folder, iteration)
    if is_huggingface(folder) or (not folder.exists() and _looks_like_model_name(str(path))):
        return open_huggingface(str(path), implementation=implementation)
    problem = "holds no checkpoint" if folder.is_dir() else "is not a folder" if folder.exists() else "does not exist"
    raise InputError(f"{path} {problem}; give the folder of an anyshard, Megatron or Hugging Face checkpoint.")


def whole_checkpoints(
    path: AnyPath,
    iteration: CheckpointStep | None,
    warn: Callable[[str], None],
    *,
    implementation: Implementation = AUTO,
    base: str | None = None,
) -> Iterator[Checkpoint]:
    """Yield the checkpoints that a resume may use, best first, passing over those that show damage when opened.

    The caller asks for the next one if it finds damage while reading. A chosen iteration has no stand-in.
    """
    if iteration is not None or not _is_native_run(path):
        yield open_checkpoint(path, iteration, implementation=implementation, base=base)
        return
    if tracked_iteration(path) is None:
        warn(f"{path / TRACKER} is missing or damaged; using the newest checkpoint in the folder.")
    damage = []
    for candidate in _newest_first(path):
        try:
            checkpoint = open_checkpoint(path, candidate, implementation=implementation)
        except DamagedCheckpointError as error:
            damage.append(str(error))
            warn(f"{error} Trying an earlier checkpoint; nothing is deleted.")
        else:
            yield checkpoint
    if damage:
        raise DamagedCheckpointError(
            f"{path} holds no whole checkpoint: {damage[0]} Restore it, or use another folder."
        )


def _is_native_run(path: AnyPath) -> bool:
    return any(is_native(iteration_folder(path, iteration)) for iteration in iterations_in(path))


def _newest_first(root: AnyPath) -> list[int]:
    """Folders beyond the tracked one were never committed, or belong to steps that the run went back on."""
    found, tracked = iterations_in(root), tracked_iteration(root)
    if tracked is None:
        return found
    return [iteration for iteration in found if iteration <= tracked] if tracked in found else [tracked, *found]


def _looks_like_model_name(path: str) -> bool:
    return path.count("/") == 1 and not path.startswith(("/", ".", "~")) and not Path(path).parent.exists()
