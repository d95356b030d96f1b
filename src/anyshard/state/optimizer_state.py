"""Where master weights and the optimizer's state live, and how an update gets at them."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from anyshard.comm.peers import Wait
from anyshard.state.buckets import Bucket
from anyshard.state.pinned import CopyLane, host_copies

OFFLOAD_PIECE = 1 << 24
"""Elements of offloaded state that come to the device at once. Three such pieces are there at a time."""


class Updated(NamedTuple):
    """A run of the elements that a rank updates. Its tensors are flat, and on the device."""

    bucket: Bucket
    elements: range
    """Counted as in `Bucket.updated`."""
    master: Tensor
    gradients: Tensor
    weights: Tensor | None
    """The 16-bit weights that `master` stands behind; None if it is the weights."""
    state: dict[str, Tensor]

    def round_weights(self) -> None:
        if self.weights is not None:
            self.weights.copy_(self.master)


class OptimizerState:
    """Iterating gives all that the rank updates, to be changed in place.

    Offloaded state is updated on the device, by the same kernels: one piece arrives and another leaves meanwhile.
    """

    def __init__(self, buckets: Sequence[Bucket], device: torch.device, offloaded: bool) -> None:
        self.buckets, self._device, self._offloaded = buckets, device, offloaded
        self._in, self._out = CopyLane(device), CopyLane(device)
        mastered = [bucket for bucket in buckets if bucket.has_master]
        for bucket, master in zip(mastered, self._zeros(mastered)):
            bucket.master = master

    def allocate(self, kinds: Sequence[str]) -> None:
        """Give the buckets a rule's state, all zeros."""
        zeros = iter(self._zeros([bucket for bucket in self.buckets for _ in kinds]))
        for bucket in self.buckets:
            bucket.state = {kind: next(zeros) for kind in kinds}

    def settle(self) -> None:
        """Call it before the host reads or writes the state."""
        if self._offloaded:
            self._out.synchronize()

    def __iter__(self) -> Iterator[Updated]:
        if not self._offloaded:
            yield from (Updated(b, b.updated, b.master, b.own_gradients, b.own_weights, b.state) for b in self.buckets)
            return
        pieces = (self._fetch(b, start) for b in self.buckets for start in range(0, len(b.updated), OFFLOAD_PIECE))
        left: Wait | None = None
        for current, _ in itertools.pairwise(itertools.chain(pieces, [None])):
            assert current is not None
            piece, copies, arrived = current
            arrived()
            yield piece
            if left:
                left()
            left = self._out.start([(host, on_device) for on_device, host in copies])
        if left:
            left()

    def _fetch(self, bucket: Bucket, start: int) -> tuple[Updated, list[tuple[Tensor, Tensor]], Wait]:
        span, copies = slice(start, start + OFFLOAD_PIECE), []

        def fetched(host: Tensor) -> Tensor:
            copies.append((torch.empty_like(host[span], device=self._device), host[span]))
            return copies[-1][0]

        weights = None if bucket.own_weights is None else bucket.own_weights[span]
        master = bucket.master[span] if weights is None else fetched(bucket.master)
        state = {kind: fetched(host) for kind, host in bucket.state.items()}
        piece = Updated(bucket, bucket.updated[span], master, bucket.own_gradients[span], weights, state)
        return piece, copies, self._in.start(copies)

    def _zeros(self, buckets: Sequence[Bucket]) -> list[Tensor]:
        if not self._offloaded or self._device.type == "meta":
            return [torch.zeros(len(bucket.updated), device=self._device) for bucket in buckets]
        shapes = [torch.empty(len(bucket.updated), device="meta") for bucket in buckets]
        return [tensor.zero_() for tensor in host_copies(shapes, pinned=self._device.type == "cuda")]
