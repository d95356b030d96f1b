"""Flat buffers for the weights, their gradients and their optimizer state, in buckets."""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from anyshard.layout.boxes import Box, share
from anyshard.layout.tensors import state_name
from anyshard.state.shard import Held, Shard, Slot

# Vector units round differently from the scalar code that finishes a loop. With every range a multiple of this,
# all elements take the same path through the optimizer, and copies of a weight stay identical.
ALIGNMENT = 64


@dataclass(frozen=True)
class Replicas:
    """This rank among the data-parallel replicas."""

    size: int = 1
    rank: int = 0
    share_state: bool = False
    """Whether each keeps optimizer state only for its part of every bucket."""


@dataclass(frozen=True)
class Kind:
    """What all the parameters of a bucket have in common."""

    trainable: bool
    decays: bool
    decoupled: bool
    tied_ranks: tuple[int, ...]
    summed: bool
    replicated: bool
    """Kept apart, copies lie at the same offsets on every rank, and a ring sums them in the same order."""
    dtype: torch.dtype | None = None

    @property
    def waits_for_step_end(self) -> bool:
        """Whether the gradients need more than this rank's backward passes, or are too small to hurry for."""
        return bool(self.tied_ranks) or self.summed or not self.decays


class Bucket:
    def __init__(
        self, shards: Sequence[Shard], kind: Kind, dtype: torch.dtype, device: torch.device, replicas: Replicas
    ) -> None:
        self.shards, self.kind = shards, kind
        self.offsets, size = [], 0
        for shard in shards:
            self.offsets.append(size)
            size += _round_up(math.prod(shard.shape), ALIGNMENT)
        size = _round_up(size, ALIGNMENT * replicas.size)
        self.part = share(size, replicas.size, replicas.rank)
        """The elements that this replica saves and counts in norms."""
        self.updated = self.part if replicas.share_state else range(size)
        """The elements that this replica updates; `master` and `state` cover just these."""
        self.weights = torch.zeros(size, dtype=kind.dtype or dtype, device=device)
        self.gradients = torch.zeros(size if kind.trainable else 0, device=device)
        self.master = self.weights[self.updated.start : self.updated.stop]
        self.has_master = kind.trainable and dtype != torch.float32
        if self.has_master:
            self.master = self.master.float()
        self.state: dict[str, Tensor] = {}
        for shard, offset in zip(shards, self.offsets):
            span = slice(offset, offset + math.prod(shard.shape))
            shard.parameter.data = self.weights[span].view(shard.shape)
            shard.parameter.requires_grad_(kind.trainable)
            if kind.trainable:
                shard.gradient = self.gradients[span].view(shard.shape)
                shard.parameter.register_post_accumulate_grad_hook(_collector(shard))

    @property
    def own_gradients(self) -> Tensor:
        return self.gradients[self.updated.start : self.updated.stop]

    @property
    def own_weights(self) -> Tensor | None:
        """The 16-bit weights that `master` stands behind; None if it is the weights."""
        return self.weights[self.updated.start : self.updated.stop] if self.has_master else None

    def round_weights(self) -> None:
        if self.own_weights is not None:
            self.own_weights.copy_(self.master)

    def slots(self) -> Iterator[tuple[Slot, int]]:
        for shard, offset in zip(self.shards, self.offsets):
            yield from shard.slot_offsets(offset)

    def cut(self, buffer: Tensor, covers: range, counted_only: bool = False) -> Iterator[Held]:
        """Cut a buffer that holds the elements `covers` into boxes. `counted_only` leaves out all copies."""
        for slot, offset in self.slots():
            elements = overlap(range(slot.box.numel), covers, offset)
            if counted_only:
                elements = overlap(slot.owned, self.part, offset)
            position = offset + elements.start - covers.start
            for box in slot.box.cut_flat(elements.start, elements.stop):
                yield Held(slot.name, box, buffer[position : position + box.numel].view(box.size))
                position += box.numel

    def counted_runs(self) -> list[slice]:
        """Return the fewest runs of elements that, over all ranks, count each logical element once."""
        runs: list[slice] = []
        joinable = False
        for slot, offset in self.slots():
            if elements := overlap(slot.owned, self.part, offset):
                # What lies between two whole slots is padding, which stays zero.
                start = runs.pop().start if joinable and elements.start == 0 else offset + elements.start
                runs.append(slice(start, offset + elements.stop))
            joinable = bool(elements) and elements.stop == slot.box.numel
        return runs


class FlatWeights:
    """Gives shards their memory. Buckets are listed in the order in which a backward pass completes them."""

    def __init__(
        self,
        shards: Sequence[Shard],
        dtype: torch.dtype,
        device: torch.device,
        replicas: Replicas = Replicas(),
        *,
        bucket_size: int = 8_000_000,
        trainable: bool = True,
    ) -> None:
        """shards: in the order of the forward pass. `trainable=False` freezes them all."""
        self.shards, self.replicas, self.dtype = shards, replicas, dtype
        groups: list[tuple[Kind, list[Shard]]] = []
        filling: dict[Kind, tuple[list[Shard], int]] = {}
        for shard in reversed(shards):
            kind = _kind_of(shard, trainable)
            members, size = filling.get(kind, ([], bucket_size))
            if size >= bucket_size or kind.tied_ranks:
                members, size = [], 0
                groups.append((kind, members))
            members.append(shard)
            filling[kind] = members, size + math.prod(shard.shape)
        groups.sort(key=lambda group: group[0].waits_for_step_end)
        self.buckets = [Bucket(members, kind, dtype, device, replicas) for kind, members in groups]
        self.trainable = [bucket for bucket in self.buckets if bucket.kind.trainable]

    def weights(self) -> list[Held]:
        """Return the weights that the model computes with."""
        return [held for bucket in self.buckets for held in bucket.cut(bucket.weights, range(len(bucket.weights)))]

    def everything(self, optimizer: bool = True) -> list[Held]:
        """Return all that a load must fill: weights, master weights and, if asked for, optimizer state."""
        masters = [held for b in self.buckets if b.has_master for held in b.cut(b.master, b.updated)]
        return self.weights() + masters + (self._state(counted_only=False) if optimizer else [])

    def fill(self, read: Callable[[str, Box, Tensor], None], optimizer: bool) -> None:
        """Have `read` fill `everything`. Weights whose masters this rank holds in full are rounded from those."""
        for bucket in self.buckets:
            if bucket.has_master:
                for held in bucket.cut(bucket.master, bucket.updated):
                    read(*held)
            if bucket.has_master and len(bucket.updated) == len(bucket.weights):
                bucket.round_weights()
            else:
                for held in bucket.cut(bucket.weights, range(len(bucket.weights))):
                    read(*held)
        for held in self._state(counted_only=False) if optimizer else []:
            read(*held)
        for shard in self.shards:
            shard.quantized = None

    def owned(self, optimizer: bool = True) -> list[Held]:
        """Return this rank's part of the state, at full precision. Over all ranks, each element comes once."""
        weights = [held for b in self.buckets for held in b.cut(b.master, b.updated, counted_only=True)]
        return weights + (self._state(counted_only=True) if optimizer else [])

    def _state(self, counted_only: bool) -> list[Held]:
        return [
            held._replace(name=state_name(kind, held.name))
            for bucket in self.trainable
            for kind, buffer in bucket.state.items()
            for held in bucket.cut(buffer, bucket.updated, counted_only)
        ]


def overlap(elements: range, span: range, offset: int) -> range:
    """Return those of a slot's elements that fall in a bucket's `span`, given the slot's offset in the bucket."""
    return range(max(elements.start, span.start - offset), min(elements.stop, span.stop - offset))


def _kind_of(shard: Shard, trainable: bool) -> Kind:
    return Kind(
        trainable=trainable and shard.parameter.requires_grad,
        decays=len(shard.shape) > 1,
        decoupled=shard.decoupled,
        tied_ranks=shard.tied_ranks,
        summed=any(slot.summed for slot in shard.slots),
        replicated=shard.replicated,
        dtype=shard.dtype,
    )


def _collector(shard: Shard) -> Callable[[Tensor], None]:
    """Return a hook that moves a gradient which autograd computed into the flat buffer."""
    # The garbage collector cannot see through a tensor's hooks, so a strong reference would never be freed.
    reference = weakref.ref(shard)

    def collect(parameter: Tensor) -> None:
        if parameter.grad is not None and (shard := reference()):
            gradient, parameter.grad = parameter.grad, None
            shard.add_gradient(gradient)

    return collect


def _round_up(value: int, multiple: int) -> int:
    return value + -value % multiple
