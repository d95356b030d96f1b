"""A micro-batch as a class takes it: all segments in one row, or each in a row of its own with padding after it."""

from functools import cached_property

import torch
from torch import Tensor

from anyshard.data.microbatch import VISIBLE_UNTIL, MicroBatch, Segments
from anyshard.errors import TrainingError
from anyshard.kernels.mask import Packing


class Rows:
    """Padding needs no mask, since no token of a causal model sees what follows it."""

    def __init__(self, batch: MicroBatch, packed: bool) -> None:
        self.batch, self._packed = batch, packed
        self.shape = 1, len(batch.tokens)
        if not packed:
            self.shape = sum(run.number for run in batch.segments), max(run.length for run in batch.segments)
            if VISIBLE_UNTIL in batch.extras or any(run.prefix > 1 for run in batch.segments):
                raise TrainingError("this model reads a row in order, but this one has a prefix or branches.")

    def inputs(self) -> dict[str, Tensor]:
        tokens = self.spread(self.batch.tokens)
        return (
            {"input_ids": tokens, "position_ids": self.batch.positions[None]} if self._packed else {"input_ids": tokens}
        )

    def spread(self, values: Tensor) -> Tensor:
        """[tokens] -> [rows, length]. Padding repeats a row's last value."""
        if self._is_full:
            return values.view(self.shape)
        bounds, steps = self.batch.segment_bounds, torch.arange(self.shape[1], device=values.device)
        return values[torch.minimum(bounds[:-1, None] + steps, bounds[1:, None] - 1)]

    def collect(self, hidden: Tensor) -> Tensor:
        """[rows, length, h] -> [tokens, h]."""
        if self._is_full:
            return hidden.flatten(0, 1)
        starts = self.batch.segment_spans[:, 0].contiguous()
        rows = torch.searchsorted(self.batch.segment_bounds, starts)
        places = rows * self.shape[1] + torch.arange(len(starts), device=starts.device) - starts
        return hidden.flatten(0, 1).index_select(0, places)

    @cached_property
    def keys(self) -> Tensor:
        """[rows x length], int32: the dropout keys."""
        return self.spread(self.batch.dropout_keys).flatten()

    @cached_property
    def packing(self) -> Packing:
        """Of the rows end to end."""
        if self._is_full:
            return Packing.of(self.batch)
        rows, length = self.shape
        bounds = torch.arange(rows + 1, dtype=torch.int32, device=self.batch.tokens.device) * length
        spans = torch.stack([bounds[:-1], bounds[:-1], bounds[1:]], dim=1)[:, None].expand(-1, length, -1)
        return Packing.from_runs((Segments(rows, length, 0),), bounds, spans.flatten(0, 1))

    @property
    def _is_full(self) -> bool:
        return self.shape[0] * self.shape[1] == len(self.batch.tokens)
