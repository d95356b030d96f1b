"""Writing a file per rank: Megatron-LM's legacy format, Megatron-Core's `torch`, and epfLLM's."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard.checkpoint.megatron.archive_writer import PendingTensor, write_archives
from anyshard.checkpoint.megatron.export import Export
from anyshard.checkpoint.megatron.names import extra_state_key
from anyshard.checkpoint.megatron.optimizer import BufferRange, RankParameter, buckets_of, flat_states
from anyshard.checkpoint.megatron.optimizer_writer import (
    loss_scale_entry,
    ordinary_optimizer,
    parameter_groups,
    scheduler_entry,
)
from anyshard.checkpoint.megatron.read_ranks import DISTRIBUTED_OPTIMIZER_FILE, MODEL_FILE, rank_folder
from anyshard.store.paths import AnyPath


def write_ranks(export: Export, folder: AnyPath) -> None:
    for pp_rank in range(export.pp):
        for tp_rank in range(export.tp):
            (rank := folder / rank_folder(tp_rank, pp_rank, export.pp)).mkdir()
            for name, value in _rank_files(export, tp_rank, pp_rank).items():
                write_archives([value], rank / name)


def _rank_files(export: Export, tp_rank: int, pp_rank: int) -> dict[str, Any]:
    chunks, saved = export.parameters(tp_rank, pp_rank), export.header()
    for index, chunk in enumerate(chunks):
        first_layer = sum(export.split[: index * export.pp + pp_rank])
        saved["model" if len(chunks) == 1 else f"model{index}"] = _state_dict(export, chunk, first_layer)
    held, files = [member for chunk in chunks for member in chunk], {MODEL_FILE: saved}
    if export.args["use_distributed_optimizer"]:
        groups = [settings for settings, _ in parameter_groups(export, held)]
        saved["optimizer"] = {"optimizer": {"param_groups": groups}} | loss_scale_entry(export)
        buffers = {
            i: _flat_buffer(export, buckets) for i, buckets in enumerate(buckets_of(chunks, export.args, pp_rank))
        }
        files[DISTRIBUTED_OPTIMIZER_FILE] = {"buckets_coalesced": True, **buffers}  # type: ignore[dict-item]
    elif export.states:
        saved["optimizer"] = ordinary_optimizer(export, held)
    saved |= scheduler_entry(export)
    return files


def _state_dict(export: Export, chunk: Sequence[RankParameter], first_layer: int) -> dict[str, Any]:
    model: dict[str, Any] = {}
    for parameter, shard in chunk:
        *parents, key = export.naming.key(parameter, first_layer).split("/")
        level = model
        for parent in parents:
            level = level.setdefault(parent, {})
        level[key] = export.tensor(shard)
        if export.core and (extra := extra_state_key(parameter, key)):
            level.pop(extra, None)  # It follows the bias, if there is one.
            level[extra] = None
    if export.core and "decoder.final_layernorm.weight" in model:
        model.setdefault("output_layer._extra_state", None)
    return model


def _flat_buffer(export: Export, buckets: Sequence[BufferRange]) -> dict[Any, Any]:
    numel = sum(bucket.numel for bucket in buckets)

    def joined(state: str) -> PendingTensor:
        def blocks() -> Iterator[Tensor]:
            for bucket in buckets:
                yield from export.flat(bucket.members, range(bucket.numel), state).blocks()

        return PendingTensor((numel,), torch.float32, blocks)

    tensors = {name: joined(state) for state, name in flat_states(export.states).items()}
    return {export.buffer_dtypes: tensors | {"numel_unpadded": numel}}
