"""The recurrent cache of gated-delta layers, and the passes that advance it. Its size does not grow with a row."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from anyshard.inference.batching import Copy, DecodeStep
from anyshard.kernels.sequences import Sequences, counting
from anyshard.model.recurrence import DeltaInputs


class RecurrentCache:
    def __init__(self, slots: int) -> None:
        # A further slot keeps a prompt for the rows that will come with the same one.
        self._slots = slots + (slots > 1)
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    def of_layer(self, inputs: DeltaInputs) -> tuple[Tensor, Tensor]:
        """Return the convolution's last inputs: [slots, taps - 1, channels], and the states: [slots, heads, ...]."""
        if inputs.layer not in self._layers:
            x, shape = inputs.x, inputs.shape
            states = x.new_zeros((self._slots, *shape.state), dtype=torch.float32)
            self._layers[inputs.layer] = x.new_zeros(self._slots, shape.taps - 1, x.shape[1]), states
        return self._layers[inputs.layer]


class _Runs:
    """A run of tokens for each of some slots. For the convolution, each run comes after its slot's last inputs."""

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
    """The `Recur` of one pass, whose tokens are in the order of `CachedAttention`.

    It first takes each slot up to its last token. That is the point at which rows with one prompt share a state.
    """

    def __init__(self, cache: RecurrentCache, step: DecodeStep, taps: int, device: torch.device) -> None:
        self._cache, self._step, self._device = cache, step, device
        self._fresh = [slot for slot, span in enumerate(step.spans) if span.start == 0]
        self._prompted = [slot for slot, span in enumerate(step.spans) if len(span) > 1]
        lengths = [len(step.spans[slot]) - 1 for slot in self._prompted]
        self._prompts = _Runs(lengths, taps, device) if lengths else None
        self._last_tokens = _Runs([1] * len(step.spans), taps, device)

    def __call__(self, inputs: DeltaInputs) -> Tensor:
        stored, rows, mixed = self._cache.of_layer(inputs), len(self._step.spans), []
        _copy(stored, self._step.moves)
        if self._fresh:
            for part in stored:
                part.index_fill_(0, self._slots[0], 0)
        if self._prompts:
            own = [part[self._slots[1]] for part in stored]
            mixed.append(self._prompts.advance(inputs, slice(rows, None), *own))
            for part, advanced in zip(stored, own):
                part[self._slots[1]] = advanced
        _copy(stored, self._step.states)
        last = self._last_tokens.advance(inputs, slice(rows), *(part[:rows] for part in stored))
        return torch.cat([last, *mixed]) if mixed else last

    @cached_property
    def _slots(self) -> tuple[Tensor, ...]:
        """Those that start from nothing, and those that have more than one token."""
        both = torch.tensor(self._fresh + self._prompted).to(self._device, non_blocking=True)
        return both.split([len(self._fresh), len(self._prompted)])


def _copy(stored: Sequence[Tensor], copies: Sequence[Copy]) -> None:
    for source, target, _ in copies:
        for part in stored:
            part[target] = part[source]
