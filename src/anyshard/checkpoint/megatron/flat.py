"""A parameter that is stored flattened, and cut into parts that may lie in many files."""

import bisect
import dataclasses
import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from anyshard.checkpoint.megatron.archive import StoredTensor
from anyshard.checkpoint.megatron.shards import Run, Shard
from anyshard.checkpoint.stored import Piece
from anyshard.layout.boxes import Box
from anyshard.layout.reshard import cover
from anyshard.layout.specs import state_name


class Joined:
    """Stored vectors, one after another."""

    def __init__(self, vectors: Sequence[StoredTensor]) -> None:
        self.vectors = vectors
        self.starts = list(accumulate((vector.shape[0] for vector in vectors), initial=0))

    @property
    def numel(self) -> int:
        return self.starts[-1]

    def spans(self, start: int, stop: int) -> Iterator[tuple[StoredTensor, int, int]]:
        """Yield the parts of elements `start` to `stop`: each one's vector, its start there, and its length."""
        index = bisect.bisect_right(self.starts, start) - 1
        while start < stop:
            end = min(stop, self.starts[index + 1])
            yield self.vectors[index], start - self.starts[index], end - start
            start, index = end, index + 1


class Dealt(NamedTuple):
    """Stored vectors that each give `share` elements, from the same `offset` on."""

    vectors: Sequence[StoredTensor]
    offset: int
    share: int

    def spans(self, start: int, stop: int) -> Iterator[tuple[StoredTensor, int, int]]:
        while start < stop:
            index, skip = divmod(start, self.share)
            length = min(stop - start, self.share - skip)
            yield self.vectors[index], self.offset + skip, length
            start += length


class FlatParameter(NamedTuple):
    """The elements of a shard in row-major order, which `source` has from `start` on."""

    shard: Shard
    source: Joined | Dealt
    start: int = 0

    @property
    def dtype(self) -> torch.dtype:
        return self.source.vectors[0].dtype

    def pieces(self, state: str | None = None) -> Iterator[Piece]:
        """Describe it as if it lay in one file, so that the number of pieces does not grow with the replicas."""
        for run, part in zip(self.shard.runs, self.shard.view().parts, strict=True):
            name = state_name(state, part.name) if state else part.name
            yield Piece(name, part.box, self.dtype, partial(self._copy_to, run))

    def _copy_to(self, run: Run, box: Box, out: Tensor) -> None:
        rows = run.rows[box.offset[0] - run.start :][: box.size[0]]
        shard = dataclasses.replace(self.shard, runs=(run,))
        pieces = [
            piece
            for stored, tensor in self._boxes(range(rows[0], rows[-1] + 1))
            for piece in shard.view(stored).pieces(tensor.load, tensor.dtype)
        ]
        for index, part in cover(run.name, box, (piece.box for piece in pieces)):
            pieces[index].copy_to(part, out[part.within(box)])

    def _boxes(self, rows: range) -> Iterator[tuple[Box, StoredTensor]]:
        """Yield boxes of the shard that make up these rows and each lie in one vector."""
        whole, width = Box.whole(self.shard.shape), math.prod(self.shard.shape[1:])
        done = rows.start * width
        for vector, position, length in self.source.spans(self.start + done, self.start + rows.stop * width):
            offset = vector.offset + position
            for box in whole.cut_flat(done, done + length):
                yield box, StoredTensor(vector.storage, offset, box.size, (*box.size[1:], 1))
                offset += box.numel
            done += length
