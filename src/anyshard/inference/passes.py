"""What a pass feeds to the stages: its tokens, and the attention and recurrence that use the cache."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from anyshard.data.microbatch import MicroBatch
from anyshard.inference.batching import Step
from anyshard.inference.cache import CachedAttention, KernelReader, KeyValueCache, Reader
from anyshard.inference.gathering import GatheringReader
from anyshard.inference.recurrent import CachedRecurrence, RecurrentCache
from anyshard.kernels.paging import BLOCK, PagedAttention, Pages
from anyshard.model.positions import SEQUENCE_LENGTHS


class Inputs(NamedTuple):
    """A stage's arguments after the hidden states. The tokens are each row's last one, then all others, row by row."""

    batch: MicroBatch
    attention: CachedAttention
    recurrence: CachedRecurrence | None


def inputs_of(
    step: Step, cache: KeyValueCache, states: RecurrentCache | None, kernel: PagedAttention | None, device: torch.device
) -> Inputs:
    count, table = len(step.rows), step.table()
    places, positions = list(range(count)), [span[-1] for span in step.spans]
    tokens = [row.tokens[position] for row, position in zip(step.rows, positions)]
    prompted, bounds = [place for place, span in enumerate(step.spans) if len(span) > 1], [0]
    for place in prompted:
        span = step.spans[place][:-1]
        places += [place] * len(span)
        positions += span
        tokens += step.rows[place].tokens[span.start : span.stop]
        bounds.append(bounds[-1] + len(span))
    lengths = np.array([len(row.tokens) for row in step.rows])[places]
    numbers = _on(device, np.array([tokens, positions, lengths, _slots(table, np.array(places), np.array(positions))]))
    reader: Reader
    if kernel is None:
        reader = GatheringReader(step.spans, _on(device, table), numbers[1])
    else:
        parts = [Pages(_on(device, table), numbers[1, :count])]
        if prompted:
            runs = _on(device, np.array(bounds, np.int32)), int(np.diff(bounds).max())
            parts.append(Pages(_on(device, table[prompted]), numbers[1, count:], *runs))
        reader = KernelReader(kernel, parts)
    copies = _on(device, np.array([list(step.copies), list(step.copies.values())])) if step.copies else None
    recurrence = CachedRecurrence(states, step.spans, step.restores, step.saves) if states else None
    return Inputs(_bare_batch(*numbers[:3]), CachedAttention(cache, reader, numbers[3], copies), recurrence)


class StaticInputs:
    """The inputs of plain passes of up to `rows` rows, in tensors that stay where they are, as a graph needs.

    The rows that a pass lacks feed token 0 at position 0 of block 0.
    """

    def __init__(
        self,
        rows: int,
        blocks: int,
        cache: KeyValueCache,
        states: RecurrentCache | None,
        kernel: PagedAttention,
        device: torch.device,
    ) -> None:
        """blocks: the most of one row."""
        self._numbers = torch.zeros(4, rows, dtype=torch.int64, device=device)
        """Tokens, positions, lengths and slots."""
        self._table = torch.zeros(rows, blocks, dtype=torch.int32, device=device)
        self._planned = self._numbers[None]
        attention = CachedAttention(
            cache, KernelReader(kernel, [Pages(self._table, self._numbers[1])]), self._numbers[3]
        )
        recurrence = CachedRecurrence(states, [range(1, 2)] * rows) if states else None
        self.inputs = Inputs(_bare_batch(*self._numbers[:3]), attention, recurrence)

    def load(self, step: Step) -> None:
        """Make them those of the step's first pass."""
        count, device = len(step.rows), self._table.device
        table = np.pad(step.table(), ((0, len(self._table) - count), (0, 0)))
        positions = np.array([span.start for span in step.spans]) + np.arange(step.repeats)[:, None]
        planned = np.zeros((step.repeats, *self._numbers.shape), np.int64)
        planned[0, 0, :count] = [row.tokens[-1] for row in step.rows]
        planned[:, 1:, :count] = np.stack(
            [positions, positions + 1, _slots(table, np.arange(count), positions)], axis=1
        )
        self._planned = _on(device, planned)
        self._table[:, : table.shape[1]] = _on(device, table)
        self._numbers.copy_(self._planned[0])

    def feed(self, repeat: int, tokens: Tensor) -> None:
        """Make them those of a later pass of that step. tokens: [its rows], which never leave the device."""
        self._numbers.copy_(self._planned[repeat])
        self._numbers[0, : len(tokens)] = tokens


def _slots(table: np.ndarray, places: np.ndarray, positions: np.ndarray) -> np.ndarray:
    return table[places, positions // BLOCK].astype(np.int64) * BLOCK + positions % BLOCK


def _on(device: torch.device, values: np.ndarray) -> Tensor:
    return torch.from_numpy(values).to(device, non_blocking=True)


def _bare_batch(tokens: Tensor, positions: Tensor, lengths: Tensor) -> MicroBatch:
    """Return what a stage needs when it drops nothing, scores nothing and is handed its attention."""
    unused: tuple[str, ...] = ("segment_bounds", "segment_spans", "scored", "labels", "weights", "scored_rows")
    unused += ("first_tokens", "last_tokens")
    return MicroBatch(
        tokens=tokens, positions=positions, dropout_keys=torch.zeros_like(tokens, dtype=torch.int32), segments=(),
        extras={SEQUENCE_LENGTHS: lengths}, fields={}, rows_per_sample=(), real_tokens=len(tokens), weight_sum=0.0,
        filler=False, scored_on_host=np.zeros(0, np.int64), weights_on_host=np.zeros(0, np.float32), first_sample=0,
        **dict.fromkeys(unused, tokens[:0]),
    )  # fmt: skip
