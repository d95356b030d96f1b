"""Samples as the model takes them: one flat run of tokens with the padding left out.

Everything that depends on the values of the data is worked out here, on the CPU, so the step never waits for a device.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from anyshard.data.sample import Row, Sample

VISIBLE_UNTIL = "visible_until"
"""The extra that makes segments trees: for each token, the place in its segment from which later ones do not see it."""
ROUTING = "replayed_routing"
"""The extra that overrules the routers: [tokens, layers with experts, k], int16. Where it is -1, they choose."""


class Segments(NamedTuple):
    """Consecutive segments of one shape, which attention takes as a batch."""

    number: int
    length: int
    prefix: int
    """Leading positions that see each other."""


@dataclass(frozen=True)
class MicroBatch:
    tokens: Tensor
    """[tokens]"""
    positions: Tensor
    """[tokens]"""
    dropout_keys: Tensor
    """[tokens], int32: a hash of the seed, the step, and the token's sample, row and place in it."""
    segments: tuple[Segments, ...]
    segment_bounds: Tensor
    """[segments + 1], int32"""
    segment_spans: Tensor
    """[tokens, 3], int32: where the token's segment starts, where its prefix stops, and where it stops."""
    scored: Tensor
    """[scored]: the indices of the tokens that have a loss weight."""
    labels: Tensor
    """[scored]"""
    weights: Tensor
    """[scored]"""
    scored_rows: Tensor
    """[scored]: the row that each comes from, counting through all the samples' rows."""
    first_tokens: Tensor
    """[rows]"""
    last_tokens: Tensor
    """[rows]"""
    extras: Mapping[str, Tensor]
    """Each [tokens]."""
    fields: Mapping[str, Tensor]
    """Each [samples]."""
    rows_per_sample: tuple[int, ...]
    real_tokens: int
    weight_sum: float
    filler: bool = dataclasses.field(default=False, kw_only=True)
    """It runs only to keep the ranks in step, and counts for nothing."""
    first_sample: int = dataclasses.field(default=0, kw_only=True)
    """The place of its first sample in the step. The others follow it."""
    sources: Iterable[str] = dataclasses.field(default=(), kw_only=True)
    """`Sample.source` of each sample, in order."""
    teacher_states: Tensor | None = dataclasses.field(default=None, kw_only=True)
    """[this context-parallel rank's scored, the teacher's h]: in distillation, what the teacher's logits come from."""
    scored_on_host: np.ndarray = dataclasses.field(kw_only=True)
    """`scored`, for cutting it without asking the device."""
    weights_on_host: np.ndarray = dataclasses.field(kw_only=True)

    def part(self, tokens: range) -> "MicroBatch":
        """Return the tensors of some consecutive tokens. Those of segments, rows and samples stay whole."""
        own = slice(tokens.start, tokens.stop)
        cut: dict[str, Any] = {
            name: getattr(self, name)[own] for name in ("tokens", "positions", "dropout_keys", "segment_spans")
        }
        return dataclasses.replace(self, **cut, extras={name: values[own] for name, values in self.extras.items()})

    def to(self, device: torch.device) -> "MicroBatch":
        def move(tensor: Tensor) -> Tensor:
            return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)

        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        for name, value in values.items():
            if isinstance(value, Tensor):
                values[name] = move(value)
            elif isinstance(value, Mapping):
                values[name] = {key: move(tensor) for key, tensor in value.items()}
        return MicroBatch(**values)


def collate(samples: Sequence[Sample], numbers: Sequence[int], seed: int = 0, step: int = 0) -> MicroBatch:
    """Join samples, given with their global numbers. A token's dropout key does not depend on its neighbours."""
    rows = [row for sample in samples for row in sample.rows]
    kept = [_real_positions(row) for row in rows]

    def join(arrays: Sequence[np.ndarray], dtype: type | None = np.int64) -> np.ndarray:
        return np.concatenate([np.asarray(array)[places] for array, places in zip(arrays, kept)], dtype=dtype)

    row_ends = np.cumsum([len(places) for places in kept])
    row_of_token = np.repeat(np.arange(len(rows)), [len(places) for places in kept])
    segment_ids = join([row.segment_ids for row in rows])
    changes = np.flatnonzero((np.diff(segment_ids) != 0) | (np.diff(row_of_token) != 0)) + 1
    bounds = np.concatenate([[0], changes, row_ends[-1:]])
    prefixes = np.add.reduceat(join([row.prefix for row in rows]), bounds[:-1])
    shapes = itertools.groupby(zip(np.diff(bounds).tolist(), prefixes.tolist()))
    spans = np.stack([bounds[:-1], bounds[:-1] + prefixes, bounds[1:]], axis=1).astype(np.int32)
    weights = join([row.loss_weights for row in rows], np.float32) * (segment_ids != 0)
    scored = np.flatnonzero(weights)
    identities = [(number, index) for number, sample in zip(numbers, samples) for index in range(len(sample.rows))]
    keys = np.concatenate([_hash(seed, step, *identity, places) for identity, places in zip(identities, kept)])
    return MicroBatch(
        tokens=torch.from_numpy(join([row.tokens for row in rows])),
        positions=torch.from_numpy(join([row.position_ids for row in rows])),
        dropout_keys=torch.from_numpy(keys),
        segments=tuple(Segments(len(list(run)), length, prefix) for (length, prefix), run in shapes),
        segment_bounds=torch.from_numpy(bounds.astype(np.int32)),
        segment_spans=torch.from_numpy(np.repeat(spans, np.diff(bounds), axis=0)),
        scored=torch.from_numpy(scored),
        labels=torch.from_numpy(join([row.labels for row in rows])[scored]),
        weights=torch.from_numpy(weights[scored]),
        scored_rows=torch.from_numpy(row_of_token[scored]),
        first_tokens=torch.from_numpy(np.concatenate([[0], row_ends[:-1]])),
        last_tokens=torch.from_numpy(row_ends - 1),
        extras={name: _tensor(join([row.extras[name] for row in rows], None)) for name in rows[0].extras},
        fields={name: _tensor(np.array([sample.fields[name] for sample in samples])) for name in samples[0].fields},
        rows_per_sample=tuple(len(sample.rows) for sample in samples),
        real_tokens=int(np.count_nonzero(segment_ids)),
        weight_sum=float(weights.sum(dtype=np.float64)),
        sources=tuple(sample.source for sample in samples),
        scored_on_host=scored,
        weights_on_host=weights[scored],
    )


def _real_positions(row: Row) -> np.ndarray:
    # A row of nothing but padding keeps one unscored position, so that no tensor is ever empty.
    places = np.flatnonzero(row.segment_ids)
    return places if len(places) else np.zeros(1, dtype=np.int64)


def _tensor(values: np.ndarray) -> Tensor:
    return torch.from_numpy(values.astype(np.float32 if values.dtype.kind == "f" else np.int64))


def _hash(*parts: int | np.ndarray) -> np.ndarray:
    """Fold integers into int32 keys, with the mixing function of SplitMix64."""
    state = np.zeros(1, dtype=np.uint64)
    for part in parts:
        state = state + np.asarray(part % 2**64 if isinstance(part, int) else part, dtype=np.uint64)
        state = state + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state = state ^ (state >> np.uint64(31))
    return state.astype(np.uint32).view(np.int32)
