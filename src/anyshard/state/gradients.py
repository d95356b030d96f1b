"""Adding up gradients over their holders."""

from collections import deque
from collections.abc import Sequence
from functools import partial

from anyshard.comm.mesh import Mesh
from anyshard.comm.peers import Wait
from anyshard.state.buckets import Bucket
from anyshard.state.param import Param

_BUCKETS_IN_FLIGHT = 2


class GradientReducer:
    """Starts each bucket's reduction as soon as the step's last backward pass has filled it.

    Buckets start strictly in order, so DP ranks agree even if they run different numbers of micro-batches.
    """

    def __init__(self, params: Sequence[Param], buckets: Sequence[Bucket], mesh: Mesh, overlap: bool) -> None:
        self._params, self._buckets, self._mesh = params, buckets, mesh
        # Under --bitwise an expert adds a gradient for each rank that sent it tokens, so uses cannot be counted.
        overlap &= mesh.copies.size > 1 and not (mesh.bitwise and mesh.ep.size > 1)
        self._unstarted: deque[Bucket] = deque()
        self._in_flight: deque[Wait] = deque()
        self._missing: dict[Bucket, int] = {}
        for bucket in buckets:
            if overlap and not bucket.kind.waits_for_step_end:
                for param in bucket.params:
                    param.on_gradient = partial(self._count, bucket)

    def begin(self, micro_batches: int) -> None:
        self._unstarted = deque(self._buckets)
        for bucket in self._buckets:
            self._missing[bucket] = micro_batches * len(bucket.params)
            if self._mesh.bitwise:
                bucket.gradients.zero_()
            for param in bucket.params:
                param.written = False

    def finish(self) -> None:
        waiting = {param for bucket in self._unstarted for param in bucket.params}
        reduce_over_tp([param for param in self._params if param in waiting], self._mesh)
        while self._unstarted:
            self._start_next()
        while self._in_flight:
            self._in_flight.popleft()()

    def _count(self, bucket: Bucket) -> None:
        self._missing[bucket] -= 1
        while self._unstarted and self._missing[self._unstarted[0]] == 0:
            self._start_next()

    def _start_next(self) -> None:
        if len(self._in_flight) >= _BUCKETS_IN_FLIGHT:
            self._in_flight.popleft()()
        bucket = self._unstarted.popleft()
        sharing = bucket.sharing
        if sharing.copies.size > 1:
            start = sharing.shards.start_reduce_scatter if sharing.zero else sharing.copies.start_all_reduce
            self._in_flight.append(start(bucket.gradients))


def reduce_over_tp(params: Sequence[Param], mesh: Mesh) -> None:
    """Zero what no pass has written, and add up what several ranks hold, such as shared key-value heads."""
    size, copies = 0, []
    for param in params:
        whole = param.summed_gradient().view(-1)
        for slot, offset in param.slot_offsets():
            gradient = whole[offset : offset + slot.box.numel].view(slot.box.size)
            for region in slot.summed:
                if common := region.intersect(slot.box):
                    copies.append((size, region, common, gradient[common.within(slot.box)]))
                size += region.numel
    if size:
        buffer = params[0].summed_gradient().new_zeros(size)
        places = [buffer[at : at + r.numel].view(r.size)[common.within(r)] for at, r, common, _ in copies]
        for place, (*_, gradient) in zip(places, copies):
            place.copy_(gradient)
        mesh.tp.all_reduce(buffer)
        for place, (*_, gradient) in zip(places, copies):
            gradient.copy_(place)


def reduce_over_copies(buckets: Sequence[Bucket], mesh: Mesh) -> None:
    """Add up the gradients of each shard's copies, and then those of tied weights."""
    in_flight: deque[Wait] = deque()
    for bucket in buckets:
        if bucket.sharing.zero:
            if len(in_flight) == _BUCKETS_IN_FLIGHT:
                in_flight.popleft()()
            in_flight.append(bucket.sharing.shard_copies.start_all_reduce(bucket.own_sums))
    for wait in in_flight:
        wait()
    # This comes last: each stage's DP ranks may add in an order of their own, and tied copies would drift apart.
    tied = [bucket for bucket in buckets if len(bucket.kind.tied_ranks) > 1]
    for bucket in sorted(tied, key=lambda bucket: bucket.params[0].slots[0].name):
        mesh.tied[bucket.kind.tied_ranks].all_reduce(bucket.own_sums)
