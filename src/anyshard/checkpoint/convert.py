"""Converting a checkpoint of any format into any other, in one process and a block at a time."""

import dataclasses
import logging
import math
from collections.abc import Callable

import torch

from anyshard.checkpoint.ema import averaged_weights, has_average, without_average
from anyshard.checkpoint.huggingface.carrying import warn_of_loss
from anyshard.checkpoint.huggingface.peft import write_peft
from anyshard.checkpoint.huggingface.write import MAX_SHARD_BYTES, write_huggingface
from anyshard.checkpoint.initial import Initializer
from anyshard.checkpoint.lora import merged
from anyshard.checkpoint.megatron.write import write_megatron
from anyshard.checkpoint.native.write import write_checkpoint
from anyshard.checkpoint.stored import Checkpoint
from anyshard.config.convert import ConvertConfig
from anyshard.errors import InputError
from anyshard.store.paths import AnyPath


def without_padding(source: Checkpoint, true_vocab_size: int | None) -> Checkpoint:
    if true_vocab_size is None:
        return source
    if true_vocab_size > (rows := source.transformer.vocab_size):
        raise InputError(f"--true-vocab-size {true_vocab_size} is more than the {rows} rows of {source.path}.")
    return source.with_vocab_size(true_vocab_size)


def convert(
    source: Checkpoint, destination: AnyPath, config: ConvertConfig, progress: Callable[[int, int], None] | None = None
) -> None:
    """Write a new folder. `progress` is told the bytes written so far, and about how many there will be."""
    if config.use_ema:
        source, config = averaged_weights(source), dataclasses.replace(config, no_load_optim=True)
    if source.architecture and source.architecture.hosted and config.to not in ("hf", "peft", "anyshard"):
        raise InputError(
            f"Megatron has no equal of the layers of {source.path}, which are those of transformers. "
            "If its family is built in, add --model-impl native --no-load-optim; else use --to hf."
        )
    source = _converted_parts(source, config)
    source.check_understood(config.ignore_checkpoint_args, source.has_optimizer)
    source = without_padding(source, config.true_vocab_size)
    if config.merge_lora or config.to not in ("anyshard", "peft"):
        source = _with_merged_adapters(source)
    dtype = getattr(torch, config.dtype_name) if config.dtype_name else None
    expected, written = _expected_bytes(source, config, dtype), 0

    def report(size: int) -> None:
        nonlocal written
        written += size
        if progress:
            progress(written, max(written, expected))

    if config.to in ("hf", "peft", "anyshard") and (config.tp, config.pp, config.ep) != (1, 1, 1):
        logging.getLogger(__name__).warning(
            f"note: --to {config.to} loads under any layout, so --tp, --pp and --ep do nothing."
        )
    if config.to == "hf":
        limit = int(config.max_shard_gb * 1e9) if config.max_shard_gb else MAX_SHARD_BYTES
        write_huggingface(source, destination, dtype or source.compute_dtype, report, limit)
    elif config.to == "peft":
        write_peft(source, destination, dtype)
    elif config.to == "anyshard":
        write_checkpoint(source, destination, dtype, report)
    else:
        warn_of_loss(source, "Megatron's formats hold only the model that trains")
        if has_average(source):
            logging.getLogger(__name__).warning(
                "warning: Megatron's formats have no moving average, so it is left out; --use-ema converts it instead."
            )
        source = without_average(source)
        _check_nothing_frozen(source)
        write_megatron(Initializer(0).with_whole_depths(source), destination, config, dtype, report)


def _check_nothing_frozen(source: Checkpoint) -> None:
    if source.has_optimizer and source.settings.get("freeze") not in (None, [], (), ["none"]):
        raise InputError(
            f"{source.path} has no optimizer state for the tensors under its --freeze, which Megatron would need. "
            "Add --no-load-optim or --weights-only."
        )


def _with_merged_adapters(source: Checkpoint) -> Checkpoint:
    if source.has_optimizer and source.architecture and source.architecture.lora:
        raise InputError(
            f"the optimizer state of {source.path} belongs to LoRA adapters, which this conversion merges away. "
            "Add --weights-only or --no-load-optim."
        )
    return merged(source)


def _converted_parts(source: Checkpoint, config: ConvertConfig) -> Checkpoint:
    """Leave out what the flags or the target leave out. Optimizer state is never dropped for being unreadable."""
    if not (config.no_load_optim or config.weights_only or config.to in ("hf", "peft")):
        if source.unreadable_state:
            raise InputError(
                f"the optimizer state of {source.path} cannot be read: {source.unreadable_state}. "
                "Add --no-load-optim to convert the rest."
            )
        return source
    progress = None if config.weights_only else source.progress
    if progress:
        progress = dataclasses.replace(
            progress, optimizer=None, optimizer_steps=0, schedule=None, schedule_clock=0, loss_scale=None
        )
    weights = {name: source.pieces[name] for name in source.weight_names} | source.carried
    companions = source.companions if progress else {}
    return dataclasses.replace(source, pieces=weights, progress=progress, unreadable_state=None, companions=companions)


def _expected_bytes(source: Checkpoint, config: ConvertConfig, dtype: torch.dtype | None) -> int:
    weights = set(source.weight_names)
    cast = dtype if config.to == "anyshard" else dtype or source.compute_dtype
    masters = 4 if source.has_optimizer and cast and cast.itemsize < 4 and config.to != "anyshard" else 0
    return sum(
        math.prod(source.shape(name))
        * ((cast or source.dtype(name)).itemsize + masters if name in weights else source.dtype(name).itemsize)
        for name in source.pieces
    )
