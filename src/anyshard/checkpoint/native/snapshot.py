"""Host memory for the copy of a rank's state that is saved in the background."""

from collections.abc import Sequence

import torch
from torch import Tensor

_SLAB_BYTES = 1 << 28
_ALIGNMENT = 64


def host_copies(tensors: Sequence[Tensor], pinned: bool) -> list[Tensor]:
    """Return an empty tensor like each one. They share slabs, since a pinned block is rounded up to a power of two."""
    sizes = [tensor.nbytes + -tensor.nbytes % _ALIGNMENT for tensor in tensors]
    slab_sizes, places = pack_into_slabs(sizes)
    slabs = [torch.empty(size, dtype=torch.uint8, pin_memory=pinned) for size in slab_sizes]
    return [
        slabs[slab][start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        for tensor, (slab, start) in zip(tensors, places)
    ]


def pack_into_slabs(sizes: Sequence[int]) -> tuple[list[int], list[tuple[int, int]]]:
    """Return the slabs' sizes, which are powers of two, and each block's slab and start: first fit, largest first."""
    slabs: list[int] = []
    used: list[int] = []
    places, left = [(0, 0)] * len(sizes), sum(sizes)
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        size = sizes[index]
        slab = next((slab for slab in range(len(slabs)) if used[slab] + size <= slabs[slab]), len(slabs))
        if slab == len(slabs):
            # Room for several such blocks, but not for more than is left to place.
            wanted = min(max(16 * size, _SLAB_BYTES), max(left, 1))
            slabs.append(max(1 << (wanted.bit_length() - 1), 1 << max(size - 1, 0).bit_length()))
            used.append(0)
        places[index], left = (slab, used[slab]), left - size
        used[slab] += size
    return slabs, places
