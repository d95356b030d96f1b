"""Adding what DeepSpeed's ZeRO files hold to a model, by the names and shapes that a state file lists."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from anyshard.checkpoint.megatron.archive import Archive, StoredTensor, damaged, reading
from anyshard.checkpoint.megatron.deepspeed_layers import key_of_parameter
from anyshard.checkpoint.megatron.flat import Dealt, FlatParameter
from anyshard.checkpoint.megatron.model import MASTER, StoredModel, UnreadableStateError
from anyshard.checkpoint.megatron.names import flatten
from anyshard.checkpoint.megatron.shards import Shard
from anyshard.checkpoint.megatron.zero import Partition, ZeroFiles, flat_parameters, partition_of
from anyshard.errors import InputError, UnreadableFileError
from anyshard.layout.boxes import Shape
from anyshard.store.paths import AnyPath


class StateFile(NamedTuple):
    """A model-parallel rank's `*_model_states.pt`."""

    path: AnyPath
    saved: Mapping[str, Any]
    tp_rank: int
    mp_rank: int


def parameter_shapes(saved: Mapping[str, Any]) -> dict[str, Shape]:
    """Return the shapes that a state file of stage 3 lists, under Megatron-LM's keys."""
    listed = saved["param_shapes"]
    groups = [*(listed if isinstance(listed, list) else [listed]), saved.get("frozen_param_shapes") or {}]
    return flatten({key_of_parameter(name, {}): shape for group in groups for name, shape in group.items()})


class ZeroReader:
    def __init__(self, model: StoredModel, files: ZeroFiles, prefixes: Mapping[int, str]) -> None:
        """`prefixes` has those of a pipeline's slots."""
        self.model, self.files, self.prefixes = model, files, prefixes

    def add_state(self, file: StateFile) -> None:
        """Add a rank's master weights and state. The weights lie elsewhere too, so damage here costs only these."""
        with _damage_is_unreadable():
            partitions = self.files.partitions(file.mp_rank)
            groups = self._groups(file, file.saved.get("param_shapes") or partitions[0].param_shapes)
            self._add(partitions, groups, MASTER, MASTER)
        self._add_moments(partitions, groups)

    def add_embedded_state(self, file: StateFile) -> None:
        """Without ZeRO, later versions put the bfloat16 optimizer's partition into the state file."""
        partition = partition_of(file.path, file.saved["optimizer"])
        if partition.replicas > 1:
            raise UnreadableStateError(
                f"with bfloat16 and no ZeRO stage, DeepSpeed saved only the first of its {partition.replicas} parts"
            )
        # With one replica, the list of a partition's slices is that of all parameters.
        names = partition.saved["param_slice_mappings"]
        groups = [[self._shard(file, name) for name in group] for group in names]
        with _damage_is_unreadable():
            self._add([partition], groups, MASTER, MASTER)
        self._add_moments([partition], groups)

    def add_stage_3(self, file: StateFile) -> None:
        """Add a rank's weights, which only the ZeRO files have, and its state."""
        try:
            if (self.files.folder / "offloaded_tensors").exists():
                raise UnreadableStateError("it was saved with the optimizer offloaded to NVMe")
            partitions = self.files.partitions(file.mp_rank)
            groups = self._groups(file, file.saved["param_shapes"])
            self._add(partitions, groups, MASTER, None)
        except UnreadableStateError as error:
            raise InputError(
                f"the weights in {self.files.folder} cannot be read: {error}. "
                "Load it with a current DeepSpeed, and save it again with the optimizer in memory."
            ) from None
        self._add_frozen(file, len(partitions))
        self.model.read_optimizer(lambda: self._add_moments(partitions, groups))

    def _add_frozen(self, file: StateFile, replicas: int) -> None:
        """Stage 3 keeps the parts of parameters that no optimizer holds in each replica's own state file."""
        shapes = file.saved.get("frozen_param_shapes")
        if not shapes:
            return
        shards = dict(zip(shapes, self._groups(file, [shapes])[0]))
        shares = {name: math.ceil(shard.numel / replicas) for name, shard in shards.items()}
        vectors: dict[str, list[StoredTensor]] = {name: [] for name in shards}
        for replica in range(replicas):
            path = self.files.folder / f"zero_pp_rank_{replica}_mp_rank_{file.mp_rank:02d}_model_states.pt"
            with reading(path):
                fragments = Archive(path).load()["frozen_param_fragments"]
                for name, share in shares.items():
                    if (fragments[name].shape, fragments[name].stride) != ((share,), (1,)):
                        raise damaged(path, f"its part of {name} has not {share} values")
                    vectors[name].append(fragments[name])
        for name, shard in shards.items():
            self.model.pieces[None] += FlatParameter(shard, Dealt(vectors[name], 0, shares[name])).pieces()

    def _add_moments(self, partitions: Sequence[Partition], groups: Sequence[Sequence[Shard]]) -> None:
        # The loss scale is looked up where a run without ZeRO keeps it.
        self.model.saved = {**self.model.saved, "optimizer": partitions[0].saved}
        if not any(partitions[0].states):  # No step has been taken yet.
            return
        with _damage_is_unreadable():
            for kind in self.model.states:
                self._add(partitions, groups, kind, kind)
        self.model.steps = partitions[0].steps

    def _add(
        self, partitions: Sequence[Partition], groups: Sequence[Sequence[Shard]], kind: str, role: str | None
    ) -> None:
        """Add the stored `kind` to the model's pieces for `role`, which is None for the weights."""
        # A tied embedding is on two stages. The first comes first here, and so is the one that is read.
        pieces = self.model.pieces.setdefault(role, [])
        for parameter in flat_parameters(partitions, groups, kind):
            pieces += parameter.pieces(None if kind == MASTER else kind)

    def _groups(self, file: StateFile, listed: Any) -> list[list[Shard]]:
        if not isinstance(listed, list):
            raise UnreadableStateError("its DeepSpeed is too old to have recorded the order of the parameters")
        groups = [[self._shard(file, name) for name in group] for group in listed]
        for group, shards in zip(listed, groups):
            for (name, shape), shard in zip(group.items(), shards):
                if tuple(shape) != shard.shape:
                    raise damaged(file.path, f"its {name} has the shape {list(shape)!s:.80}, not {list(shard.shape)}")
        return groups

    def _shard(self, file: StateFile, name: str) -> Shard:
        (key,) = flatten({key_of_parameter(name, self.prefixes): None})
        return self.model.sharding.shard(self.model.parse(key, file.path), file.tp_rank)


@contextmanager
def _damage_is_unreadable() -> Iterator[None]:
    try:
        yield
    except UnreadableFileError:
        raise  # It may pass, and other ranks may have read the file.
    except InputError as error:
        raise UnreadableStateError(str(error).rstrip(".")) from None
