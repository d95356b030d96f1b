"""Adding up gradients over their holders."""

from collections import deque
from collections.abc import Sequence
from functools import partial

import torch

from anyshard.comm.mesh import Mesh
from anyshard.comm.peers import Wait
from anyshard.config.parallel import ParallelConfig
from anyshard.state.buckets import Bucket
from anyshard.state.param import Param

_BUCKETS_IN_FLIGHT = 2


class GradientReducer:
    """Starts each bucket's reduction as soon as the step's last backward pass has filled it.

    Buckets start strictly in order, so DP ranks agree even if they run different numbers of micro-batches.
    """

    def __init__(self, params: Sequence[Param], buckets: Sequence[Bucket], mesh: Mesh, config: ParallelConfig) -> None:
        self._params, self._buckets, self._mesh, group = params, buckets, mesh, mesh.gradients
        self._start = group.start_reduce_scatter if config.use_distributed_optimizer else group.start_all_reduce
        self._unstarted: deque[Bucket] = deque()
        self._in_flight: deque[Wait] = deque()
        self._missing: dict[Bucket, int] = {}
        for bucket in buckets:
            if config.overlap_grad_reduce and group.size > 1 and not bucket.kind.waits_for_step_end:
                for param in bucket.params:
                    param.on_gradient = partial(self._count, bucket)

    def begin(self, micro_batches: int) -> None:
        self._unstarted = deque(self._buckets)
        for bucket in self._buckets:
            self._missing[bucket] = micro_batches * len(bucket.params)
            for param in bucket.params:
                param.written = False

    def finish(self) -> None:
        for bucket in self._unstarted:
            for param in bucket.params:
                param.zeroed_gradient()
        self._reduce_over_tp()
        while self._unstarted:
            self._start_next()
        while self._in_flight:
            self._in_flight.popleft()()
        # This comes last: each stage's replicas may add in an order of their own, and tied copies would drift apart.
        tied = [bucket for bucket in self._buckets if len(bucket.kind.tied_ranks) > 1]
        for bucket in sorted(tied, key=lambda bucket: bucket.params[0].slots[0].name):
            self._mesh.tied[bucket.kind.tied_ranks].all_reduce(bucket.own_gradients)

    def _count(self, bucket: Bucket) -> None:
        self._missing[bucket] -= 1
        while self._unstarted and self._missing[self._unstarted[0]] == 0:
            self._start_next()

    def _start_next(self) -> None:
        if len(self._in_flight) >= _BUCKETS_IN_FLIGHT:
            self._in_flight.popleft()()
        self._in_flight.append(self._start(self._unstarted.popleft().gradients))

    def _reduce_over_tp(self) -> None:
        """Sum norms under sequence parallelism, shared key-value heads and the like, all in one collective."""
        size, copies = 0, []
        for param in self._params:
            if param.gradient is None:
                continue
            for slot, offset in param.slot_offsets():
                gradient = param.gradient.view(-1)[offset : offset + slot.box.numel].view(slot.box.size)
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
