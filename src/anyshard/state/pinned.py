"""Pinned host memory, and copies between it and a device that run beside the device's own work."""

from collections.abc import Sequence

import torch
from torch import Tensor

from anyshard.comm.peers import Wait

_SLAB_BYTES = 1 << 28
_ALIGNMENT = 64


class CopyLane:
    """One direction of copies, in order, on a stream of its own. On a CPU each is made at once."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def start(self, copies: Sequence[tuple[Tensor, Tensor]]) -> Wait:
        """copies: targets and sources. They follow the work queued so far; after the wait, work follows them."""
        if self._stream is None:
            for target, source in copies:
                target.copy_(source)
            return lambda: None
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            for target, source in copies:
                target.copy_(source, non_blocking=True)
        done, held = self._stream.record_event(), list(copies)

        def wait() -> None:
            torch.cuda.current_stream(self._device).wait_event(done)
            # Freed any sooner, the device's memory could be used again while the copy still runs.
            held.clear()

        return wait

    def synchronize(self) -> None:
        """Make the host wait, before it touches memory that a copy may still be using."""
        if self._stream:
            self._stream.synchronize()


def host_copies(tensors: Sequence[Tensor], pinned: bool) -> list[Tensor]:
    """Return an empty tensor like each one. They share slabs, since a pinned block is rounded up to a power of two."""
    sizes = [tensor.nbytes + -tensor.nbytes % _ALIGNMENT for tensor in tensors]
    slab_sizes, places = pack_into_slabs(sizes)
    slabs = [torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned) for size in slab_sizes]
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
