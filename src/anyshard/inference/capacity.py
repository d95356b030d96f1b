"""How much memory a cache may take, and what fits in it."""

from typing import NamedTuple

import torch

from anyshard.config.architecture import Architecture
from anyshard.config.environment import usable_memory
from anyshard.config.generate import CapacityConfig
from anyshard.kernels.paging import BLOCK
from anyshard.layout.grid import Layout
from anyshard.model.sublayer import sublayers_of

_SHARE_OF_HOST = 0.25
_SPARED_OF_CARD = 0.1
"""For a pass's activations, its logits and the graphs."""
_FIRST_BYTES_ON_A_GPU = 2**28
"""Graphs are captured again whenever the cache has grown, so there it starts large."""
_LEAST_BLOCK_BYTES = 1024
"""A model with no attention still has blocks in the host's books."""


class Capacity(NamedTuple):
    rows: int
    """In each batch."""
    blocks: int
    snapshots: int


class Budget:
    """The fullest rank of the pipeline decides what a block and a row's recurrent states cost, so that all agree."""

    def __init__(
        self, a: Architecture, layout: Layout, dtype: torch.dtype, device: torch.device, limits: CapacityConfig
    ) -> None:
        blocks, states = [0] * layout.pp, [0] * layout.pp
        for layer in range(a.num_layers):
            rank = layout.stage_of(layer) % layout.pp
            for kind in sublayers_of(a, layer):
                blocks[rank] += (kind.cache_per_position(a, layer, layout) or 0) * dtype.itemsize * BLOCK
                states[rank] += kind.cache_per_row(a, layer, layout, dtype.itemsize)
        self.block_bytes, self.state_bytes = max(*blocks, _LEAST_BLOCK_BYTES), max(states)
        self.first_blocks = _FIRST_BYTES_ON_A_GPU // self.block_bytes if device.type == "cuda" else 1
        self._batches, self._device, self._limits = layout.pp, device, limits
        # What is free on a host changes from run to run, and would change the batches, and so the rounding.
        self._of_host = int(_SHARE_OF_HOST * usable_memory() / layout.world_size)

    def room(self, held: int) -> int:
        """Return the bytes that this rank's cache may take now. held: those that it has."""
        room = self._of_host
        if self._device.type == "cuda":
            free, total = torch.cuda.mem_get_info(self._device)
            free += held + torch.cuda.memory_reserved(self._device) - torch.cuda.memory_allocated(self._device)
            room = max(free - int(_SPARED_OF_CARD * total), free // 2)
        if self._limits.cache_gib is None:
            return room
        limit = int(min(self._limits.cache_gib * 2**30, 2**62))
        return min(room, limit) if self._device.type == "cuda" else limit

    def capacity(self, room: int) -> Capacity:
        """Recurrent states get at most half of the room: those of the rows, and twice a batch's as snapshots."""
        rows, states_per_row = self._limits.max_batch_size, self._batches + 2
        if self.state_bytes:
            rows = max(1, min(rows, room // 2 // (states_per_row * self.state_bytes)))
        return Capacity(rows, (room - rows * states_per_row * self.state_bytes) // self.block_bytes, 2 * rows)
