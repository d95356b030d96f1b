"""Everything about a run that can be settled, and checked, before any process talks to another."""

import dataclasses
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch

from anyshard.checkpoint.assets import tokenizer_and_assets, tokenizer_doubts, with_stops
from anyshard.checkpoint.huggingface.peft import adapter_folder
from anyshard.checkpoint.huggingface.read import huggingface_assets
from anyshard.checkpoint.initial import Initializer
from anyshard.checkpoint.stored import Checkpoint
from anyshard.config.architecture import Architecture
from anyshard.config.data import DataConfig
from anyshard.config.lora_flags import check_precision
from anyshard.config.progress import Progress
from anyshard.config.train import TrainConfig
from anyshard.data.dataset import DataRequest, TrainingData, check_paths, open_data
from anyshard.data.text.tokenizer import Tokenizer
from anyshard.errors import InputError
from anyshard.kernels.choice import check_flag
from anyshard.kernels.interface import Kernels
from anyshard.kernels.reference import REFERENCE
from anyshard.layout.stages import grid_of
from anyshard.model.choice import model_of
from anyshard.model.protocol import Model
from anyshard.model.tensors import names_in_depths
from anyshard.model.transformer import Transformer
from anyshard.objectives.causal import with_heads_for
from anyshard.planner.job import Job
from anyshard.run.architecture import (
    base_architecture,
    check_no_prefix,
    flags_without_effect,
    seq_length_of,
    with_trained_tokens,
)
from anyshard.run.averaging import with_average
from anyshard.run.class_names import with_class_names, with_stored_classes
from anyshard.run.depths import export_warnings, on_devices, with_depths
from anyshard.run.differences import differences
from anyshard.run.execution import Execution, Hardware, plan_execution
from anyshard.run.extensions.layers import with_extensions
from anyshard.run.extensions.learning import check_objectives, describe_extensions, with_objectives
from anyshard.run.freezing import with_freezing
from anyshard.run.length import BatchSizes
from anyshard.run.limits import check_fits
from anyshard.run.losses import check_loss_flags, check_verdicts
from anyshard.run.lr_schedule import check_length, with_schedule
from anyshard.run.origin import Origin, candidate_origins, restart_warnings, resumed_as
from anyshard.run.param_groups import check_optimizer
from anyshard.run.resume import completed, starting_progress, with_optimizer
from anyshard.run.teacher import TeacherPlan, beside_teacher, plan_teacher
from anyshard.run.weights import starting_weights

DataOpener = Callable[[DataConfig, Tokenizer | None, DataRequest], TrainingData]
Planner = Callable[[TrainConfig, Origin, Hardware], "RunPlan"]


@dataclass(frozen=True, kw_only=True)
class RunPlan:
    config: TrainConfig
    """The flags, with the run's length filled in from the checkpoint if they gave none."""
    origin: Origin
    source: Checkpoint
    """The starting values of every tensor: stored ones, and new ones for what the run adds."""
    model: Model
    tokenizer: Tokenizer | None = None
    assets: Mapping[str, bytes] = field(default_factory=dict)
    data: TrainingData
    progress: Progress
    load_optimizer: bool
    batch_sizes: BatchSizes
    last_iteration: int
    execution: Execution
    notes: tuple[str, ...]
    kernels: Kernels = REFERENCE
    """Choosing takes the devices themselves, so it is left to `with_kernels`."""
    warnings: tuple[str, ...] = ()
    teacher: TeacherPlan | None = None
    remarks: tuple[tuple[str, str], ...] = ()
    """Further lines for the summary, each with its title."""

    @property
    def samples_per_validation(self) -> int:
        """At most, of each set."""
        run = self.config.run
        return (
            sys.maxsize
            if run.full_validation
            else run.eval_iters * (run.eval_global_batch_size or self.batch_sizes.final)
        )

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.config.precision.dtype_name)

    @property
    def architecture(self) -> Architecture:
        """For all that works on the built-in transformer only. It lacks the depths that `source` only keeps."""
        return self.model.architecture or self.source.transformer

    @property
    def kept_names(self) -> list[str]:
        """The tensors of `source` that no device holds, and that go unchanged into checkpoints and exports."""
        stored = self.source.architecture
        resting = names_in_depths(stored) if stored and not self.architecture.prediction_depths else []
        return self.source.carried_names + resting

    @property
    def trains(self) -> bool:
        return self.progress.schedule is not None and not self.config.run.skip_train

    def execution_under(self, config: TrainConfig, hardware: Hardware) -> Execution:
        """Return how the same run is laid out under other layout flags."""
        self.model.check(config)
        if self.model.mixes and config.parallel.micro_batch_size != self.execution.micro_batch_size:
            raise InputError(f"--micro-batch-size is no mere layout here, since {self.model.mixes}; keep it.")
        hardware = beside_teacher(hardware, self.teacher, config, self.batch_sizes.final)
        return plan_execution(config, self.model, self.batch_sizes.final, hardware)

    def job(self, config: TrainConfig) -> Job:
        """Return the same run as the planner takes it."""
        fixed = self.execution.micro_batch_size if self.model.mixes else None
        return Job(config, self.model, self.batch_sizes.final, fixed)


def plan_run(
    config: TrainConfig, origin: Origin, hardware: Hardware, whole: bool = False, opener: DataOpener = open_data
) -> RunPlan:
    """whole: only evaluate, on the held-out data or else on all."""
    check_flag(hardware.device_type, config.parallel)
    config = with_stored_classes(completed(config, origin), origin)
    notes, trains = list(config.notes), not (whole or config.run.skip_train)
    progress = starting_progress(config, origin, grid_of(config.parallel, hardware.world_size).dp, notes)
    tokenizer, assets = tokenizer_and_assets(config.tokenizer, config.model.hf_model, origin.checkpoint)
    architecture = with_extensions(config, base_architecture(config, origin, tokenizer))
    check_precision(architecture, config.precision.uses_fp8)
    progress = dataclasses.replace(progress, seq_length=seq_length_of(config, origin, architecture))
    assert progress.seq_length and progress.global_batch_size and progress.seed is not None
    # Whether the depths run follows from the data, which may take long to open. Their flags can be checked now.
    model = model_of(config, config.model.prediction.applied_to(architecture).trunk, progress.seq_length)
    model.check(config)
    model.layout(config.parallel, hardware.world_size)
    check_no_prefix(model, config.data.prefixlm or config.data.objective == "prefix-lm")
    sizes, load_optimizer = BatchSizes.of(config.run, progress.global_batch_size, progress.seq_length), False
    check_loss_flags(config, config.data.objective)
    teacher = plan_teacher(config, origin, architecture, tokenizer, progress.seq_length, hardware.world_size)
    if hardware.must_fit:
        check_fits(config, model, sizes.final, hardware, trains)
    if trains:
        check_length(config)
        progress, load_optimizer = with_optimizer(config, origin, progress, notes)
        notes += restart_warnings(config, origin)

    readable = teacher.with_shared_ids(architecture) if teacher else architecture
    data = _open_data(config, origin, tokenizer, readable, progress, sizes, whole, opener)
    check_loss_flags(config, data.objective)
    check_no_prefix(model, data.objective == "prefix-lm")
    warnings = [*config.warnings, *data.notes, *tokenizer_doubts(config.tokenizer, tokenizer, origin.checkpoint)]
    warnings += origin.checkpoint.notes if origin.checkpoint else ()
    warnings += teacher.warnings if teacher else []
    assets = with_class_names(assets, data.label_names)
    if tokenizer and trains:
        tokenizer.add_stops(data.stop_ids)
        assets = with_stops(assets, tokenizer.stop_ids) if data.stop_ids else assets
        architecture = with_trained_tokens(architecture, origin, tokenizer, warnings)
    architecture = with_heads_for(data.objective, architecture, data.num_labels, not config.data.bert_no_binary_head)
    objective = data.objective if trains else None
    architecture = with_depths(config, architecture, objective, warnings)
    check_objectives(config, architecture, data.objective)
    notes += describe_extensions(config)
    last_iteration = progress.iteration
    if trains:
        if data.train is None:
            raise InputError("there is no training data; give --data-path, and a first share above 0 in --split.")
        warnings += check_verdicts(config, data, sizes.at(0))
        data.check_prompts_fit(config.data, progress.seq_length or 1)
        epoch, fingerprint = data.samples_per_epoch, data.fingerprint
        progress, last_iteration = with_schedule(config, origin, progress, sizes, epoch, fingerprint, notes)
        progress = with_objectives(config, origin.progress, progress)
        warnings += differences(config, origin, architecture)
    else:
        progress = dataclasses.replace(progress, schedule=None)
    source = starting_weights(config, origin, architecture, progress.seed or 0, notes)
    model = dataclasses.replace(model, architecture=on_devices(architecture, objective))
    warnings += flags_without_effect(config, origin, architecture)
    if trains:
        source, progress = with_freezing(config, origin, model, source, progress, load_optimizer, notes)
        source = with_average(config, origin, model, source, load_optimizer, notes)
        warnings += check_optimizer(config, model.tensors().values(), source if load_optimizer else None)
    warnings += export_warnings(config, architecture)
    execution = plan_execution(config, model, sizes.final, beside_teacher(hardware, teacher, config, sizes.final))
    return RunPlan(
        config=config,
        origin=origin,
        source=source,
        model=model,
        tokenizer=tokenizer,
        assets=assets,
        data=data,
        progress=progress,
        load_optimizer=load_optimizer,
        batch_sizes=sizes,
        last_iteration=last_iteration,
        execution=execution,
        notes=(*notes, *execution.notes),
        warnings=tuple(warnings),
        teacher=teacher,
    )


def plan_model(config: TrainConfig, replicas: int) -> tuple[Transformer, int]:
    """Return the model and the global batch size of a run, without reading weights or data."""
    origin = _origin_without_weights(config)
    config = completed(config, origin)
    tokenizer, _ = tokenizer_and_assets(config.tokenizer, config.model.hf_model, origin.checkpoint)
    architecture = with_extensions(config, base_architecture(config, origin, tokenizer))
    objective = config.data.objective or "causal"
    architecture = on_devices(with_depths(config, architecture, objective, []), objective)
    global_batch_size = starting_progress(config, origin, replicas, []).global_batch_size or 1
    return model_of(config, architecture, seq_length_of(config, origin, architecture)), global_batch_size


def _origin_without_weights(config: TrainConfig) -> Origin:
    name = config.model.hf_model
    if name and not (config.checkpoint.load or config.checkpoint.save or adapter_folder(name)):
        stored, assets = huggingface_assets(name, implementation=config.model.implementation)
        return Origin(dataclasses.replace(Initializer(0).new_model(stored), assets=assets))
    return next(candidate_origins(config, lambda warning: None))


def plan_data(config: TrainConfig) -> tuple[Tokenizer | None, TrainingData]:
    """Open the data as `train` would at its first step. A tokenizer and the data flags are enough."""
    check_paths(config.data)
    origin = _origin_without_weights(config)
    config = completed(config, origin)
    parallel = config.parallel
    progress = starting_progress(
        config, origin, (parallel.nproc_per_node or parallel.fewest_ranks) // parallel.ranks_per_replica or 1, []
    )
    tokenizer, _ = tokenizer_and_assets(config.tokenizer, config.model.hf_model, origin.checkpoint)
    architecture = (
        base_architecture(config, origin, tokenizer) if origin.checkpoint or config.model.num_layers else None
    )
    seq_length = seq_length_of(config, origin, architecture)
    progress = dataclasses.replace(progress, iteration=0, consumed_samples=0, data_position=None, seq_length=seq_length)
    sizes = BatchSizes.of(config.run, progress.global_batch_size or 1, seq_length)
    return tokenizer, _open_data(config, origin, tokenizer, architecture, progress, sizes, whole=False)


def _open_data(
    config: TrainConfig,
    origin: Origin,
    tokenizer: Tokenizer | None,
    architecture: Architecture | None,
    progress: Progress,
    sizes: BatchSizes,
    whole: bool,
    opener: DataOpener = open_data,
) -> TrainingData:
    run = config.run
    steps = run.train_iters if run.train_samples is None else sizes.steps_until(0, run.train_samples, finish=False)
    validations = (steps or 0) // run.eval_interval + 1 if run.eval_interval else 1
    per_validation = run.eval_iters * (run.eval_global_batch_size or sizes.final)
    request = DataRequest(
        seq_length=progress.seq_length or 1,
        seed=progress.seed or 0,
        vocab_size=architecture.vocab_size if architecture else None,
        order="megatron" if progress.data_order == "megatron" and (config.data.holds_out or not whole) else "anyshard",
        train_samples=run.train_samples or (steps and steps * sizes.final),
        valid_samples=None if run.full_validation else validations * per_validation,
        test_samples=None if run.full_validation else per_validation,
        consumed_samples=0 if whole else progress.consumed_samples,
        position=None if whole else progress.data_position,
        encoder=architecture is not None and not architecture.causal,
        dialect=run.dialect,
        whole=whole,
        resumed=resumed_as(config, origin),
    )
    return opener(config.data, tokenizer, request)
