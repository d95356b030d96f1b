"""Writing Megatron-Core's `torch_dist` format."""

import dataclasses
import json
import math
from collections.abc import Iterator
from typing import Any

from anyshard.checkpoint.megatron.archive_writer import write_archives
from anyshard.checkpoint.megatron.chunks_writer import ChunkEntry, write_chunks
from anyshard.checkpoint.megatron.export import Export
from anyshard.checkpoint.megatron.model import MASTER, STORED_STATE_NAMES
from anyshard.checkpoint.megatron.names import STACKED, Naming, extra_state_key
from anyshard.checkpoint.megatron.optimizer import buckets_of, flat_states
from anyshard.checkpoint.megatron.optimizer_writer import (
    loss_scale_entry,
    parameter_groups,
    scheduler_entry,
    step_tensor,
)
from anyshard.checkpoint.megatron.read_dist import BACKEND_FILE, COMMON_FILE
from anyshard.store.paths import AnyPath

_BACKENDS = {"sharded_backend": "torch_dist", "sharded_backend_version": 1, "common_backend": "torch"}


def write_dist(export: Export, folder: AnyPath) -> None:
    common = export.header() | scheduler_entry(export)
    common["content_metadata"] = {"singleton_local_shards": False, "chained_optim_avoid_prefix": True}
    entries = list(_model_entries(export, "", None))
    held = [member for pp_rank in range(export.pp) for chunk in export.parameters(0, pp_rank) for member in chunk]
    groups = {"param_groups": [settings for settings, _ in parameter_groups(export, held)]}
    states = {kind: STORED_STATE_NAMES.get(kind, kind) for kind in export.states}
    if not export.args["use_distributed_optimizer"]:
        states |= {MASTER: "fp32_param"} if export.has_masters else {}
        inner = {"state": {"common_step": step_tensor(export)} if "exp_avg" in states else {}} | groups
        optimizer: dict[str, Any] = {"optimizer": inner} if export.has_masters else inner
    elif export.args.get("dist_ckpt_optim_fully_reshardable"):
        states = flat_states(export.states)
        optimizer = {"optimizer": groups, "param_state_sharding_type": "fully_reshardable"}
    else:
        states, optimizer = {}, {"param_state_sharding_type": "dp_reshardable"}
        entries += _bucket_entries(export)
    if "param_state_sharding_type" in optimizer:
        common["content_metadata"]["distrib_optim_sharding_type"] = optimizer["param_state_sharding_type"]
    if export.states:
        common["optimizer"] = optimizer | (loss_scale_entry(export) if states else {})
    for state, name in states.items():
        entries += _model_entries(export, f"optimizer.state.{name}.", state)
    write_chunks(entries, folder)
    write_archives([common], folder / COMMON_FILE)
    (folder / BACKEND_FILE).write_text(json.dumps(_BACKENDS | {"common_backend_version": 1}))


def _model_entries(export: Export, prefix: str, state: str | None) -> Iterator[ChunkEntry]:
    architecture = export.naming.architecture
    naming, whole = Naming(architecture, "transformer_engine"), dataclasses.replace(export.sharding, tp=1)
    layers = architecture.num_layers
    for parameter in naming.stage(range(layers), first=True, last=True, copy_embedding=False):
        tensor = export.tensor(whole.shard(parameter, 0), state)
        origin = (0,) * len(tensor.shape)
        if parameter.layer is None:
            yield ChunkEntry(prefix + naming.key(parameter), tensor, tensor.shape, origin)
            continue
        key, layer = (
            naming.key(parameter._replace(layer=STACKED)),
            dataclasses.replace(tensor, shape=(1, *tensor.shape)),
        )
        yield ChunkEntry(prefix + key, layer, (layers, *tensor.shape), (parameter.layer, *origin))
        if state is None and key.endswith(".weight") and (extra := extra_state_key(parameter, key)):
            yield ChunkEntry(f"{extra}/shard_{parameter.layer}_{layers}", [None])


def _bucket_entries(export: Export) -> Iterator[ChunkEntry]:
    dtypes = export.buffer_dtypes
    for index in range(export.pp * export.tp):
        (pp_rank, tp_rank), prefix = divmod(index, export.tp), f"optimizer.distributed.dp_group_idx_{index}"
        chunks = export.parameters(tp_rank, pp_rank)
        groups = [settings for settings, _ in parameter_groups(export, [held for chunk in chunks for held in chunk])]
        buffers = list(buckets_of(chunks, export.args, pp_rank))
        objects = {"optimizer": {"param_groups": groups}} | loss_scale_entry(export)
        for name, multiple in (("per_bucket_numel", 128), ("per_bucket_numel_unpadded", 1)):
            sizes = [[math.ceil(bucket.numel / multiple) * multiple for bucket in buckets] for buckets in buffers]
            objects[name] = [{dtypes: of_buffer} for of_buffer in sizes]
        yield from (ChunkEntry(f"{prefix}.{name}/shard_0_1", [value]) for name, value in objects.items())
        for chunk, buckets in enumerate(buffers):
            for position, (numel, members) in enumerate(buckets):
                key = f"{prefix}.gbuf_idx_{chunk}.dtype_{dtypes}.bucket_idx_{position}"
                stops = [start for start, _ in members[1:]] + [numel]
                for state, name in flat_states(export.states).items():
                    for member, stop in zip(members, stops):
                        tensor = export.flat([member], range(member[0], stop), state)
                        yield ChunkEntry(f"{key}.{name}", tensor, (numel,), (member[0],))
