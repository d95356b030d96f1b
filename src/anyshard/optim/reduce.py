"""Summing gradients over their holders, and sharing out updated weights."""

from collections import deque
from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

from anyshard.comm.group import Wait
from anyshard.comm.mesh import Mesh
from anyshard.state.flat import Bucket, FlatWeights

_BUCKETS_IN_FLIGHT = 2


class GradientReducer:
    """Starts each bucket's sum over the replicas as soon as the step's last backward pass has filled it.

    Buckets start strictly in order, so replicas agree even if they run different numbers of micro-batches.
    """

    def __init__(self, flat: FlatWeights, mesh: Mesh, overlap: bool) -> None:
        self._flat, self._mesh = flat, mesh
        self._start = mesh.dp.start_reduce_scatter if flat.replicas.share_state else mesh.dp.start_all_reduce
        self._unstarted: deque[Bucket] = deque()
        self._in_flight: deque[Wait] = deque()
        self._missing: dict[Bucket, int] = {}
        for bucket in flat.trainable:
            if overlap and mesh.dp.size > 1 and not bucket.kind.waits_for_step_end:
                for shard in bucket.shards:
                    shard.on_gradient = partial(self._count, bucket)

    def begin(self, micro_batches: int) -> None:
        self._unstarted = deque(self._flat.trainable)
        for bucket in self._flat.trainable:
            self._missing[bucket] = micro_batches * len(bucket.shards)
            for shard in bucket.shards:
                shard.written = False

    def finish(self) -> None:
        for bucket in self._unstarted:
            for shard in bucket.shards:
                shard.zeroed_gradient()
        self._sum_over_tensor_ranks()
        while self._unstarted:
            self._start_next()
        while self._in_flight:
            self._in_flight.popleft()()
        # This comes last: each stage's replicas may add in an order of their own, and tied copies would drift apart.
        tied = [bucket for bucket in self._flat.trainable if len(bucket.kind.tied_ranks) > 1]
        for bucket in sorted(tied, key=lambda bucket: bucket.shards[0].slots[0].name):
            self._mesh.tied[bucket.kind.tied_ranks].all_reduce(bucket.own_gradients)

    def _count(self, bucket: Bucket) -> None:
        self._missing[bucket] -= 1
        while self._unstarted and self._missing[self._unstarted[0]] == 0:
            self._start_next()

    def _start_next(self) -> None:
        if len(self._in_flight) >= _BUCKETS_IN_FLIGHT:
            self._in_flight.popleft()()
        self._in_flight.append(self._start(self._unstarted.popleft().gradients))

    def _sum_over_tensor_ranks(self) -> None:
        """Sum norms under sequence parallelism, shared key-value heads and the like, all in one collective."""
        size, copies = 0, []
        for shard in self._flat.shards:
            if shard.gradient is None:
                continue
            for slot, offset in shard.slot_offsets():
                gradient = shard.gradient.view(-1)[offset : offset + slot.box.numel].view(slot.box.size)
                for region in slot.summed:
                    if common := region.intersect(slot.box):
                        copies.append((size, region, common, gradient[common.within(slot.box)]))
                    size += region.numel
        if size:
            buffer = torch.zeros(size, device=self._mesh.device)
            places = [buffer[at : at + r.numel].view(r.size)[common.within(r)] for at, r, common, _ in copies]
            for place, (*_, gradient) in zip(places, copies):
                place.copy_(gradient)
            self._mesh.tp.all_reduce(buffer)
            for place, (*_, gradient) in zip(places, copies):
                gradient.copy_(place)


class WeightGatherer:
    """Brings the model's weights up to date after an update, if asked to while the next forward pass runs."""

    def __init__(self, flat: FlatWeights, mesh: Mesh, overlap: bool) -> None:
        self._flat, self._mesh, self._overlap = flat, mesh, overlap
        self._pending: dict[Bucket, Wait] = {}
        if flat.replicas.share_state:
            for bucket in flat.trainable:
                for shard in bucket.shards:
                    shard.before_use = partial(self._await, bucket)

    def start(self) -> None:
        for bucket in reversed(self._flat.trainable):
            for shard in bucket.shards:
                shard.quantized = None
            if self._flat.replicas.share_state:
                self._pending[bucket] = self._mesh.dp.start_all_gather(bucket.weights)
        if not self._overlap:
            self.finish()

    def finish(self) -> None:
        for bucket in list(self._pending):
            self._await(bucket)

    def _await(self, bucket: Bucket) -> None:
        if wait := self._pending.pop(bucket, None):
            wait()


def sum_of_squares(runs: Iterable[Tensor], device: torch.device) -> Tensor:
    """Return the sum over flat tensors, as a float64 scalar."""
    norms = [torch.zeros(1, device=device)]
    for run in runs:
        # One float32 sum over millions of elements would round differently under each layout, by more than 1e-4.
        rows = len(run) // 1024
        norms.append(torch.linalg.vector_norm(run[: rows * 1024].view(rows, 1024), dim=1, dtype=torch.float32))
        if len(run) % 1024:
            norms.append(torch.linalg.vector_norm(run[rows * 1024 :], dim=0, keepdim=True, dtype=torch.float32))
    return torch.cat(norms).double().square().sum()
