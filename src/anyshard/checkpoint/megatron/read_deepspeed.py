"""Megatron-DeepSpeed's pipeline checkpoints: a file per layer and tensor-parallel rank."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from anyshard.checkpoint.megatron import arguments
from anyshard.checkpoint.megatron.archive import Archive, reading
from anyshard.checkpoint.megatron.model import StoredModel, UnreadableStateError
from anyshard.checkpoint.megatron.names import TIED_HEAD, Parameter, flatten
from anyshard.checkpoint.megatron.optimizer import RankParameter, inner_state, read_groups
from anyshard.checkpoint.megatron.read_ranks import check_same_save
from anyshard.checkpoint.megatron.shards import Shard
from anyshard.checkpoint.stored import Checkpoint

_EMBEDDING_SLOT, _FIRST_BLOCK_SLOT = 1, 3


def find_state_file(folder: Path) -> Path | None:
    return min(folder.glob("mp_rank_*_model_states.pt"), default=None)


def open_deepspeed(folder: Path) -> Checkpoint:
    some_path = find_state_file(folder) or folder / "mp_rank_00_model_states.pt"
    some = Archive(some_path).load()
    with reading(some_path):
        tp, pp = arguments.parallel_sizes(arguments.read_args(some, some_path)[0])
    embedding_path = _layer_path(folder, _EMBEDDING_SLOT, 0)
    with reading(embedding_path):
        vocab_size = Archive(embedding_path).load()["word_embeddings.weight"].shape[0] * tp
    with reading(some_path):
        model = StoredModel(some_path, some, False, {}, vocab_size)
    for tp_rank in range(tp):
        slots = list(_add_weights(model, folder, tp_rank))
        for pp_rank in range(pp):
            path = folder / f"mp_rank_{pp_rank * tp + tp_rank:02d}_model_states.pt"
            saved = some if path == some_path else Archive(path).load()
            check_same_save(path, saved, some_path, some)
            with reading(path):
                model.read_optimizer(partial(_add_optimizer, model, saved, slots, pp_rank, folder))
    with reading(some_path):
        return model.checkpoint("megatron-deepspeed", folder)


def _layer_path(folder: Path, slot: int, tp_rank: int) -> Path:
    return folder / f"layer_{slot:02d}-model_{tp_rank:02d}-model_states.pt"


def _add_weights(model: StoredModel, folder: Path, tp_rank: int) -> Iterator[list[RankParameter]]:
    """Yield the parameters of the embedding, of each block and of the final norm."""
    layers = model.architecture.num_layers
    prefixes = {_EMBEDDING_SLOT: "embedding."}
    prefixes |= {_FIRST_BLOCK_SLOT + layer: f"encoder.layers.{layer}." for layer in range(layers)}
    prefixes[_FIRST_BLOCK_SLOT + layers + 1] = "encoder.final_layernorm."
    for slot, prefix in prefixes.items():
        path, held = _layer_path(folder, slot, tp_rank), []
        with reading(path):
            for key, tensor in flatten(Archive(path).load(), "language_model." + prefix).items():
                parameter = model.parse(key, path)
                model.add_weight(parameter, tp_rank, key, tensor, path)
                held.append(RankParameter(parameter, model.sharding.shard(parameter, tp_rank)))
        yield held


def _add_optimizer(
    model: StoredModel, saved: Any, slots: list[list[RankParameter]], pp_rank: int, folder: Path
) -> None:
    """Add one stage's state, and take its slots off the list: only the size of its groups tells which they are."""
    if saved.get("optimizer") is None:
        if any(folder.glob("*zero_pp_rank_*_optim_states.pt")):
            raise UnreadableStateError("it is in DeepSpeed's ZeRO files")
        return
    groups = inner_state(saved["optimizer"])["param_groups"]
    total, matrices = (sum(len(group["params"]) for group in part) for part in (groups, groups[:-1]))
    held = list(slots[0]) if pp_rank == 0 else []
    if 0 < pp_rank == model.pp - 1:
        # The tied head is a second embedding module, whose position table, if it has one, is never used.
        tables = [member for member in slots[0] if len(member.shard.shape) > 1]
        rest = sum(len(member.shard.shape) > 1 for slot in slots[1:] for member in slot)
        held = [
            RankParameter(Parameter(TIED_HEAD), Shard(table.shard.shape, ())) for table in tables[: matrices - rest]
        ]
    while len(held) < total and len(slots) > 1:
        held += slots.pop(1)
    read_groups(model, saved["optimizer"], held)
