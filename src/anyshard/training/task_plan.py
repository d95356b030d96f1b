"""Planning the run of a user's own model, and building its engine."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from anyshard.checkpoint.stored import Checkpoint
from anyshard.comm.group import Group
from anyshard.comm.world import World
from anyshard.config.fields import dashed, flatten
from anyshard.config.train import TrainConfig
from anyshard.cost.fit import replica_count
from anyshard.errors import InputError
from anyshard.kernels.choice import check_flag
from anyshard.optim.rules import Rates
from anyshard.own.batches import Examples
from anyshard.own.model import OwnModel
from anyshard.own.stages import OwnStages, tied_ranks
from anyshard.own.task import Task
from anyshard.planner.choose import choose_for
from anyshard.planner.task_job import TaskJob
from anyshard.training.ballot import Ballot
from anyshard.training.differences import differences
from anyshard.training.engine import Engine, StepResult
from anyshard.training.execution import Execution, Hardware
from anyshard.training.length import BatchSizes
from anyshard.training.objectives import Objective
from anyshard.training.origin import Origin
from anyshard.training.plan import RunPlan
from anyshard.training.resume import completed, starting_progress, with_optimizer
from anyshard.training.task_layout import job_of, plan_task_execution
from anyshard.training.timetable import check_length, with_schedule

_ONLY_FOR_TRANSFORMERS = {
    "tensor_model_parallel_size": "use --pp and replicas",
    "export_hf": "call anyshard.load_weights on the checkpoint",
    "export_peft": "call anyshard.load_weights on the checkpoint",
    "hf_model": "load it in the function that builds the model",
    "decoupled_lr": "drop it",
    "data_order": "drop it",
    "fp8": "drop it",
    "fp8_format": "drop it",
}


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


class TaskEngine(Engine):
    model: OwnStages

    def train_step(
        self,
        batches: Sequence[Any],
        objective: Objective,
        rates: Rates,
        number: int,
        loss_scale: float = 1.0,
        ballot: Ballot | None = None,
    ) -> StepResult:
        result = super().train_step(batches, objective, rates, number, loss_scale, ballot)
        self.model.finish_step(sum(batch.weight for batch in batches), updated=not result.skipped)
        return result


@dataclass(frozen=True)
class TaskPlan(RunPlan):
    """Its `architecture` and `tokenizer` are None."""

    model: OwnModel

    @property
    def flops_per_token(self) -> float:
        return 3 * sum(section.operations for section in self.model.anatomy.sections) / self.model.anatomy.weight

    def execution_under(self, config: TrainConfig, hardware: Hardware) -> Execution:
        check_task_flags(config)
        if self.model.anatomy.mixes and config.parallel.micro_batch_size != self.execution.micro_batch_size:
            raise InputError(f"--micro-batch-size is no mere layout here, since {self.model.anatomy.mixes}; keep it.")
        return plan_task_execution(config, self.model, self.batch_sizes.final, hardware)

    def best_layout(self, config: TrainConfig, devices: int) -> dict[str, Any]:
        return choose_for(self.job(config), devices)

    def job(self, config: TrainConfig) -> TaskJob:
        fixed = {"micro_batch_size": self.execution.micro_batch_size} if self.model.anatomy.mixes else {}
        return job_of(config.replace(**fixed), self.model, self.batch_sizes.final)

    def build_engine(self, world: World) -> Engine:
        layout, parallel = self.execution.layout, self.config.parallel
        mesh = world.mesh(layout, tied_ranks(self.model.anatomy, layout))
        stages = OwnStages(self.model, mesh, self.dtype, parallel)
        optimizer = self.config.optimizer if self.trains else None
        engine = TaskEngine(stages, mesh, torch.float32, parallel, optimizer, self.kernels)
        stages.occupy_module()
        return engine

    def describe_model(self) -> tuple[str, int]:
        """Return a line for the summary, and the number of parameters."""
        weights, sections = self.model.anatomy.weights, len(self.model.anatomy.sections)
        shared = [name for name, weight in weights.items() if len(weight.sections) > 1 and weight.trainable]
        names = ", ".join(shared[:3]) + (f" and {len(shared) - 3} more" if len(shared) > 3 else "")
        text = f"{sections} section{'s' * (sections > 1)}" + (f", which share {names}" if shared else "")
        return text, sum(weight.numel for weight in weights.values() if weight.is_parameter)


def check_task_flags(config: TrainConfig) -> None:
    given, defaults = config.to_dict(), TrainConfig().to_dict()
    for name, fix in _ONLY_FOR_TRANSFORMERS.items():
        if given[name] != defaults[name]:
            raise InputError(f"{dashed(name)} serves only anyshard's own transformer, not a task's model; {fix}.")


def plan_task(task: Task, config: TrainConfig, origin: Origin, hardware: Hardware, model: OwnModel | None) -> TaskPlan:
    """model: the task's, if an earlier plan has built it already."""
    check_flag(hardware.device_type, config.parallel)
    config = completed(config, origin)
    notes = [*config.notes, *_unused_flags(config)]
    progress = starting_progress(config, origin, replica_count(config.parallel, hardware.world_size), notes)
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
    model = model or OwnModel(task, seed)
    source = model.starting_weights(origin.checkpoint, origin.progress is not None, notes)
    if model.anatomy.mixes:
        config = _with_fixed_micro_batch(config, origin.checkpoint if origin.progress else None, sizes.final, notes)
        notes.append(
            f"the result depends on --micro-batch-size, since {model.anatomy.mixes}. Micro-batches hold "
            f"{config.parallel.micro_batch_size} samples, the same ones under every layout."
        )
    execution = plan_task_execution(config, model, sizes.final, hardware)
    nothing: Any = None
    return TaskPlan(
        config, origin, source, nothing, None, {}, data, progress, load_optimizer, sizes, last, execution,
        tuple(notes), model, warnings=(*config.warnings, *differences(config, origin, None)),
    )  # fmt: skip


def with_best_layout(plan: TaskPlan, hardware: Hardware, ranks: Group | None = None) -> TaskPlan:
    """Do what --auto-layout asks for. Hosts may differ, so the first of `ranks` chooses for all."""
    ranks, devices = ranks or Group(), hardware.world_size
    flags = ranks.together(lambda: None if ranks.rank else plan.best_layout(plan.config, devices))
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
    given |= {"compile": config.parallel.compile}
    names = [dashed(name) for name, value in given.items() if value != defaults[name]]
    names += ["selective recomputation"] * (config.parallel.recompute == "selective")
    return [f"with a task's own model, anyshard itself does not act on {', '.join(names)}."] if names else []
