"""NCCL's own collectives. They take equal parts only, and even with padding are faster than sends."""

from collections.abc import Sequence

import torch.distributed as dist
from torch import Tensor

from anyshard.comm.peers import Peers, Wait

# PyTorch 2.13 warns at the names that earlier versions have for these.
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


def start_all_reduce(group: Peers, tensor: Tensor) -> Wait:
    return dist.all_reduce(tensor, group=group.handle, async_op=True).wait


def start_reduce_scatter(group: Peers, tensor: Tensor) -> Wait:
    parts = group.parts(tensor)
    own = parts[group.rank]
    if len(tensor) % group.size == 0:
        return _reduce_scatter(own, tensor, group=group.handle, async_op=True).wait
    padded = _padded(parts, range(group.size))
    work = _reduce_scatter(padded[group.rank], padded.flatten(0, 1), group=group.handle, async_op=True)
    return lambda: (work.wait(), own.copy_(padded[group.rank, : len(own)]))


def start_all_gather(group: Peers, tensor: Tensor) -> Wait:
    parts = group.parts(tensor)
    if len(tensor) % group.size == 0:
        return _all_gather(tensor, parts[group.rank], group=group.handle, async_op=True).wait
    padded = _padded(parts, [group.rank])
    work = _all_gather(padded.flatten(0, 1), padded[group.rank], group=group.handle, async_op=True)
    return lambda: (work.wait(), [parts[p].copy_(padded[p, : len(parts[p])]) for p in group.others])


def start_all_to_all(group: Peers, outgoing: Tensor, sent: list[int], incoming: Tensor, received: list[int]) -> Wait:
    return dist.all_to_all_single(incoming, outgoing, received, sent, group=group.handle, async_op=True).wait


def _padded(parts: Sequence[Tensor], filled: Sequence[int]) -> Tensor:
    """-> [ranks, longest part, ...]"""
    padded = parts[0].new_zeros((len(parts), max(map(len, parts)), *parts[0].shape[1:]))
    for index in filled:
        padded[index, : len(parts[index])] = parts[index]
    return padded
