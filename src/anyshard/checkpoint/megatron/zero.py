"""DeepSpeed's ZeRO files: each replica's part of the float32 weights and of the optimizer's state, flattened.

Stages 1 and 2 and the bfloat16 optimizer join a group's parameters, and cut the result into a part per replica.
Stage 3 cuts each parameter, and a replica joins its parts.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from anyshard.checkpoint.megatron.archive import Archive, StoredTensor, damaged, reading
from anyshard.checkpoint.megatron.arguments import first
from anyshard.checkpoint.megatron.flat import Dealt, FlatParameter, Joined
from anyshard.checkpoint.megatron.model import MASTER, STORED_STATE_NAMES, UnreadableStateError
from anyshard.checkpoint.megatron.optimizer import count_steps
from anyshard.checkpoint.megatron.run_state import number
from anyshard.checkpoint.megatron.shards import Shard
from anyshard.errors import DamagedCheckpointError
from anyshard.store.paths import AnyPath

JOINED_MASTERS = "single_partition_of_fp32_groups"
_DEALT_MASTERS = "fp32_flat_groups"
_FILE = re.compile(r"(bf16_)?zero_pp_rank_\d+_mp_rank_\d+_optim_states\.pt")
_ALIGNMENT = 2
"""A replica's part of a joined group is padded to a multiple of this."""
_MAX_REPLICAS = 1 << 17


class Partition(NamedTuple):
    """What one replica saved."""

    path: AnyPath
    saved: Mapping[str, Any]
    """The state dict of DeepSpeed's optimizer."""
    masters: list[Any]
    """A vector for each group, or in stage 3 for each sub-group."""
    states: list[Mapping[str, Any]]
    """For each of those, the state that the optimizer inside keeps for it."""
    steps: int
    param_shapes: Any = None
    """Versions of 2021 keep them here, and not in the state file."""

    @property
    def cuts_parameters(self) -> bool:
        return _DEALT_MASTERS in self.saved

    @property
    def replicas(self) -> int:
        counts = self.saved["partition_count"]
        count, *others = counts if isinstance(counts, list) else [counts]
        if type(count) is not int or not 0 < count <= _MAX_REPLICAS:
            raise ValueError(f"its partition_count is {count!r:.40}")
        if any(other != count for other in others):
            raise UnreadableStateError("its groups are divided among different numbers of replicas")
        return count

    def vector(self, group: int, kind: str) -> StoredTensor:
        found = self.masters[group] if kind == MASTER else self.states[group].get(STORED_STATE_NAMES.get(kind, kind))
        if not (isinstance(found, StoredTensor) and found.dtype.is_floating_point and found.stride == (1,)):
            raise UnreadableStateError(f"{self.path} has no flat {kind} values for its group {group}")
        return found


def partition_of(path: AnyPath, saved: Mapping[str, Any]) -> Partition:
    masters = first(saved, _DEALT_MASTERS, JOINED_MASTERS)
    if masters is None:
        raise UnreadableStateError(f"{path} has the ZeRO layout of a DeepSpeed from before 2021")
    inner = first(saved, "base_optimizer_state", "optimizer_state_dict")
    if isinstance(inner, list):  # elastic_checkpoint
        states = inner
        steps = count_steps({"state": dict(enumerate(states))}) or int(
            number(saved.get("base_optimizer_state_step", 0))
        )
    else:
        positions = [position for group in inner["param_groups"] for position in group["params"]]
        states = [inner["state"].get(position, {}) for position in positions]
        steps = count_steps(inner)
    if len(states) != len(masters):
        raise UnreadableStateError(f"{path} has {len(masters)} groups of weights, but state for {len(states)}")
    return Partition(path, saved, list(masters), states, steps)


class ZeroFiles:
    """The ZeRO files of one save."""

    def __init__(self, folder: AnyPath) -> None:
        self.folder = folder
        self.names = sorted(path.name for path in folder.glob("*_optim_states.pt") if _FILE.fullmatch(path.name))
        self.prefix = "bf16_" if self.names and self.names[0].startswith("bf16_") else ""
        self._first: Partition | None = None

    def path(self, replica: int, mp_rank: int) -> AnyPath:
        return self.folder / f"{self.prefix}zero_pp_rank_{replica}_mp_rank_{mp_rank:02d}_optim_states.pt"

    def paths(self, mp_ranks: int) -> Iterator[AnyPath]:
        """Yield every file that there should be."""
        with reading(self.path(0, 0)):
            replicas = self._load(self.path(0, 0)).replicas
        yield from (self.path(replica, mp_rank) for mp_rank in range(mp_ranks) for replica in range(replicas))

    def partitions(self, mp_rank: int) -> list[Partition]:
        """Open the files of all replicas of a model-parallel rank."""
        leader = self._load(self.path(0, mp_rank))
        with reading(leader.path):
            replicas = leader.replicas
        return [leader, *(self._load(self.path(replica, mp_rank)) for replica in range(1, replicas))]

    def _load(self, path: AnyPath) -> Partition:
        saved = Archive(path).load()
        with reading(path):
            partition = partition_of(path, saved["optimizer_state_dict"])
            partition = partition._replace(param_shapes=saved.get("param_shapes"))
            leader = self._first = self._first or partition
            facts = {"step": (partition.steps, leader.steps), "partition_count": (partition.replicas, leader.replicas)}
        for name, (ours, theirs) in facts.items():
            if ours != theirs:
                raise DamagedCheckpointError(
                    f"{path} has {name} {ours}, but {leader.path} has {theirs}. "
                    "The files come from different saves; put back the one that does not belong."
                )
        return partition


def flat_parameters(
    partitions: Sequence[Partition], groups: Sequence[Sequence[Shard]], kind: str
) -> Iterator[FlatParameter]:
    """Yield where the master weights, or one kind of state, of each parameter of a rank lie, group by group."""
    leader = partitions[0]
    for partition in partitions:
        if len(partition.masters) != len(groups):
            raise damaged(partition.path, f"it has {len(partition.masters)} groups, but its model has {len(groups)}")
    gaps = leader.saved.get("param_alignment_paddings")
    for index, shards in enumerate(groups):
        vectors = [partition.vector(index, kind) for partition in partitions]
        if leader.cuts_parameters:
            yield from _dealt(partitions, vectors, shards)
        else:
            yield from _joined(partitions, vectors, shards, gaps[index] if gaps else [0] * len(shards))


def _dealt(
    partitions: Sequence[Partition], vectors: Sequence[StoredTensor], shards: Sequence[Shard]
) -> Iterator[FlatParameter]:
    shares = [math.ceil(shard.numel / len(vectors)) for shard in shards]
    total, offset = sum(shares), 0
    for partition, vector in zip(partitions, vectors):
        if vector.shape != (total,):
            raise _misfit(partition, vector, total)
    for shard, share in zip(shards, shares):
        yield FlatParameter(shard, Dealt(vectors, offset, share))
        offset += share


def _joined(
    partitions: Sequence[Partition], vectors: Sequence[StoredTensor], shards: Sequence[Shard], gaps: Sequence[int]
) -> Iterator[FlatParameter]:
    """`gaps` has the padding after each parameter."""
    if len(gaps) != len(shards) or not all(type(gap) is int and gap >= 0 for gap in gaps):
        raise damaged(partitions[0].path, "its param_alignment_paddings do not fit the parameters")
    total = sum(shard.numel for shard in shards) + sum(gaps)
    size = vectors[0].shape[0]
    if size > math.ceil(total / len(vectors) / _ALIGNMENT) * _ALIGNMENT:
        raise _misfit(partitions[0], vectors[0], math.ceil(total / len(vectors)))
    # Only the end is padded, and some versions leave that padding out.
    size = max(size, math.ceil(total / len(vectors)))
    for replica, (partition, vector) in enumerate(zip(partitions, vectors)):
        needed = min(size, total - replica * size)
        if not needed <= vector.shape[0] <= size:
            raise _misfit(partition, vector, needed)
    joined, start = Joined(vectors), 0
    for shard, gap in zip(shards, gaps):
        yield FlatParameter(shard, joined, start)
        start += shard.numel + gap


def _misfit(partition: Partition, vector: StoredTensor, needed: int) -> DamagedCheckpointError:
    return damaged(partition.path, f"one of its groups has {vector.shape[0]} values where the model has {needed}")
