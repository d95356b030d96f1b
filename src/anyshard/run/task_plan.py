"""Planning the run of a user's own model."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from anyshard.checkpoint.stored import Checkpoint
from anyshard.comm.group import Group
from anyshard.config.fields import dashed, flatten
from anyshard.config.train import TrainConfig
from anyshard.errors import InputError
from anyshard.kernels.choice import check_flag
from anyshard.layout.stages import grid_of
from anyshard.own.batches import Examples
from anyshard.own.model import OwnModel
from anyshard.own.task import Task
from anyshard.planner.choose import choose_layout
from anyshard.run.averaging import with_average
from anyshard.run.differences import differences
from anyshard.run.execution import Hardware, plan_execution
from anyshard.run.freezing import with_freezing
from anyshard.run.length import BatchSizes
from anyshard.run.lr_schedule import check_length, with_schedule
from anyshard.run.origin import Origin
from anyshard.run.param_groups import check_optimizer
from anyshard.run.plan import RunPlan
from anyshard.run.resume import completed, starting_progress, with_optimizer


@dataclass(frozen=True)
class TaskData:
    """What the loop asks of `TrainingData`. The position in the data is just the count of samples."""

    train: Examples
    valid: dict[str, Examples]
    test: dict[str, Examples]
    objective = None
    examples_per_sample = None

    @property
    def samples_per_epoch(self) -> int:
        return len(self.train)

    @property
    def summary(self) -> list[str]:
        held_out = "".join(f", {len(examples):,} held out" for examples in self.valid.values())
        return [f"{len(self.train):,} samples{held_out}"]

    def position(self, consumed: int) -> None:
        return None


def plan_task(task: Task, config: TrainConfig, origin: Origin, hardware: Hardware, model: OwnModel | None) -> RunPlan:
    """model: the task's, if an earlier plan has built it already."""
    check_flag(hardware.device_type, config.parallel)
    config = completed(config, origin)
    notes = [*config.notes, *_unused_flags(config)]
    config = config.replace(sequence_parallel=False)
    progress = starting_progress(config, origin, grid_of(config.parallel, hardware.world_size).dp, notes)
    assert progress.seed is not None and progress.global_batch_size
    sizes, seed = BatchSizes.of(config.run, progress.global_batch_size, config.data.seq_length), progress.seed
    valid = {} if task.valid_dataset is None else {"": Examples(task, task.valid_dataset, seed, shuffle=False)}
    data: Any = TaskData(Examples(task, task.dataset, seed, task.shuffle), valid, {})
    if config.run.skip_train:
        progress, load_optimizer, last = dataclasses.replace(progress, schedule=None), False, progress.iteration
    else:
        check_length(config)
        progress, load_optimizer = with_optimizer(config, origin, progress, notes)
        fingerprint = [f"{type(task.dataset).__name__} of {len(task.dataset)}"]
        progress, last = with_schedule(config, origin, progress, sizes, len(task.dataset), fingerprint, notes)
    model = model or OwnModel(task, seed, config.precision.dtype_name, origin.checkpoint)
    source = model.starting_weights(origin.checkpoint, origin.progress is not None, notes)
    warnings = [*config.warnings, *differences(config, origin, None)]
    if not config.run.skip_train:
        source, progress = with_freezing(config, origin, model, source, progress, load_optimizer, notes)
        source = with_average(config, origin, model, source, load_optimizer, notes)
        warnings += check_optimizer(config, model.tensors().values(), source if load_optimizer else None)
    if model.mixes:
        config = _with_fixed_micro_batch(config, origin.checkpoint if origin.progress else None, sizes.final, notes)
        notes.append(
            f"the result depends on --micro-batch-size, since {model.mixes}. Micro-batches hold "
            f"{config.parallel.micro_batch_size} samples, the same ones under every layout."
        )
    if config.parallel.zero >= 2 and len(model.anatomy.sections) == 1:
        notes.append(
            f"ZeRO stage {config.parallel.zero} gathers a section at a time, and {model.name} is one section; "
            "add anyshard.CutPoint modules to save memory."
        )
    execution = plan_execution(config, model, sizes.final, hardware)
    return RunPlan(
        config=config,
        origin=origin,
        source=source,
        model=model,
        data=data,
        progress=progress,
        load_optimizer=load_optimizer,
        batch_sizes=sizes,
        last_iteration=last,
        execution=execution,
        notes=(*notes, *execution.notes),
        warnings=tuple(warnings),
    )


def with_best_layout(plan: RunPlan, hardware: Hardware, ranks: Group | None = None) -> RunPlan:
    """Do what --auto-layout asks for. Hosts may differ, so the first of `ranks` chooses for all."""
    ranks, devices = ranks or Group(), hardware.world_size
    flags = ranks.together(lambda: None if ranks.rank else choose_layout(plan.job(plan.config), devices))
    flags = ranks.broadcast_json(flags, 0)
    if (used := flags["nproc_per_node"]) < devices:
        raise InputError(f"no layout of this model and batch size fits {devices} processes; start {used}.")
    config = plan.config.replace(**flags, auto_layout=False)
    return dataclasses.replace(plan, config=config, execution=plan.execution_under(config, hardware))


def _with_fixed_micro_batch(
    config: TrainConfig, resumed: Checkpoint | None, global_batch_size: int, notes: list[str]
) -> TrainConfig:
    stored = resumed.settings.get("micro_batch_size") if resumed else None
    size = config.parallel.micro_batch_size or stored or global_batch_size
    if stored not in (None, size):
        notes.append(f"--micro-batch-size changes from {stored} to {size}.")
    return config.replace(micro_batch_size=size)


def _unused_flags(config: TrainConfig) -> list[str]:
    """A script may well read --data-path or --hidden-size for itself, so these are no error."""
    defaults = TrainConfig().to_dict()
    given = flatten(config.model) | flatten(config.tokenizer) | flatten(config.data)
    given |= {"compile": config.parallel.compile, "sequence_parallel": config.parallel.sequence_parallel}
    names = [dashed(name) for name, value in given.items() if value != defaults[name] and name != "extension"]
    if config.parallel.recompute == "selective":
        names.append("selective recomputation")
    return [f"with a task's own model, anyshard itself does not act on {', '.join(names)}."] if names else []
