"""The recurrent cache of gated-delta layers, and the passes that advance it. Its size does not grow with a row."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from anyshard.inference.cache import grown
from anyshard.inference.snapshots import Snapshot
from anyshard.kernels.sequences import Sequences, counting
from anyshard.model.recurrence import DeltaInputs


class RecurrentCache:
    """The states of one batch's rows, in their order, so that a pass advances them where they lie."""

    def __init__(self, taps: int, device: torch.device) -> None:
        self.taps, self.device, self.places = taps, device, 0
        self._layers: dict[int, list[Tensor]] = {}

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for parts in self._layers.values() for part in parts)

    def prepare(self, places: int, moves: Sequence[tuple[int, int]]) -> None:
        """Make room for that many rows, and make a step's moves."""
        self.places = max(self.places, places)
        sources, targets = self.indices([move[0] for move in moves]), self.indices([move[1] for move in moves])
        for parts in self._layers.values():
            if len(parts[0]) < places:
                parts[:] = [grown(part, places) for part in parts]
            if moves:
                for part in parts:
                    part[targets] = part[sources]

    def indices(self, places: Sequence[int]) -> Tensor:
        return torch.tensor(places, dtype=torch.int64).to(self.device, non_blocking=True)

    def of_layer(self, inputs: DeltaInputs) -> list[Tensor]:
        """Return the convolution's last inputs: [places, taps - 1, channels], and the states: [places, heads, ...]."""
        if inputs.layer not in self._layers:
            x, shape = inputs.x, inputs.shape
            states = x.new_zeros((self.places, *shape.state), dtype=torch.float32)
            self._layers[inputs.layer] = [x.new_zeros(self.places, shape.taps - 1, x.shape[1]), states]
        return self._layers[inputs.layer]


class _Runs:
    """A run of tokens for each of some rows. For the convolution, each run comes after its row's last inputs."""

    def __init__(self, lengths: Sequence[int], taps: int, device: torch.device) -> None:
        self._own, self._padded = Sequences(lengths, device), Sequences([n + taps - 1 for n in lengths], device)
        own, padded, kept = self._own, self._padded, np.arange(taps - 1)
        self._fed = own.on_device((padded.starts + taps - 1).repeat(own.lengths) + counting(own.lengths))
        self._first = own.on_device(padded.starts[:, None] + kept)
        self._last = own.on_device(padded.stops[:, None] - (taps - 1) + kept)

    def advance(self, inputs: DeltaInputs, tokens: slice, history: Tensor, states: Tensor) -> Tensor:
        """Mix these tokens, and bring the runs' part of the cache up to date in place."""
        kernels, shape = inputs.kernels, inputs.shape
        padded = inputs.x.new_empty(int(self._padded.stops[-1]), inputs.x.shape[1])
        padded[self._first], padded[self._fed] = history, inputs.x[tokens]
        history.copy_(padded[self._last])
        qkv = kernels.convolve(padded, inputs.filters, self._padded, shape)[self._fed]
        return kernels.delta_rule(qkv, inputs.log_decays[tokens], inputs.writes[tokens], self._own, shape, states)


class CachedRecurrence:
    """The `Recur` of one pass; see `Step` for the arguments, and `Inputs` for the order of its tokens.

    It first takes each row up to its last token. That is the point at which rows with one prompt share a state.
    """

    def __init__(
        self,
        cache: RecurrentCache,
        spans: Sequence[range],
        restores: Sequence[tuple[int, Snapshot]] = (),
        saves: Sequence[tuple[int, Snapshot]] = (),
    ) -> None:
        self._cache, self._rows, self._saves = cache, len(spans), saves
        saved_now = [snapshot for _, snapshot in saves]
        self._early = [(place, snapshot) for place, snapshot in restores if snapshot not in saved_now]
        self._late = [(place, snapshot) for place, snapshot in restores if snapshot in saved_now]
        self._fresh = cache.indices([place for place, span in enumerate(spans) if span.start == 0])
        self._prompted = cache.indices([place for place, span in enumerate(spans) if len(span) > 1])
        lengths = [len(span) - 1 for span in spans if len(span) > 1]
        self._prompts = _Runs(lengths, cache.taps, cache.device) if lengths else None
        self._last_tokens = _Runs([1] * len(spans), cache.taps, cache.device)

    def __call__(self, inputs: DeltaInputs) -> Tensor:
        stored, rows, mixed = self._cache.of_layer(inputs), self._rows, []
        if len(self._fresh):
            for part in stored:
                part.index_fill_(0, self._fresh, 0)
        _restore(stored, inputs.layer, self._early)
        if self._prompts:
            own = [part[self._prompted] for part in stored]
            mixed.append(self._prompts.advance(inputs, slice(rows, None), *own))
            for part, advanced in zip(stored, own):
                part[self._prompted] = advanced
        for place, snapshot in self._saves:
            snapshot.layers[inputs.layer] = [part[place].clone() for part in stored]
        _restore(stored, inputs.layer, self._late)
        last = self._last_tokens.advance(inputs, slice(rows), *(part[:rows] for part in stored))
        return torch.cat([last, *mixed]) if mixed else last


def _restore(stored: Sequence[Tensor], layer: int, restores: Sequence[tuple[int, Snapshot]]) -> None:
    for place, snapshot in restores:
        for part, kept in zip(stored, snapshot.layers[layer]):
            part[place] = kept
