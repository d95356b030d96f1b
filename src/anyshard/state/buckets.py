"""Buckets: flat buffers for weights that are treated alike, their gradients and their optimizer state."""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from anyshard.comm.mesh import Mesh, Sharing
from anyshard.layout.boxes import share
from anyshard.layout.grid import Layout
from anyshard.layout.specs import Slot
from anyshard.state.param import Held, Param
from anyshard.state.sums import ROW, Run

# Vector units round differently from the scalar code that finishes a loop. With every range a multiple of this,
# all elements take the same path through the optimizer, and copies of a weight stay identical.
ALIGNMENT = ROW


@dataclass(frozen=True)
class BucketKind:
    """What all the parameters of a bucket have in common."""

    trainable: bool
    decays: bool
    decoupled: bool
    """Follows --decoupled-lr."""
    tied_ranks: tuple[int, ...]
    summed: bool
    replicated: bool
    """Kept apart, copies lie at the same offsets on every rank, and a ring sums them in the same order."""
    dtype: torch.dtype | None = None
    per_expert: bool = False

    def sharing(self, mesh: Mesh) -> Sharing:
        return mesh.experts if self.per_expert else mesh.dense

    @property
    def waits_for_step_end(self) -> bool:
        """Whether the gradients need more than this rank's backward passes, or are too small to hurry for."""
        return bool(self.tied_ranks) or self.summed or not self.decays


class Bucket:
    """Its memory stays for the whole run. From ZeRO stage 1, that of the optimizer covers only this rank's shard."""

    def __init__(self, params: Sequence[Param], kind: BucketKind, dtype: torch.dtype, mesh: Mesh) -> None:
        self.params, self.kind, self._device = params, kind, mesh.device
        self.sharing = sharing = kind.sharing(mesh)
        self._sum_type = torch.float64 if mesh.bitwise else torch.float32
        self.offsets, size = [], 0
        for param in params:
            self.offsets.append(size)
            size += _round_up(math.prod(param.shape), ALIGNMENT)
        self.size = _round_up(size, ALIGNMENT * sharing.copies.size)
        self.updated = share(self.size, sharing.shards.size, sharing.shards.rank)
        """The elements that this rank updates; `master` and `own_gradients` cover just these."""
        self.part = share(
            self.size, sharing.copies.size, sharing.shards.rank * sharing.shard_copies.size + sharing.shard_copies.rank
        )
        """Those of them that it saves and counts in norms."""
        self.weights = torch.empty(self.size, dtype=kind.dtype or dtype, device=mesh.device)
        for param, view in self.views(self.weights):
            param.parameter.data = view
            param.parameter.requires_grad_(kind.trainable)
            if kind.trainable:
                param.parameter.register_post_accumulate_grad_hook(_collector(param))
        self.held, self.held_weights = self._hold_weights()
        """The elements of the weights that stay on this rank, and their memory."""
        self.own_sums = self._hold_gradients() if kind.trainable else torch.zeros(0, device=mesh.device)
        """Where the gradients of `updated` are added up."""
        self.own_gradients = self.own_sums.view(torch.float32)[: len(self.own_sums)]
        """The same memory, as the optimizer reads it."""
        start = self.updated.start - self.held.start
        own = self.held_weights[start : start + len(self.updated)]
        self.own_weights = own if kind.trainable and dtype != torch.float32 else None
        """The 16-bit weights that `master` stands behind; None if it is the weights."""
        self.master = own
        """`OptimizerState` replaces it where the weights have 16 bits."""

    def _hold_weights(self) -> tuple[range, Tensor]:
        return range(self.size), self.weights.zero_()

    def _hold_gradients(self) -> Tensor:
        self.gradients = torch.zeros(self.size, dtype=self._sum_type, device=self._device)
        for param, view in self.views(self.gradients):
            param.buffer = view
        return self.gradients[self.updated.start : self.updated.stop]

    @property
    def has_master(self) -> bool:
        return self.own_weights is not None

    def round_weights(self) -> None:
        if self.own_weights is not None:
            self.own_weights.copy_(self.master)

    def free(self) -> None:
        self.weights = self.held_weights = self.gradients = self.own_gradients = self.master = self.master.new_empty(0)
        self.own_sums, self.own_weights = self.master, None

    def views(self, buffer: Tensor) -> Iterator[tuple[Param, Tensor]]:
        """buffer: [size]. Yields each parameter with its part of it."""
        for param, offset in zip(self.params, self.offsets):
            yield param, buffer[offset : offset + math.prod(param.shape)].view(param.shape)

    def slots(self) -> Iterator[tuple[Slot, int]]:
        for param, offset in zip(self.params, self.offsets):
            yield from param.slot_offsets(offset)

    def cut(self, buffer: Tensor, covers: range, counted_only: bool = False) -> Iterator[Held]:
        """Cut a buffer that holds the elements `covers` into boxes. `counted_only` leaves out all copies."""
        for slot, offset in self.slots():
            elements = overlap(range(slot.box.numel), covers, offset)
            if counted_only:
                elements = overlap(overlap(slot.owned, self.part, offset), covers, offset)
            position = offset + elements.start - covers.start
            for box in slot.box.cut_flat(elements.start, elements.stop):
                yield Held(slot.name, box, buffer[position : position + box.numel].view(box.size))
                position += box.numel

    def counted_gradients(self) -> list[Run]:
        """Return the fewest runs of `own_gradients` that, over all ranks, count each logical element once."""
        runs: list[slice] = []
        joinable = False
        for slot, offset in self.slots():
            # A frozen tensor may be stacked with others that train.
            if elements := overlap(slot.owned if slot.spec.trainable else range(0), self.part, offset):
                # What lies between two whole slots is padding, which stays zero.
                start = runs.pop().start if joinable and elements.start == 0 else offset + elements.start
                runs.append(slice(start, offset + elements.stop))
            joinable = bool(elements) and elements.stop == slot.box.numel
        first = self.updated.start
        return [(run.start, self.own_gradients[run.start - first : run.stop - first]) for run in runs]


def group_into_buckets(
    params: Sequence[Param], most: int, trainable: bool, layout: Layout
) -> list[tuple[BucketKind, list[Param]]]:
    """params: in the order of the forward pass. Buckets come in the order in which a backward pass completes them."""
    groups: list[tuple[BucketKind, list[Param]]] = []
    filling: dict[BucketKind, tuple[list[Param], int]] = {}
    for param in reversed(params):
        kind = kind_of(param, trainable)
        members, size = filling.get(kind, ([], most))
        if size >= most or kind.tied_ranks:
            members, size = [], 0
            groups.append((kind, members))
        members.append(param)
        # Ranks with fewer experts must cut alike, or their reductions would come in another order than their peers'.
        added = param.slots[0].spec.largest_box(layout) if kind.per_expert else math.prod(param.shape)
        filling[kind] = members, size + added
    # A bucket of small tensors, such as all the routers, begins early and ends late. It must not hold the others up.
    turns = {param: turn for turn, param in enumerate(reversed(params))}
    return sorted(groups, key=lambda group: len(params) if group[0].waits_for_step_end else turns[group[1][-1]])


def overlap(elements: range, span: range, offset: int) -> range:
    """Return those of a slot's elements that fall in a bucket's `span`, given the slot's offset in the bucket."""
    return range(max(elements.start, span.start - offset), min(elements.stop, span.stop - offset))


def kind_of(param: Param, trainable: bool) -> BucketKind:
    first = param.slots[0]
    return BucketKind(
        trainable=trainable and param.parameter.requires_grad,
        decays=first.spec.role not in ("gain", "bias", "buffer"),
        decoupled=first.spec.role == "embedding",
        tied_ranks=first.tied_ranks,
        summed=any(slot.summed for slot in param.slots),
        replicated=all(dim.over in (None, "ep") for dim in first.spec.dims),
        dtype=param.dtype,
        per_expert=first.spec.per_expert,
    )


def _collector(param: Param) -> Callable[[Tensor], None]:
    """Return a hook that moves a gradient which autograd computed into the flat buffer."""
    # The garbage collector cannot see through a tensor's hooks, so a strong reference would never be freed.
    reference = weakref.ref(param)

    def collect(parameter: Tensor) -> None:
        if parameter.grad is not None and (param := reference()):
            gradient, parameter.grad = parameter.grad, None
            param.add_gradient(gradient)

    return collect


def _round_up(value: int, multiple: int) -> int:
    return value + -value % multiple
