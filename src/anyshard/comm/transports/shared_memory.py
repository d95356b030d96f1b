"""Shared memory through which the CPU ranks of one host show each other tensors, at the speed of a copy."""

import mmap
import os
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from anyshard.comm.peers import Peers, Wait
from anyshard.comm.transports.gloo import add_in_rank_order, start_all_gather

SLOT_BYTES = 8 << 20
_FOLDER = Path("/dev/shm")


class SharedMemory:
    """Each rank has two slots and writes them in turn. So one signal per use is enough: a rank that has seen all
    signals of this use knows that every rank has finished reading the last one. Uses must not overlap.
    """

    def __init__(self, memory: mmap.mmap, size: int) -> None:
        self._slots = torch.frombuffer(memory, dtype=torch.uint8).view(2, size, SLOT_BYTES)
        self._turn = 0

    def start_all_reduce(self, group: Peers, tensor: Tensor) -> Wait:
        def read(slots: list[Tensor]) -> None:
            add_in_rank_order(tensor, slots, group.rank)

        return self.start(group, tensor, lambda slot: slot.copy_(tensor), read)

    def start_reduce_scatter(self, group: Peers, tensor: Tensor) -> Wait:
        def read(slots: list[Tensor]) -> None:
            own, *terms = (group.parts(whole)[group.rank] for whole in (tensor, *slots))
            add_in_rank_order(own, terms, group.rank)

        return self.start(group, tensor, lambda slot: slot.copy_(tensor), read)

    def start_all_gather(self, group: Peers, tensor: Tensor) -> Wait:
        def read(slots: list[Tensor]) -> None:
            for peer in group.others:
                parts[peer].copy_(group.parts(slots[peer])[peer])

        parts = group.parts(tensor)
        return self.start(group, tensor, lambda slot: group.parts(slot)[group.rank].copy_(parts[group.rank]), read)

    def start(
        self, group: Peers, like: Tensor, write: Callable[[Tensor], object], read: Callable[[list[Tensor]], object]
    ) -> Wait:
        """Let `write` fill this rank's slot, shaped as `like`. Once all ranks have, `read` gets everyone's."""
        self._turn = 1 - self._turn
        slots = [slot[: like.nbytes].view(like.dtype).view(like.shape) for slot in self._slots[self._turn]]
        write(slots[group.rank])
        signalled = start_all_gather(group, torch.zeros(group.size, 1))
        return lambda: (signalled(), read(slots))


def map_shared(name: str, size: int, create: bool) -> SharedMemory | None:
    """Return None if there is no room for it, or if its creator is on another host."""
    try:
        descriptor = os.open(_FOLDER / name, os.O_RDWR | (os.O_CREAT | os.O_EXCL if create else 0), 0o600)
    except OSError:
        return None
    try:
        # Reserving the pages now turns a full /dev/shm into an error here, not into SIGBUS later.
        os.posix_fallocate(descriptor, 0, 2 * size * SLOT_BYTES)
        return SharedMemory(mmap.mmap(descriptor, 2 * size * SLOT_BYTES), size)
    except OSError:
        return None
    finally:
        os.close(descriptor)


def unlink_shared(name: str) -> None:
    """The memory stays for as long as a rank maps it, and vanishes however the ranks end."""
    (_FOLDER / name).unlink(missing_ok=True)
