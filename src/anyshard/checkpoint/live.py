"""The state of living ranks as a checkpoint that rank 0 can read, a box at a time."""

import dataclasses
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from anyshard.checkpoint.stored import Checkpoint, Piece, by_name
from anyshard.checkpoint.tensorfile import DTYPE_NAMES, DTYPES
from anyshard.comm.group import Group
from anyshard.layout.boxes import Box
from anyshard.state.param import Held


def read_on_first_rank(
    group: Group, held: Sequence[Held], about: Checkpoint, read: Callable[[Checkpoint], object]
) -> None:
    """Call `read` on rank 0, while the other ranks of a host group serve the boxes that it asks for.

    The pieces of `about` join them. Every request goes to all ranks, so that none waits long enough to time out.
    """
    listed = [(name, box.offset, box.size, DTYPE_NAMES[tensor.dtype]) for name, box, tensor in held]
    by_rank = group.gather_json(listed, to=0)

    def piece(rank: int, index: int, name: str, box: Box, dtype: torch.dtype) -> Piece:
        def copy_to(part: Box, out: Tensor) -> None:
            if rank == 0:
                out.copy_(held[index].tensor[part.within(box)])
            else:
                group.broadcast_json([rank, index, part.offset, part.size], 0)
                group.start_receive(buffer := torch.empty(part.size, dtype=dtype), rank)()
                out.copy_(buffer)

        return Piece(name, box, dtype, copy_to)

    def lead() -> None:
        pieces = by_name(
            piece(rank, index, name, Box(tuple(offset), tuple(size)), DTYPES[dtype])
            for rank, boxes in enumerate(by_rank)
            for index, (name, offset, size, dtype) in enumerate(boxes)
        )
        try:
            read(dataclasses.replace(about, pieces={**about.pieces, **pieces}))
        finally:
            group.broadcast_json(None, 0)

    def serve() -> None:
        while request := group.broadcast_json(None, 0):
            rank, index, offset, size = request
            if rank == group.rank:
                _, box, tensor = held[index]
                group.start_send(tensor[Box(tuple(offset), tuple(size)).within(box)].contiguous(), 0)()

    group.together(lead if group.rank == 0 else serve)
