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
from anyshard.checkpoint.megatron.optimizer import RankParameter, data_groups, flat_states
from anyshard.checkpoint.megatron.optimizer_writer import (
    chained_groups,
    loss_scale_entry,
    scheduler_entry,
    step_tensor,
)
from anyshard.checkpoint.megatron.read_dist import BACKEND_FILE, COMMON_FILE
from anyshard.store.paths import AnyPath

_BACKENDS = {"sharded_backend": "torch_dist", "sharded_backend_version": 1, "common_backend": "torch"}


def write_dist(export: Export, folder: AnyPath) -> None:
    common = export.header() | scheduler_entry(export)
    common["content_metadata"] = {"singleton_local_shards": False, "chained_optim_avoid_prefix": True}
    entries, chain = list(_model_entries(export, "", None)), chained_groups(export) if export.states else []
    states = {kind: STORED_STATE_NAMES.get(kind, kind) for kind in export.states}
    links: list[dict[str, Any]] = []
    if not export.args["use_distributed_optimizer"]:
        states |= {MASTER: "fp32_param"} if export.has_masters else {}
        for groups, kinds in chain:
            inner = {
                "state": {"common_step": step_tensor(export)} if "exp_avg" in kinds else {},
                "param_groups": groups,
            }
            links.append(({"optimizer": inner} if export.has_masters else inner) | loss_scale_entry(export))
    else:
        kind = "fully_reshardable" if export.args.get("dist_ckpt_optim_fully_reshardable") else "dp_reshardable"
        common["content_metadata"]["distrib_optim_sharding_type"] = kind
        links = [{"param_state_sharding_type": kind} for _ in chain]
        if kind == "fully_reshardable":
            states = flat_states(export.states)
            for link, (groups, _) in zip(links, chain):
                link |= {"optimizer": {"param_groups": groups}} | loss_scale_entry(export)
        else:
            states = {}
            entries += _bucket_entries(export, [groups for groups, _ in chain])
    if links:
        common["optimizer"] = dict(enumerate(links)) if len(links) > 1 else links[0]
    for state, name in states.items():
        entries += _model_entries(export, f"optimizer.state.{name}.", state)
    write_chunks(entries, folder)
    write_archives([common], folder / COMMON_FILE)
    (folder / BACKEND_FILE).write_text(json.dumps(_BACKENDS | {"common_backend_version": 1}))


def _model_entries(export: Export, prefix: str, state: str | None) -> Iterator[ChunkEntry]:
    a, whole = export.naming.architecture, export.sharding.whole
    naming = Naming(a, export.naming.style, dist=True)
    stacks_layers = export.args.get("moe_layer_freq", 1) == 1
    for parameter in naming.stage(range(a.num_layers), first=True, last=True, copy_embedding=False):
        shard = whole.shard(parameter, 0)
        kinds = export.states_of(RankParameter(parameter, shard))
        if state and state not in (kinds and (MASTER, *kinds)):
            continue
        # The leading axes, each with this parameter's place along it.
        leading, named = list[tuple[int, int]](), parameter
        if stacks_layers and parameter.layer is not None and parameter.layer < a.num_layers:
            leading, named = [(parameter.layer, a.num_layers)], parameter._replace(layer=STACKED)
        if a.experts and parameter.expert is not None:
            leading.append((parameter.expert, a.experts.count))
        key, tensor = naming.key(named), export.tensor(shard, state)
        places, sizes = tuple(place for place, _ in leading), tuple(size for _, size in leading)
        chunk = dataclasses.replace(tensor, shape=(*(1 for _ in leading), *tensor.shape))
        yield ChunkEntry(prefix + key, chunk, (*sizes, *tensor.shape), (*places, *(0 for _ in tensor.shape)))
        if state is None and key.endswith(".weight") and (extra := extra_state_key(parameter, key)):
            place, size = (".".join(map(str, numbers)) for numbers in (places or (0,), sizes or (1,)))
            yield ChunkEntry(f"{extra}/shard_{place}_{size}", [None])


def _bucket_entries(export: Export, chain: list[list[dict[str, Any]]]) -> Iterator[ChunkEntry]:
    dtypes = export.buffer_dtypes
    for group in data_groups(export.naming, export.sharding, export.args, export.split, export.pp):
        prefix, buffers = group.prefix, group.buffers
        objects = {"optimizer": {"param_groups": chain[group.link or 0]}} | loss_scale_entry(export)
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
