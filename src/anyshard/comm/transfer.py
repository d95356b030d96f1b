"""Moving boxes between living ranks by a reshard plan that is made once."""

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from anyshard.comm.group import Group
from anyshard.comm.peers import Wait
from anyshard.comm.routing import Offer, Route, find_routes
from anyshard.comm.transports.shared_memory import SLOT_BYTES
from anyshard.comm.world import World
from anyshard.layout.boxes import Box

BUCKET_BYTES = {"cpu": 8 << 20, "cuda": 128 << 20}
# Below this, copying a box into a joint message costs less than a message of its own.
_SMALL_BYTES = 1 << 17
# What is left of a slot holds the padding between messages.
_SHARED_BUCKET_BYTES = SLOT_BYTES - _SMALL_BYTES

Boxes = Sequence[tuple[str, Box, Tensor]]
"""Names, boxes and the memory that holds them: [*box.size]."""


class Parcel(NamedTuple):
    """Routes between one pair of ranks that travel end to end in one tensor."""

    routes: list[Route]
    dtype: torch.dtype


@dataclass
class Round:
    """What a rank starts at once: a bucket to one peer and a bucket from one peer, or to and from a few."""

    sends: list[Parcel] = field(default_factory=list)
    receives: list[Parcel] = field(default_factory=list)


def schedule_rounds(
    routes: Sequence[Route], rank: int, ranks: int, bucket_bytes: int, peers: int = 1
) -> dict[tuple[int, int], Round]:
    """Put a rank's routes to and from others into rounds.

    Bucket k from rank s to rank r belongs to round (k, r - s) at both ends, and all ranks take their rounds in that
    order. The earliest unfinished round can therefore always finish, even where a send blocks until it is matched.
    With more `peers`, that many neighbouring rounds become one, on all ranks alike.
    """
    by_pair = defaultdict(list)
    for route in routes:
        if route.sender != route.receiver:
            by_pair[route.sender, route.receiver].append(route)
    rounds: dict[tuple[int, int], Round] = defaultdict(Round)
    for (sender, receiver), own in by_pair.items():
        for number, bucket in enumerate(_buckets(own, bucket_bytes)):
            turn = rounds[number, math.ceil((receiver - sender) % ranks / peers)]
            (turn.sends if sender == rank else turn.receives).extend(_messages(bucket))
    return {key: rounds[key] for key in sorted(rounds)}


def _buckets(routes: Sequence[Route], limit: int) -> Iterator[list[Route]]:
    bucket: list[Route] = []
    filled = 0
    for route in routes:
        most, row = max(1, limit // route.dtype.itemsize), route.box.numel // (route.box.size or (1,))[0]
        most -= most % row if most > row else 0
        for start in range(0, route.box.numel, most):
            for box in route.box.cut_flat(start, min(start + most, route.box.numel)):
                if bucket and filled + box.numel * route.dtype.itemsize > limit:
                    yield bucket
                    bucket, filled = [], 0
                bucket.append(route._replace(box=box))
                filled += box.numel * route.dtype.itemsize
    yield bucket


def _messages(bucket: Sequence[Route]) -> list[Parcel]:
    large, small = [], defaultdict(list)
    for route in bucket:
        if route.box.numel * route.dtype.itemsize < _SMALL_BYTES:
            small[route.dtype].append(route)
        else:
            large.append(Parcel([route], route.dtype))
    return large + [Parcel(routes, dtype) for dtype, routes in small.items()]


class _End:
    """A message's memory on this rank."""

    def __init__(self, views: list[Tensor], dtype: torch.dtype, peer: int, device: torch.device) -> None:
        self.peer, self._views, self._dtype, self._device = peer, views, dtype, device
        self._sizes = [view.numel() for view in views]
        self.nbytes = sum(self._sizes) * dtype.itemsize

    def buffer(self) -> Tensor:
        """Return what travels: the memory itself, unless it must be joined, cast or brought from the host."""
        first = self._views[0]
        direct = len(self._views) == 1 and first.is_contiguous() and first.dtype == self._dtype
        if direct and first.device == self._device:
            return first
        return torch.empty(sum(self._sizes), dtype=self._dtype, device=self._device)

    def pack(self, buffer: Tensor) -> Tensor:
        for view, part in self._parts(buffer):
            part.copy_(view)
        return buffer

    def unpack(self, buffer: Tensor) -> None:
        for view, part in self._parts(buffer):
            view.copy_(part)

    def _parts(self, buffer: Tensor) -> list[tuple[Tensor, Tensor]]:
        if buffer is self._views[0]:
            return []
        parts = buffer.view(self._dtype).split(self._sizes)
        return [(view, part.view(view.shape)) for view, part in zip(self._views, parts)]


def offers_of(boxes: Boxes) -> list[Offer]:
    return [Offer(name, box, tensor.dtype) for name, box, tensor in boxes]


class RoutedTransfer:
    """Carries out some routes of a plan, each time that it is run.

    Beside the tensors themselves, a rank needs memory for at most four buckets.
    """

    def __init__(
        self,
        group: Group,
        host: Group,
        device: torch.device,
        routes: Sequence[Route],
        held: Boxes,
        wanted: Boxes,
        bucket_bytes: int | None = None,
        peers: int = 1,
    ) -> None:
        """group, host: the same ranks, for tensors on the device and for JSON. routes: found for these two lists.

        peers: how many share a bucket's bytes, which saves rounds where every rank has a little for every other.
        """
        self._group = group

        def source(route: Route) -> Tensor:
            return held[route.source][2].detach()[route.box.within(held[route.source][1])]

        def target(route: Route) -> Tensor:
            return wanted[route.target][2].detach()[route.box.within(wanted[route.target][1])]

        limit = bucket_bytes or BUCKET_BYTES["cpu" if device.type == "cpu" else "cuda"]
        if group.shared_memory:
            limit, peers = min(limit, _SHARED_BUCKET_BYTES), 1
        rounds = schedule_rounds(routes, host.rank, host.size, limit // peers, peers)
        if group.shared_memory:
            # Every use of the shared memory takes all ranks, also those with nothing to do in it.
            keys = sorted({(number, shift) for own in host.gather_json(list(rounds)) for number, shift in own})
            rounds = {key: rounds.get(key, Round()) for key in keys}
        self._rounds = [
            (
                [_End(list(map(source, own)), dtype, own[0].receiver, device) for own, dtype in turn.sends],
                [_End(list(map(target, own)), dtype, own[0].sender, device) for own, dtype in turn.receives],
            )
            for turn in rounds.values()
        ]
        staying = _buckets([route for route in routes if route.sender == route.receiver], limit // 2)
        self._local = [[(target(route), source(route)) for route in bucket] for bucket in staying]
        self.sent_bytes = sum(end.nbytes for sends, _ in self._rounds for end in sends)

    def run(self) -> None:
        start, most_in_flight = (self._start_in_memory, 1) if self._group.shared_memory else (self._start, 2)
        in_flight: deque[Wait] = deque()
        rounds = self._rounds or [([], [])]
        for number, (sends, receives) in enumerate(rounds):
            in_flight.append(start(sends, receives))
            # What stays on this rank is copied while the rest travels.
            for target, source in itertools.chain(*self._local[number :: len(rounds)]):
                target.copy_(source)
            if len(in_flight) == most_in_flight:
                in_flight.popleft()()
        while in_flight:
            in_flight.popleft()()

    def _start(self, sends: Sequence[_End], receives: Sequence[_End]) -> Wait:
        inbound = [(end.buffer(), end.peer) for end in receives]
        exchanged = self._group.start_exchange([(end.pack(end.buffer()), end.peer) for end in sends], inbound)

        def wait() -> None:
            exchanged()
            for end, (buffer, _) in zip(receives, inbound):
                end.unpack(buffer)

        return wait

    def _start_in_memory(self, sends: Sequence[_End], receives: Sequence[_End]) -> Wait:
        """CPU ranks of one host pack into shared memory and unpack from it, which spares the two copies of a socket."""

        def write(slot: Tensor) -> None:
            for end, place in _places(sends):
                end.pack(slot[place])

        def read(slots: list[Tensor]) -> None:
            for end, place in _places(receives):
                end.unpack(slots[end.peer][place])

        assert self._group.shared_memory is not None
        return self._group.shared_memory.start(
            self._group, torch.empty(SLOT_BYTES, dtype=torch.uint8, device="meta"), write, read
        )


class Transfer(RoutedTransfer):
    """Fills the memory of `wanted` from that of `held`, on whichever ranks it lies, each time that it is run.

    All ranks of the world make it and run it together; either list may be empty.
    """

    def __init__(self, world: World, held: Boxes, wanted: Boxes, bucket_bytes: int | None = None) -> None:
        group, routes = world.device_group(), find_routes(world.host, offers_of(held), offers_of(wanted))
        super().__init__(group, world.host, world.device, routes, held, wanted, bucket_bytes)


def _places(ends: Sequence[_End]) -> Iterator[tuple[_End, slice]]:
    start = 0
    for end in ends:
        yield end, slice(start, start + end.nbytes)
        start += end.nbytes + -end.nbytes % 64
