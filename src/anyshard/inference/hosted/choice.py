"""Finding the fastest way to decode with a class that gives, on the stand-in, what whole sequences give."""

import functools
import inspect
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from anyshard.config.architecture import Architecture
from anyshard.config.hosted import Hosted
from anyshard.inference.hosted.cohort import Calling, Cohort
from anyshard.inference.hosted.feeds import Batch, Limits, Uncached
from anyshard.inference.hosted.running import RunningBatch
from anyshard.kernels.eager.attention import attention as plain_attention
from anyshard.model.hosted.attention import OURS
from anyshard.model.hosted.classes import config_of, model_class
from anyshard.model.hosted.long_rope import short_length
from anyshard.model.hosted.model import HostedModel
from anyshard.model.hosted.probes.manner import Manner, manner_of, stand_in_for
from anyshard.model.hosted.probes.stand_in import StandIn
from anyshard.model.hosted.probes.trace import trace_of
from anyshard.model.hosted.runner import BEFORE, Pass
from anyshard.model.hosted.sections import Sections

_TYPICAL_LENGTH = 256
_PROMPTS, _DRAWS = ((6, 11), (9, 9)), 3
"""The lengths in two batches. They take turns, which shows a class that keeps its cache in its modules.

Rows of one length go together even without padding, which shows a cache that mixes them up.
"""
_CLOSE = 2e-4
_PADDING_IS_HARMLESS = ("carry state", "no attention function")
"""Of the reasons for one example a row. A class that counts along the row or makes its own masks may be moved by
padding in long rows alone, which no trial would show."""


@dataclass(frozen=True)
class Way:
    batch: Callable[[Limits], Batch[Any]]
    cached: bool = True


def hosted_model(a: Architecture, dtype: torch.dtype = torch.float32) -> HostedModel:
    """Its `seq_length` is short, but has the class built as it must be for any length within its context."""
    assert a.hosted is not None
    changes = manner_of(a.hosted, 1).longest, short_length(config_of(a.hosted))
    length = max([_TYPICAL_LENGTH, *(length + 1 for length in changes if length)])
    return HostedModel(a, min(length, a.max_positions), str(dtype).removeprefix("torch."))


@functools.lru_cache(maxsize=8)
def way_of(hosted: Hosted, seq_length: int, in_stages: bool) -> Way:
    manner = manner_of(hosted, seq_length)
    model, expected = stand_in_for(hosted, manner), _whole(hosted)
    for way in _candidates(hosted, manner, in_stages):
        with model.probing():
            try:
                found = _decoded(hosted, model, manner, way)
            except Exception:
                continue
        if (found - expected).abs().max() <= _CLOSE * expected.abs().max():
            return way
    return Way(partial(Uncached, packed=manner.packed), cached=False)


def _candidates(hosted: Hosted, manner: Manner, in_stages: bool) -> Iterator[Way]:
    if manner.packed:
        yield Way(RunningBatch)
    # A class reads the length so far from the cache of its first layers, which a later stage does not have.
    if in_stages:
        return
    kind, attention = model_class(hosted), manner.built_with
    plain = not any(call.capped or call.sinks for call in manner.calls.values())
    if manner.attention == OURS and plain and kind._supports_sdpa:
        attention = "sdpa"
    # LongRoPE goes by the longest row of a batch.
    pads = any(words in manner.why_unpacked for words in _PADDING_IS_HARMLESS) and not short_length(config_of(hosted))
    counts = "position_ids" in inspect.signature(kind.forward).parameters
    for padded, positions in itertools.product(dict.fromkeys([pads, False]), dict.fromkeys([counts, False])):
        yield Way(partial(Cohort, calling=Calling(attention, padded, positions)))
    yield Way(partial(Cohort, calling=Calling(attention, padded=False, positions=counts, alone=True)))


@dataclass
class _Known:
    """A row whose tokens are settled beforehand."""

    all_tokens: list[int]
    states: list[Tensor] = field(default_factory=list)

    @property
    def tokens(self) -> list[int]:
        return self.all_tokens[: self.final_length - _DRAWS + len(self.states)]

    @property
    def final_length(self) -> int:
        return len(self.all_tokens)

    @property
    def finished(self) -> bool:
        return len(self.states) == _DRAWS


def _rows(model: StandIn) -> list[list[_Known]]:
    seeds = itertools.count()
    return [[_Known(model.ids(length + _DRAWS, seed=next(seeds)).tolist()) for length in batch] for batch in _PROMPTS]


def _whole(hosted: Hosted) -> Tensor:
    """-> [draws, h]: what the head reads at each, from the class's plainest attention on one sequence at a time."""
    model = StandIn(hosted)
    with model.probing():
        ids = [torch.tensor([row.all_tokens[:-1]]) for row in itertools.chain(*_rows(model))]
        return torch.cat([model.run(Pass(), {"input_ids": each})[0, -_DRAWS:] for each in ids])


def _decoded(hosted: Hosted, model: StandIn, manner: Manner, way: Way) -> Tensor:
    trace, rows = trace_of(hosted), _rows(model)
    outer = {name: model.weights[name] for name in trace.outer}
    sections = Sections(model, trace, manner, range(BEFORE, len(trace.calls) + 1), plain_attention, outer)
    limits = Limits(torch.device("cpu"), *[_TYPICAL_LENGTH] * 4)
    turns = deque((way.batch(limits), deque(own)) for own in rows)
    while turns:
        batch, waiting = turns.popleft()
        if feed := batch.next_feed(waiting):
            for row, state in zip(feed.drawing, feed.last_states(feed.run(sections, None))):
                row.states.append(state)
            turns.append((batch, waiting))
    return torch.stack([state for row in itertools.chain(*rows) for state in row.states])
