"""Collectives from gloo's direct sends, which move bytes over twice as fast as its own.

They add in rank order, so copies of a tensor stay identical wherever they lie in a buffer. An ordered NCCL
group uses them for that reason.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from anyshard.comm.peers import Peers, Wait

LARGEST_DIRECT_GROUP = 16
_SMALL_BYTES = 1 << 16
_PIECE_BYTES = 1 << 24
"""The allocator reuses blocks of this size. A larger one comes fresh from the kernel, which costs more than adding."""


def start_all_reduce(group: Peers, tensor: Tensor) -> Wait:
    if group.size > LARGEST_DIRECT_GROUP and not group.ordered:
        return dist.all_reduce(tensor, group=group.handle, async_op=True).wait
    if group.size == 2 or tensor.nbytes <= _SMALL_BYTES:
        return _start_reduce(group, tensor, [tensor] * group.size)
    scattered = start_reduce_scatter(group, tensor.view(-1))
    return lambda: (scattered(), start_all_gather(group, tensor.view(-1))())


def start_reduce_scatter(group: Peers, tensor: Tensor) -> Wait:
    parts = group.parts(tensor)
    return _start_reduce(group, parts[group.rank], parts)


def start_all_gather(group: Peers, tensor: Tensor) -> Wait:
    parts, others = group.parts(tensor), group.others
    return group.start_exchange([(parts[group.rank], p) for p in others], [(parts[p], p) for p in others])


def start_all_to_all(group: Peers, outgoing: Tensor, sent: list[int], incoming: Tensor, received: list[int]) -> Wait:
    sends, receives = outgoing.split(sent), incoming.split(received)
    wait = group.start_exchange([(sends[p], p) for p in group.others], [(receives[p], p) for p in group.others])
    receives[group.rank].copy_(sends[group.rank])
    return wait


def add_in_rank_order(own: Tensor, terms: Sequence[Tensor], rank: int) -> None:
    """Add the other ranks' terms to this rank's, with the rounding of a sum from the first to the last."""
    if rank:
        earlier = terms[0] if rank == 1 else terms[0] + terms[1]
        for term in terms[2:rank]:
            earlier.add_(term)
        own.add_(earlier)
    for term in terms[rank + 1 :]:
        own.add_(term)


def _start_reduce(group: Peers, own: Tensor, outgoing: Sequence[Tensor]) -> Wait:
    step = _PIECE_BYTES // own.element_size()
    pieces = [
        [piece if peer == group.rank else torch.empty_like(piece) for peer in range(group.size)]
        for piece in own.view(-1).split(step)
    ]
    sends = [(piece, peer) for peer in group.others for piece in outgoing[peer].view(-1).split(step)]
    exchanged = group.start_exchange(sends, [(terms[peer], peer) for terms in pieces for peer in group.others])

    def wait() -> None:
        exchanged()
        for terms in pieces:
            add_in_rank_order(terms[group.rank], terms, group.rank)

    return wait
