"""What the writers of all formats share: the checks, the arguments, and tensors that are made when written."""

import dataclasses
import json
import logging
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard.checkpoint.megatron.archive_writer import PendingTensor
from anyshard.checkpoint.megatron.arguments import RECORD, Args
from anyshard.checkpoint.megatron.export_layout import check_divisible, checked_split, expert_args, layout_args
from anyshard.checkpoint.megatron.model import MASTER, muon_states
from anyshard.checkpoint.megatron.names import EXPERT_BIAS, Naming, grouping_of, style_of
from anyshard.checkpoint.megatron.optimizer import RankParameter, rank_parameters
from anyshard.checkpoint.megatron.run_state import RECORDED_PROGRESS, SETTINGS
from anyshard.checkpoint.megatron.shards import Shard, Sharding
from anyshard.checkpoint.megatron.statement import (
    check_format,
    choose_dialect,
    likely_tokenizer,
    model_args,
    unstated_fields,
)
from anyshard.checkpoint.megatron.variants_statement import remarks
from anyshard.checkpoint.stored import Checkpoint, Piece
from anyshard.config.architecture import Architecture
from anyshard.config.convert import ConvertConfig
from anyshard.config.fields import dashed
from anyshard.config.optimizer import STATE_KINDS
from anyshard.config.progress import Progress, Schedule
from anyshard.config.records import version_needed
from anyshard.errors import InputError
from anyshard.layout.boxes import Box
from anyshard.layout.specs import state_name
from anyshard.model.tensors import EMBEDDING, names_in_depths

_BLOCK_ELEMENTS = 1 << 21
_CHOICES = (
    *("make_vocab_size_divisible_by", "tokenizer_type"),
    *("transformer_impl", "moe_grouped_gemm", "use_distributed_optimizer", "dist_ckpt_optim_fully_reshardable"),
)
"""Settings that a conversion's flags can change."""
_OWN_UPDATES = {"param_groups": (), "muon_lr_mult": 1, "muon_split_gate_up": False}
"""The optimizer's settings that Megatron lacks, and the values that ask for nothing."""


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
        check_format(architecture, self.format, source.path)
        self.dialect = choose_dialect(architecture, self.format)
        self.progress = source.progress if source.progress and source.progress.iteration else None
        self.states = _states(self.progress, self.dialect, self.format)
        self.source = _with_state_for_depths(source, self.states)
        self.dtype = dtype or source.compute_dtype or (source.dtype(EMBEDDING) if self.states else None)
        """Of the model's weights; None if each keeps its own."""
        self.has_masters = bool(self.states) and self.dtype in (torch.bfloat16, torch.float16)
        chosen = {name: getattr(config, name) for name in _CHOICES if getattr(config, name) is not None}
        settings = {name: value for name, value in source.settings.items() if value is not None} | chosen
        self.args = self._run_args(architecture, settings) | model_args(architecture, self.dialect, self.core)
        self.args |= layout_args(architecture, config, self.args["make_vocab_size_divisible_by"])
        if architecture.experts:
            self.args |= expert_args(architecture, config, settings)
        self.split = checked_split(self.args)
        self.naming = Naming(architecture, style_of(self.args, self.dialect, self.core), grouping_of(self.args))
        self.sharding = Sharding.of(architecture, self.args, self.dialect, self.args["padded_vocab_size"], 3.0)
        if self.naming.style == "transformer_engine":
            self.sharding = dataclasses.replace(self.sharding, whole_latents=True)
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
        check_divisible(architecture, config, self.sharding.whole_latents)
        self._check_muon()

    @property
    def with_muon(self) -> bool:
        return bool(self.states and self.progress and self.progress.optimizer == "muon")

    def states_of(self, held: RankParameter) -> tuple[str, ...]:
        if held.parameter.role == EXPERT_BIAS:
            return ()
        return muon_states(held.takes_muon) if self.with_muon else self.states

    def _check_muon(self) -> None:
        if not self.with_muon:
            return
        for held in (held for rank in range(self.pp) for chunk in self.parameters(0, rank) for held in chunk):
            for name in {held.shard.prefix + run.name for run in held.shard.runs}:
                if state_name(self.states_of(held)[0], name) not in self.source.pieces:
                    rule = "Muon" if held.takes_muon else "Adam"
                    raise InputError(
                        f"Megatron would give {name} to {rule}, but {self.source.path} "
                        "has the other's state for it; add --no-load-optim to write the rest."
                    )

    def _run_args(self, architecture: Architecture, settings: dict[str, Any]) -> Args:
        dtype = self.dtype or self.source.dtype(EMBEDDING)
        tokenizer = likely_tokenizer(architecture, self.dialect, self.core)
        args: Args = {"make_vocab_size_divisible_by": 128, "tokenizer_type": tokenizer, "transformer_impl": "local"}
        args |= {name: value for name, value in settings.items() if name in SETTINGS and value not in ((), [])}
        args |= {"params_dtype": dtype, "bf16": dtype == torch.bfloat16, "fp16": dtype == torch.float16}
        if self.with_muon:
            args |= {"muon_split_qkv": not settings.get("muon_no_split_qkv"), "muon_tp_mode": "duplicated"}
        else:
            args = {name: value for name, value in args.items() if not name.startswith("muon_")}
        distributed = (
            self.core and bool(self.states) and not self.with_muon and bool(args.get("use_distributed_optimizer"))
        )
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
        for remark in remarks(self.naming.architecture, self.args):
            log.warning(f"warning: {remark}")
        settings = self.source.settings if self.states else {}
        own = [dashed(name) for name, usual in _OWN_UPDATES.items() if settings.get(name) not in (None, (), [], usual)]
        if own:
            log.warning(f"warning: Megatron has no {' or '.join(own)}, so its updates will differ from this run's.")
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
        is_float32 = state or any(run.name == EXPERT_BIAS for run in shard.runs)
        dtype = torch.float32 if is_float32 else self.dtype or self._own_dtype(shard)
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
        "the state of Muon": progress.optimizer == "muon" and format != "megatron-dist",
        "the state of a user's update rule": progress.optimizer not in STATE_KINDS,
        "Varuna's learning-rate curve": schedule.varuna_batch_size,
        "--lr-decay-style WSD": dialect != "nvidia" and schedule.style == "WSD",
        "--lr-warmup-init": dialect != "nvidia" and schedule.warmup_init,
        "--decoupled-lr": dialect != "nvidia" and schedule.decoupled_lr is not None,
        "--weight-decay-incr-style": dialect == "bigscience" and schedule.weight_decay_style != "constant",
    }
    if names := [name for name, lacked in lacking.items() if lacked]:
        raise InputError(f"--to {format} cannot hold {' or '.join(names)}; add --no-load-optim to write the rest.")
    return STATE_KINDS[progress.optimizer]


def _with_state_for_depths(source: Checkpoint, states: tuple[str, ...]) -> Checkpoint:
    """Depths that a run has only kept have no state. Megatron trains them, from zeros."""
    pieces = dict(source.pieces)
    for weight in names_in_depths(source.transformer):
        names, box = [state_name(kind, weight) for kind in states], Box.whole(source.shape(weight))
        if pieces.keys().isdisjoint(names):
            pieces |= {name: [Piece(name, box, torch.float32, lambda _, out: out.zero_())] for name in names}
    return dataclasses.replace(source, pieces=pieces)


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
