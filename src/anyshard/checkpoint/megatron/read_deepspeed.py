"""Megatron-DeepSpeed's checkpoints.

A state file for each model-parallel rank has the arguments. The weights are in a file per layer if the run used
DeepSpeed's pipeline, only in the ZeRO files at stage 3, and else in the state files.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from anyshard.checkpoint.megatron import arguments
from anyshard.checkpoint.megatron.archive import Archive, reading
from anyshard.checkpoint.megatron.deepspeed_layers import EMBEDDING_SLOT, key_in_slot, layer_path, slot_prefixes
from anyshard.checkpoint.megatron.model import StoredModel, UnreadableStateError
from anyshard.checkpoint.megatron.names import TIED_HEAD, Parameter, flatten
from anyshard.checkpoint.megatron.optimizer import RankParameter, inner_state, read_groups
from anyshard.checkpoint.megatron.read_ranks import check_same_save, shapes_of
from anyshard.checkpoint.megatron.read_zero import StateFile, ZeroReader, parameter_shapes
from anyshard.checkpoint.megatron.shards import Shard
from anyshard.checkpoint.megatron.zero import JOINED_MASTERS, ZeroFiles
from anyshard.checkpoint.stored import Checkpoint
from anyshard.errors import InputError
from anyshard.store.paths import AnyPath

_EMBEDDING = "language_model.embedding.word_embeddings.weight"
_STAGE_3 = "zero_pp_rank_0_"


def open_deepspeed(folder: AnyPath) -> Checkpoint:
    stage_3 = any(folder.glob("zero_pp_rank_*_model_states.pt"))
    paths = partial(_state_path, folder, stage_3)
    leader = Archive(paths(0)).load()
    with reading(paths(0)):
        _check_form(folder, leader)
        model = _stored_model(paths(0), leader, stage_3)
    pipeline = leader.get("module") is None and not stage_3
    layers, tied = model.architecture.num_layers, model.architecture.tied
    prefixes = slot_prefixes(folder, layers, tied, model.dialect) if pipeline else {}
    zero = ZeroReader(model, ZeroFiles(folder), prefixes)
    for tp_rank in range(model.tp):
        slots = list(_add_layers(model, folder, prefixes, tp_rank))
        for pp_rank in range(model.pp):
            mp_rank = pp_rank * model.tp + tp_rank
            saved = leader if mp_rank == 0 else Archive(paths(mp_rank)).load()
            check_same_save(paths(mp_rank), saved, paths(0), leader)
            file = StateFile(paths(mp_rank), saved, tp_rank, mp_rank)
            with reading(file.path):
                if stage_3:
                    zero.add_stage_3(file)
                    continue
                if not pipeline:
                    slots = [_add_weights(model, _module(saved), tp_rank, file.path)]
                model.read_optimizer(partial(_add_optimizer, zero, file, slots, pp_rank))
    with reading(paths(0)):
        return model.checkpoint("megatron-deepspeed", folder)


def zero_paths(checkpoint: Checkpoint) -> list[AnyPath]:
    """Return the ZeRO files that a checkpoint should have; none if it has not a single one."""
    files = ZeroFiles(checkpoint.path)
    try:
        return list(files.paths(checkpoint.layout.tp * checkpoint.layout.pp)) if files.names else []
    except UnreadableStateError:
        return []


def _state_path(folder: AnyPath, stage_3: bool, mp_rank: int) -> AnyPath:
    return folder / f"{_STAGE_3 if stage_3 else ''}mp_rank_{mp_rank:02d}_model_states.pt"


def _check_form(folder: AnyPath, saved: Mapping[str, Any]) -> None:
    if (folder / "zero/optimizer_state.pt").exists():
        raise InputError(
            f"{folder} is one of DeepSpeed's universal checkpoints, which anyshard does not read; "
            "give the checkpoint that it was made from, which loads under any layout."
        )
    if "args" not in saved and "ds_version" in saved:
        raise InputError(
            f"{folder} was written by DeepSpeed, but not for Megatron-DeepSpeed: it holds no `args`, so its model is "
            "unknown. Save the model in Hugging Face's format, in a folder of its own, and give that."
        )


def _stored_model(path: AnyPath, saved: Mapping[str, Any], stage_3: bool) -> StoredModel:
    tp = arguments.parallel_sizes(arguments.read_args(saved, path)[0])[0]
    if stage_3:
        shapes = parameter_shapes(saved)
    elif saved.get("module") is not None:
        shapes = shapes_of(_module(saved))
    else:
        embedding_path = layer_path(path.parent, EMBEDDING_SLOT, 0)
        with reading(embedding_path):
            shapes = {_EMBEDDING: Archive(embedding_path).load()["word_embeddings.weight"].shape}
    return StoredModel(path, saved, False, shapes, shapes[_EMBEDDING][0] * tp)


def _module(saved: Mapping[str, Any]) -> dict[str, Any]:
    return flatten({key.removeprefix("module."): value for key, value in saved["module"].items()})


def _add_layers(
    model: StoredModel, folder: AnyPath, prefixes: Mapping[int, str], tp_rank: int
) -> Iterator[list[RankParameter]]:
    """Yield the parameters of the embedding, of each block, of the final norm and of an untied head."""
    for slot, prefix in prefixes.items():
        path = layer_path(folder, slot, tp_rank)
        with reading(path):
            tensors = flatten({key_in_slot(prefix, name): value for name, value in Archive(path).load().items()})
            held = _add_weights(model, tensors, tp_rank, path)
        yield held


def _add_weights(model: StoredModel, tensors: Mapping[str, Any], tp_rank: int, path: AnyPath) -> list[RankParameter]:
    held = []
    for key, tensor in tensors.items():
        parameter = model.parse(key, path)
        model.add_weight(parameter, tp_rank, key, tensor, path)
        held.append(RankParameter(parameter, model.sharding.shard(parameter, tp_rank)))
    return held


def _add_optimizer(zero: ZeroReader, file: StateFile, slots: list[list[RankParameter]], pp_rank: int) -> None:
    optimizer = file.saved.get("optimizer")
    if optimizer is None:
        if zero.files.names:
            zero.add_state(file)
    elif JOINED_MASTERS in optimizer:
        zero.add_embedded_state(file)
    else:
        read_groups(zero.model, optimizer, _take_stage(zero.model, optimizer, slots, pp_rank))


def _take_stage(
    model: StoredModel, optimizer: Any, slots: list[list[RankParameter]], pp_rank: int
) -> list[RankParameter]:
    """Return a stage's parameters, and take its slots off the list. Only its groups' sizes tell which they are."""
    groups = inner_state(optimizer)["param_groups"]
    total, matrices = (sum(len(group["params"]) for group in part) for part in (groups, groups[:-1]))
    held = list(slots[0]) if pp_rank == 0 else []
    if pp_rank > 0 and pp_rank == model.pp - 1 and model.architecture.tied:
        # The tied head is a second embedding module, whose position table, if it has one, is never used.
        tables = [member for member in slots[0] if len(member.shard.shape) > 1]
        rest = sum(len(member.shard.shape) > 1 for slot in slots[1:] for member in slot)
        held = [
            RankParameter(Parameter(TIED_HEAD), Shard(table.shard.shape, ())) for table in tables[: matrices - rest]
        ]
    while len(held) < total and len(slots) > 1:
        held += slots.pop(1)
    return held
