"""Everything about a run that can be settled, and checked, before any process talks to another."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from anyshard.checkpoint.assets import tokenizer_and_assets
from anyshard.checkpoint.huggingface.read import huggingface_assets
from anyshard.checkpoint.initial import Initializer
from anyshard.checkpoint.stored import Checkpoint
from anyshard.config.architecture import Architecture
from anyshard.config.data import DataConfig
from anyshard.config.progress import Progress
from anyshard.config.train import TrainConfig
from anyshard.cost.fit import replica_count, resolve_layout
from anyshard.cost.flops import training_flops
from anyshard.data.dataset import DataRequest, TrainingData, open_data
from anyshard.data.tokenizer import Tokenizer
from anyshard.errors import InputError
from anyshard.kernels.choice import check_flag
from anyshard.kernels.interface import Kernels
from anyshard.kernels.reference import REFERENCE
from anyshard.planner.choose import choose_layout
from anyshard.training.class_names import with_class_names, with_stored_classes
from anyshard.training.encoder_objectives import as_new_encoder
from anyshard.training.execution import Execution, Hardware, plan_execution
from anyshard.training.length import BatchSizes
from anyshard.training.objectives import with_heads_for
from anyshard.training.origin import Origin, candidate_origins, restart_warnings
from anyshard.training.resume import completed, starting_progress, with_optimizer
from anyshard.training.timetable import check_length, with_schedule

DEFAULT_SEQ_LENGTH = 1024
DataOpener = Callable[[DataConfig, Tokenizer | None, DataRequest], TrainingData]


@dataclass(frozen=True)
class RunPlan:
    config: TrainConfig
    """The flags, with the run's length filled in from the checkpoint if they gave none."""
    origin: Origin
    source: Checkpoint
    """The starting values of every tensor: stored ones, and new ones for what the run adds."""
    architecture: Architecture
    tokenizer: Tokenizer | None
    assets: Mapping[str, bytes]
    data: TrainingData
    progress: Progress
    load_optimizer: bool
    batch_sizes: BatchSizes
    last_iteration: int
    execution: Execution
    notes: tuple[str, ...]
    kernels: Kernels = field(default=REFERENCE, kw_only=True)
    """Choosing takes the devices themselves, so it is left to `with_kernels`."""

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.config.precision.dtype_name)

    @property
    def flops_per_token(self) -> float:
        return training_flops(self.architecture, self.progress.seq_length or 1)

    @property
    def trains(self) -> bool:
        return self.progress.schedule is not None and not self.config.run.skip_train

    def execution_under(self, config: TrainConfig, hardware: Hardware) -> Execution:
        """Return how the same run is laid out under other layout flags."""
        length = self.progress.seq_length or 1
        return plan_execution(config, self.architecture, length, self.batch_sizes.final, hardware)

    def best_layout(self, config: TrainConfig, devices: int) -> dict[str, Any]:
        """Return the planner's flags for the same run; see `choose_layout`."""
        return choose_layout(config, self.architecture, self.progress.seq_length or 1, self.batch_sizes.final, devices)


def plan_run(
    config: TrainConfig, origin: Origin, hardware: Hardware, whole: bool = False, opener: DataOpener = open_data
) -> RunPlan:
    """whole: only evaluate, on all of the data."""
    check_flag(hardware.device_type, config.parallel)
    config = with_stored_classes(completed(config, origin), origin)
    notes, trains = list(config.notes), not (whole or config.run.skip_train)
    progress = starting_progress(config, origin, replica_count(config.parallel, hardware.world_size), notes)
    tokenizer, assets = tokenizer_and_assets(config.tokenizer, config.model.hf_model, origin.checkpoint)
    architecture = base_architecture(config, origin, tokenizer)
    progress = dataclasses.replace(progress, seq_length=_seq_length(config, origin, architecture))
    assert progress.seq_length and progress.global_batch_size and progress.seed is not None
    resolve_layout(config.parallel, architecture, progress.seq_length, hardware.world_size)
    sizes, load_optimizer = BatchSizes(progress.global_batch_size, config.run.rampup_batch_size), False
    if trains:
        check_length(config)
        progress, load_optimizer = with_optimizer(config, origin, progress, notes)
        notes += restart_warnings(config, origin)

    data = _open_data(config, tokenizer, architecture, progress, sizes, whole, opener)
    notes += data.notes
    assets = with_class_names(assets, data.label_names)
    architecture = with_heads_for(data.objective, architecture, data.num_labels, not config.data.bert_no_binary_head)
    last_iteration = progress.iteration
    if trains:
        if data.train is None:
            raise InputError("there is no training data; give --data-path, and a first share above 0 in --split.")
        data.check_prompts_fit(config.data, progress.seq_length or 1)
        epoch, fingerprint = data.samples_per_epoch, data.fingerprint
        progress, last_iteration = with_schedule(config, origin, progress, sizes, epoch, fingerprint, notes)
    else:
        progress = dataclasses.replace(progress, schedule=None)
    source = starting_weights(config, origin, architecture, progress.seed or 0, notes)
    execution = plan_execution(config, architecture, progress.seq_length or 1, sizes.final, hardware)
    return RunPlan(
        config, origin, source, architecture, tokenizer, assets, data, progress, load_optimizer, sizes,
        last_iteration, execution, tuple(notes),
    )  # fmt: skip


def plan_model(config: TrainConfig, replicas: int) -> tuple[Architecture, int, int]:
    """Return the model, the sequence length and the global batch size of a run, without reading weights or data."""
    origin = _origin_without_weights(config)
    config = completed(config, origin)
    tokenizer, _ = tokenizer_and_assets(config.tokenizer, config.model.hf_model, origin.checkpoint)
    architecture = base_architecture(config, origin, tokenizer)
    global_batch_size = starting_progress(config, origin, replicas, []).global_batch_size or 1
    return architecture, _seq_length(config, origin, architecture), global_batch_size


def _origin_without_weights(config: TrainConfig) -> Origin:
    if config.model.hf_model and not (config.checkpoint.load or config.checkpoint.save):
        stored, assets = huggingface_assets(config.model.hf_model)
        return Origin(dataclasses.replace(Initializer(0).new_model(stored), assets=assets))
    return next(candidate_origins(config, lambda warning: None))


def plan_data(config: TrainConfig) -> tuple[Tokenizer | None, TrainingData]:
    """Open the data as `train` would at its first step. A tokenizer and the data flags are enough."""
    origin = _origin_without_weights(config)
    config = completed(config, origin)
    parallel = config.parallel
    progress = starting_progress(config, origin, (parallel.nproc_per_node or 0) // (parallel.tp * parallel.pp) or 1, [])
    tokenizer, _ = tokenizer_and_assets(config.tokenizer, config.model.hf_model, origin.checkpoint)
    architecture = (
        base_architecture(config, origin, tokenizer) if origin.checkpoint or config.model.num_layers else None
    )
    seq_length = _seq_length(config, origin, architecture)
    progress = dataclasses.replace(progress, iteration=0, consumed_samples=0, data_position=None, seq_length=seq_length)
    sizes = BatchSizes(progress.global_batch_size or 1, config.run.rampup_batch_size)
    return tokenizer, _open_data(config, tokenizer, architecture, progress, sizes, whole=False)


def base_architecture(config: TrainConfig, origin: Origin, tokenizer: Tokenizer | None) -> Architecture:
    """Return the model before an objective chooses its heads."""
    checkpoint = origin.checkpoint
    if checkpoint is None:
        vocab_size = tokenizer.vocab_size if tokenizer else config.tokenizer.vocab_size
        architecture = config.model.new_architecture(vocab_size or 1, config.data.seq_length)
        if not vocab_size:
            raise InputError("a new model needs a vocabulary; give --tokenizer-model, or --vocab-size.")
        return as_new_encoder(architecture, config)
    if checkpoint.architecture is None:
        raise InputError(f"{checkpoint.path} holds a user's own model; load it from the script that wrote it.")
    stored_wins = config.checkpoint.use_checkpoint_args
    architecture = config.model.adapt_architecture(checkpoint.architecture, str(checkpoint.path), stored_wins)
    # Only added tokens grow the embedding. Any other excess means the wrong tokenizer, which the data will show.
    beyond = range(architecture.vocab_size, tokenizer.vocab_size if tokenizer else 0)
    if tokenizer and beyond and set(tokenizer.vocabulary.added().values()).issuperset(beyond):
        architecture = dataclasses.replace(architecture, vocab_size=tokenizer.vocab_size)
    return architecture


def starting_weights(
    config: TrainConfig, origin: Origin, architecture: Architecture, seed: int, notes: list[str]
) -> Checkpoint:
    initializer = Initializer(seed, config.model.init_method_std, config.model.init_method_xavier_uniform)
    stored = origin.checkpoint
    if stored is None or stored.architecture is None or not stored.pieces:
        notes += [f"{stored.path} holds no weights, so the model starts from random ones."] if stored else []
        return initializer.new_model(architecture)
    source = initializer.extend(stored, architecture)
    if architecture.vocab_size > stored.architecture.vocab_size:
        notes.append(f"the vocabulary grows from {stored.architecture.vocab_size} to {architecture.vocab_size} ids.")
    if new := [name for name in source.weight_names if name not in stored.pieces and ".lora_" not in name]:
        notes.append(f"{stored.path} has no {', '.join(new)}; starting from random values.")
    return source


def _seq_length(config: TrainConfig, origin: Origin, architecture: Architecture | None) -> int:
    stored = origin.checkpoint.progress.seq_length if origin.checkpoint and origin.checkpoint.progress else None
    limit = architecture.max_positions if architecture else DEFAULT_SEQ_LENGTH
    length = config.data.seq_length or stored or min(limit, DEFAULT_SEQ_LENGTH)
    if architecture and length > limit and architecture.positions != "alibi":
        fix = "lower it" if architecture.positions == "learned" else "lower it, or raise --max-position-embeddings"
        raise InputError(f"--seq-length {length} is more than the model's {limit} positions; {fix}.")
    return length


def _open_data(
    config: TrainConfig,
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
    request = DataRequest(
        seq_length=progress.seq_length or 1,
        seed=progress.seed or 0,
        vocab_size=architecture.vocab_size if architecture else None,
        order="megatron" if progress.data_order == "megatron" and not whole else "anyshard",
        train_samples=run.train_samples or (steps and steps * sizes.final),
        valid_samples=validations * run.eval_iters * sizes.final,
        test_samples=run.eval_iters * sizes.final,
        consumed_samples=0 if whole else progress.consumed_samples,
        position=None if whole else progress.data_position,
        encoder=architecture is not None and not architecture.causal,
        dialect=run.dialect,
        whole=whole,
    )
    return opener(config.data, tokenizer, request)
