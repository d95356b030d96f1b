"""A run's checkpoints and exports."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch

from anyshard.checkpoint.ema import averaged_weights
from anyshard.checkpoint.huggingface.peft import write_peft
from anyshard.checkpoint.huggingface.write import write_huggingface
from anyshard.checkpoint.live import read_on_first_rank
from anyshard.checkpoint.native.folder import iteration_folder
from anyshard.checkpoint.native.on_disk import FolderLock
from anyshard.checkpoint.native.read import FORMAT
from anyshard.checkpoint.native.save import Saver, lock_folder
from anyshard.checkpoint.stored import Base, Checkpoint
from anyshard.comm.world import World
from anyshard.config.progress import Progress
from anyshard.config.train import TrainConfig
from anyshard.engine.engine import Engine
from anyshard.errors import AnyshardError, InputError
from anyshard.layout.boxes import Box
from anyshard.optim.freezing import is_frozen
from anyshard.run.exports import check_export_folders, check_exports, deliver, free_folder_near
from anyshard.run.plan import RunPlan
from anyshard.state.param import Held
from anyshard.store.lease import Lease
from anyshard.store.paths import AnyPath, path_of
from anyshard.training.companions import Companion, outside
from anyshard.training.recipe import Attachments

_LARGEST_PART = 1 << 26
Placing = Callable[[AnyPath, Callable[[AnyPath], None]], None]
"""Gets an export's folder and the function that writes the export into a new folder."""


def _directly(folder: AnyPath, write: Callable[[AnyPath], None]) -> None:
    write(folder)


class Storage:
    """Holds the lock on --save for as long as the run lives."""

    def __init__(self, flags: TrainConfig, world: World) -> None:
        config = self._config = flags.checkpoint
        self._world = world
        self._lock: FolderLock | Lease | None = None
        self._saver: Saver | None = None
        self._base: Base | None = None
        self._carried: list[Held] | None = None
        self._companions: Mapping[str, Companion] = {}
        self.saved_at: int | None = None
        """The iteration whose checkpoint --save is known to hold."""
        world.host.on_first(lambda: self._claim(flags))
        if config.save:
            group = world.new_host_group() if config.async_save else world.host
            lease = self._lock if isinstance(self._lock, Lease) else None
            self._saver = Saver(path_of(config.save), group, config.keep_last, config.async_save, lease)

    def check(self, plan: RunPlan) -> None:
        """Refuse now what would otherwise fail at the end of the run."""
        if self._world.rank == 0:
            check_exports(plan)
        stored, iteration = plan.origin.checkpoint, plan.progress.iteration
        own = self._saver and iteration_folder(self._saver.root, iteration).resolve()
        self.saved_at = iteration if stored and stored.path.resolve() == own else None

    def open(self, plan: RunPlan, base: Base | None, companions: Mapping[str, Companion]) -> None:
        """Note where the frozen weights lie, and what else to save."""
        self._base, self._companions = base, companions
        if plan.trains:
            # Their files may be gone by the first save, as under --keep-last.
            self._carried_share(plan)

    def save(
        self,
        plan: RunPlan,
        engine: Engine,
        progress: Progress,
        folder: str | AnyPath | None = None,
        attach: Callable[[], Attachments] = dict,
    ) -> AnyPath:
        saver = self._saver
        if folder is not None and not (saver and path_of(folder).resolve() == saver.root.resolve()):
            saver = Saver(path_of(folder), self._world.host)
        if saver is None:
            raise InputError("there is no folder to save in; set --save, or pass one.")
        attachments = attach()
        if saver is self._saver:
            self.wait()
            self._world.host.on_first(self._renew_lock)
        with_optimizer = plan.trains and not self._config.no_save_optim
        progress = dataclasses.replace(
            progress,
            data_position=plan.data.position(progress.consumed_samples) if plan.trains else progress.data_position,
            optimizer=progress.optimizer if with_optimizer else None,
            dropout_seed=None if self._config.no_save_rng else progress.dropout_seed,
        )
        others = {role: model.describe(plan, with_optimizer) for role, model in self._companions.items()}
        held = engine.parameters.owned(with_optimizer) + ([] if with_optimizer else engine.parameters.owned_averages())
        path = saver.save(
            self._with_carried(plan, outside(self._base, held)),
            dataclasses.replace(describe(plan, progress), base=self._base, companions=others, attachments=attachments),
            {role: model.held(with_optimizer) for role, model in self._companions.items()},
        )
        if saver is self._saver:
            self.saved_at = progress.iteration
        return path

    def export_hf(
        self, plan: RunPlan, engine: Engine, folder: AnyPath, placing: Placing = _directly, ema: bool = False
    ) -> None:
        def write(live: Checkpoint) -> None:
            placing(folder, lambda place: write_huggingface(live, place, plan.dtype))

        self._export(plan, engine, describe(plan, None), write, ema)

    def export_peft(
        self, plan: RunPlan, engine: Engine, folder: AnyPath, placing: Placing = _directly, ema: bool = False
    ) -> None:
        def write(live: Checkpoint) -> None:
            placing(folder, lambda place: write_peft(live, place))

        self._export(plan, engine, dataclasses.replace(describe(plan, None), base=self._base), write, ema)

    def deliver_exports(self, plan: RunPlan, engine: Engine) -> Iterator[str]:
        """Write the exports that the flags ask for, and yield each one's folder."""
        for folder, export in ((self._config.export_hf, self.export_hf), (self._config.export_peft, self.export_peft)):
            if folder:
                export(plan, engine, path_of(folder), deliver, self._config.export_ema)
                yield folder

    def folder_for_rescue(self) -> AnyPath | None:
        """Return where to save a run without --save, if it was meant to leave a model behind."""
        export, host = self._config.export_hf or self._config.export_peft, self._world.host
        if not export:
            return None
        folder = host.together(lambda: None if host.rank else str(free_folder_near(path_of(export), "checkpoint")))
        return path_of(host.broadcast_json(folder, 0))

    def wait(self) -> None:
        try:
            if self._saver:
                self._saver.wait()
        except AnyshardError:
            self.saved_at = None
            raise

    def close(self) -> None:
        if self._saver:
            self._saver.close()
        if self._lock:
            self._lock.close()

    def _export(
        self, plan: RunPlan, engine: Engine, about: Checkpoint, write: Callable[[Checkpoint], None], ema: bool
    ) -> None:
        if ema and not (plan.trains and plan.config.optimizer.ema_decay):
            raise InputError("this run keeps no moving average to export; train with --ema-decay, or see --use-ema.")
        held = self._with_carried(plan, engine.parameters.owned(optimizer=False))
        if ema:
            held += engine.parameters.owned_averages()
        read_on_first_rank(self._world.host, held, about, lambda live: write(averaged_weights(live) if ema else live))

    def _with_carried(self, plan: RunPlan, held: list[Held]) -> list[Held]:
        rounded = set(rounded_names(plan))
        return [box for box in held if box.name not in rounded] + self._carried_share(plan)

    def _carried_share(self, plan: RunPlan) -> list[Held]:
        """Return this rank's share of the tensors that no device and no base holds in full. It stays on the host."""
        source, host, in_base = plan.source, self._world.host, self._base.tensors if self._base else {}
        if self._carried is None:
            names = [*plan.kept_names, *rounded_names(plan)]
            boxes = {name: Box.whole(source.shape(name)) for name in names if name not in in_base}
            parts = sorted((part.numel, name, part.offset, part) for name in boxes for part in _parts(boxes[name]))
            own = parts[host.rank :: host.size]
            held = [Held(name, box, torch.empty(box.size, dtype=source.dtype(name))) for _, name, _, box in own]
            if boxes:
                host.together(lambda: source.read_all(held))
            self._carried = held
        return self._carried

    def _claim(self, flags: TrainConfig) -> None:
        check_export_folders(flags)
        if self._config.save:
            self._lock = lock_folder(path_of(self._config.save))

    def _renew_lock(self) -> None:
        assert self._lock is not None
        self._lock.renew()


def rounded_names(plan: RunPlan) -> list[str]:
    """Return the tensors under --freeze that the devices hold only rounded, having no master weights for them."""
    patterns = plan.config.optimizer.frozen
    # A task's weights stay in float32.
    if not (patterns and plan.trains and plan.model.architecture) or plan.dtype == torch.float32:
        return []
    frozen = (spec.name for spec in plan.model.tensors().values() if spec.trainable and is_frozen(patterns, spec))
    return [name for name in frozen if plan.source.dtype(name) != plan.dtype]


def _parts(whole: Box) -> list[Box]:
    """Cut a large tensor by rows, so that no one rank holds all of a layer's experts."""
    if whole.numel <= _LARGEST_PART:
        return [whole]
    rows, step = whole.along(0), max(1, whole.size[0] * _LARGEST_PART // whole.numel)
    return [whole.narrow(0, rows[start : start + step]) for start in rows[::step]]


def describe(plan: RunPlan, progress: Progress | None) -> Checkpoint:
    """Return all that a checkpoint of the run holds but the tensors that ranks hold."""
    return Checkpoint(
        format=FORMAT,
        path=Path("the running model"),
        architecture=plan.source.architecture,
        pieces={name: plan.source.pieces[name] for name in plan.kept_names},
        progress=progress,
        layout=plan.execution.layout,
        compute_dtype=plan.dtype,
        assets=plan.assets,
        settings=plan.config.to_dict(),
    )
