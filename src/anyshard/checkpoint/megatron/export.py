"""What the writers of all formats share: the checks, the arguments, and tensors that are made when written."""

import json
import logging
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard.checkpoint.megatron.archive_writer import PendingTensor
from anyshard.checkpoint.megatron.arguments import RECORD, Args, layer_split
from anyshard.checkpoint.megatron.model import MASTER
from anyshard.checkpoint.megatron.names import Naming, style_of
from anyshard.checkpoint.megatron.optimizer import RankParameter, rank_parameters
from anyshard.checkpoint.megatron.run_state import RECORDED_PROGRESS, SETTINGS
from anyshard.checkpoint.megatron.shards import Shard, Sharding
from anyshard.checkpoint.megatron.statement import choose_dialect, likely_tokenizer, model_args, unstated_fields
from anyshard.checkpoint.stored import Checkpoint
from anyshard.config.architecture import Architecture
from anyshard.config.convert import ConvertConfig
from anyshard.config.optimizer import STATE_KINDS
from anyshard.config.progress import Progress, Schedule
from anyshard.config.records import version_needed
from anyshard.errors import InputError
from anyshard.layout.boxes import Box
from anyshard.model.tensors import EMBEDDING

_BLOCK_ELEMENTS = 1 << 21
_CHOICES = (
    *("make_vocab_size_divisible_by", "tokenizer_type"),
    *("transformer_impl", "use_distributed_optimizer", "dist_ckpt_optim_fully_reshardable"),
)
"""Settings that a conversion's flags can change."""


class Export:
    """A checkpoint as a Megatron format will hold it. Making one raises InputError if it cannot."""

    def __init__(
        self, source: Checkpoint, config: ConvertConfig, dtype: torch.dtype | None, report: Callable[[int], None] | None
    ) -> None:
        if (architecture := source.architecture) is None:
            raise InputError(
                f"{source.path} holds a model that is not anyshard's transformer; Megatron has none like it."
            )
        self.source, self.format, self.report = source, str(config.to), report
        self.tp, self.pp, self.core = config.tp, config.pp, config.to in ("megatron-core", "megatron-dist")
        self.dialect = choose_dialect(architecture, self.format)
        self.progress = source.progress if source.progress and source.progress.iteration else None
        self.states = _states(self.progress, self.dialect, self.format)
        self.dtype = dtype or source.compute_dtype or (source.dtype(EMBEDDING) if self.states else None)
        """Of the model's weights; None if each keeps its own."""
        self.has_masters = bool(self.states) and self.dtype in (torch.bfloat16, torch.float16)
        chosen = {name: getattr(config, name) for name in _CHOICES if getattr(config, name) is not None}
        settings = {name: value for name, value in source.settings.items() if value is not None} | chosen
        self.args = self._run_args(architecture, settings) | model_args(architecture, self.dialect, self.core)
        self.args |= _layout_args(architecture, config, self.args["make_vocab_size_divisible_by"])
        self.split = _checked_split(self.args)
        self.naming = Naming(architecture, style_of(self.args, self.dialect, self.core))
        self.sharding = Sharding.of(architecture, self.args, self.dialect, self.args["padded_vocab_size"], 3.0)
        record = {
            "version": version_needed(architecture),
            "architecture": unstated_fields(
                self.args, self.dialect, self.naming, self.sharding, self.format, source.path
            ),
            "settings": settings,
            "progress": {name: getattr(self.progress, name) for name in RECORDED_PROGRESS if self.progress},
            "assets": list(source.assets),
        }
        self.args[RECORD] = json.dumps(record)
        _check_divisible(architecture, config)

    def _run_args(self, architecture: Architecture, settings: dict[str, Any]) -> Args:
        dtype = self.dtype or self.source.dtype(EMBEDDING)
        tokenizer = likely_tokenizer(architecture, self.dialect, self.core)
        args: Args = {"make_vocab_size_divisible_by": 128, "tokenizer_type": tokenizer, "transformer_impl": "local"}
        args |= {name: value for name, value in settings.items() if name in SETTINGS and value not in ((), [])}
        args |= {"params_dtype": dtype, "bf16": dtype == torch.bfloat16, "fp16": dtype == torch.float16}
        distributed = self.core and bool(self.states) and bool(args.get("use_distributed_optimizer"))
        args |= {"use_distributed_optimizer": distributed, "no_save_rng": True, "no_save_optim": not self.states}
        progress = self.progress or Progress()
        args["consumed_train_samples"] = progress.consumed_samples
        args["consumed_valid_samples"] = progress.consumed_valid_samples
        known = {name: getattr(progress, name) for name in ("seed", "global_batch_size", "seq_length", "optimizer")}
        args |= {name: value for name, value in known.items() if value is not None}
        return args | (_schedule_args(progress.schedule) if self.states and progress.schedule else {})

    @property
    def buffer_dtypes(self) -> tuple[torch.dtype, torch.dtype]:
        """The dtypes of the parameters and of their gradients, by which the distributed optimizer keys its buffers."""
        dtype = self.args["params_dtype"]
        return dtype, torch.float32 if dtype == torch.bfloat16 else dtype

    def warn(self) -> None:
        log, real, padded = (
            logging.getLogger(__name__),
            self.naming.architecture.vocab_size,
            self.sharding.padded_vocab_size,
        )
        if padded > real and self.naming.architecture.lm_head:
            log.warning(
                f"warning: the vocabulary is padded from {real} to {padded} rows with zeros. Megatron's softmax "
                "includes the padding, so its loss differs a little; anyshard reads the true size back."
            )
        if self.progress and self.progress.data_order == "anyshard":
            log.warning("warning: this run drew its samples in anyshard's order; Megatron will go on in its own.")

    def parameters(self, tp_rank: int, pp_rank: int) -> list[list[RankParameter]]:
        return rank_parameters(self.naming, self.sharding, self.split, self.pp, tp_rank, pp_rank)

    def header(self) -> dict[str, Any]:
        """Return the top-level entries that are the same in every file."""
        release = "release" if self.dialect == "epfllm" else 0
        iteration = self.progress.iteration if self.progress else release
        return {"args": Namespace(**self.args), "checkpoint_version": 3.0, "iteration": iteration}

    def tensor(self, shard: Shard, state: str | None = None) -> PendingTensor:
        """Return a shard's weights, its MASTER weights or a kind of its optimizer state."""
        dtype = torch.float32 if state else self.dtype or self._own_dtype(shard)
        return PendingTensor(shard.shape, dtype, lambda: self._blocks(shard, dtype, None if state == MASTER else state))

    def flat(self, members: Sequence[tuple[int, RankParameter]], span: range, state: str) -> PendingTensor:
        """Return a range of a flat buffer, given the start of each parameter in it. Gaps are zeros."""

        def blocks() -> Iterator[Tensor]:
            position = span.start
            for start, held in members:
                yield torch.zeros(start - position)
                yield from self.tensor(held.shard, state).blocks()
                position = start + held.shard.numel
            yield torch.zeros(span.stop - position)

        return PendingTensor((len(span),), torch.float32, blocks)

    def _own_dtype(self, shard: Shard) -> torch.dtype:
        dtypes = {self.source.dtype(shard.prefix + run.name) for run in shard.runs} or {self.source.dtype(EMBEDDING)}
        return dtypes.pop() if len(dtypes) == 1 else torch.float32

    def _blocks(self, shard: Shard, dtype: torch.dtype, state: str | None) -> Iterator[Tensor]:
        rows, whole = shard.shape[0], Box.whole(shard.shape)
        step = max(1, _BLOCK_ELEMENTS * rows // shard.numel)
        for start in range(0, rows, step):
            view = shard.view(whole.narrow(0, range(start, min(rows, start + step))))
            block = view.assemble(self.source, dtype, state)
            narrowed = dtype == torch.float16 and view.parts and self.source.dtype(view.parts[0].name) != dtype
            if narrowed and block.isinf().any():
                raise InputError(f"{view.parts[0].name} has values beyond the range of float16; use another --dtype.")
            yield block
            if self.report:
                self.report(block.nbytes)


def _states(progress: Progress | None, dialect: str, format: str) -> tuple[str, ...]:
    if progress is None or progress.optimizer is None:
        return ()
    schedule = progress.schedule or Schedule(lr=0.0)
    lacking = {
        "the state of LAMB": progress.optimizer == "lamb",
        "Varuna's learning-rate curve": schedule.varuna_batch_size,
        "--lr-decay-style WSD": dialect != "nvidia" and schedule.style == "WSD",
        "--lr-warmup-init": dialect != "nvidia" and schedule.warmup_init,
        "--decoupled-lr": dialect != "nvidia" and schedule.decoupled_lr is not None,
        "--weight-decay-incr-style": dialect == "bigscience" and schedule.weight_decay_style != "constant",
    }
    if names := [name for name, lacked in lacking.items() if lacked]:
        raise InputError(f"--to {format} cannot hold {' or '.join(names)}; add --no-load-optim to write the rest.")
    return STATE_KINDS[progress.optimizer]


def _schedule_args(schedule: Schedule) -> Args:
    return {
        "lr": schedule.lr,
        "min_lr": schedule.min_lr,
        "lr_decay_style": schedule.style,
        "lr_warmup_init": schedule.warmup_init,
        "lr_wsd_decay_samples": schedule.wsd_decay_samples,
        "lr_wsd_decay_style": schedule.wsd_style,
        "decoupled_lr": schedule.decoupled_lr,
        "decoupled_min_lr": schedule.decoupled_min_lr,
        "weight_decay": schedule.end_weight_decay,
    }


def _layout_args(architecture: Architecture, config: ConvertConfig, divisible_by: int) -> Args:
    per_stage, multiple = config.num_layers_per_virtual_pipeline_stage, divisible_by * config.tp
    if per_stage and (config.pp == 1 or architecture.num_layers % (config.pp * per_stage)):
        raise InputError(
            f"--num-layers-per-virtual-pipeline-stage {per_stage} needs a --pp above 1, and their product must "
            f"divide the {architecture.num_layers} layers."
        )
    chunks = architecture.num_layers // (config.pp * per_stage) if per_stage else 1
    return {
        "tensor_model_parallel_size": config.tp,
        "pipeline_model_parallel_size": config.pp,
        "virtual_pipeline_model_parallel_size": chunks if chunks > 1 else None,
        "num_layers_per_virtual_pipeline_stage": per_stage if chunks > 1 else None,
        "decoder_first_pipeline_num_layers": config.decoder_first_pipeline_num_layers,
        "decoder_last_pipeline_num_layers": config.decoder_last_pipeline_num_layers,
        "data_parallel_size": 1,
        "world_size": config.tp * config.pp,
        "padded_vocab_size": -(-architecture.vocab_size // multiple) * multiple,
    }


def _checked_split(args: Args) -> list[int]:
    layers, pp = args["num_layers"], args["pipeline_model_parallel_size"]
    split = layer_split(args) if pp <= layers else [0]
    if sum(split) != layers or min(split) < 1:
        raise InputError(
            f"--pp {pp} does not deal the {layers} layers out evenly, as Megatron requires; choose a divisor. For "
            "Megatron-Core, --decoder-first-pipeline-num-layers and --decoder-last-pipeline-num-layers take the rest."
        )
    return split


def _check_divisible(architecture: Architecture, config: ConvertConfig) -> None:
    sizes = {"key-value heads": architecture.num_kv_heads, "MLP channels": architecture.ffn_hidden_size}
    if uneven := [f"{size} {name}" for name, size in sizes.items() if size % config.tp]:
        fitting = [tp for tp in range(1, architecture.num_kv_heads + 1) if not any(n % tp for n in sizes.values())]
        raise InputError(
            f"--tp {config.tp} does not divide the model's {' and '.join(uneven)}, as Megatron requires; "
            f"choose from {', '.join(map(str, fitting))}."
        )
