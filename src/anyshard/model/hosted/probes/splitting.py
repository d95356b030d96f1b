"""Proving on the stand-in that a split into stages, or recomputation, leaves the result alone."""

import functools
from collections.abc import Container, Sequence

import torch
from torch import Tensor

from anyshard.config.hosted import Hosted
from anyshard.kernels.eager.attention import attention as plain_attention
from anyshard.model.hosted.probes.forms import hiddens_of
from anyshard.model.hosted.probes.manner import Manner, batch_of, differ, manner_of, stand_in_for
from anyshard.model.hosted.probes.stand_in import StandIn
from anyshard.model.hosted.probes.trace import trace_of
from anyshard.model.hosted.rows import Rows
from anyshard.model.hosted.runner import BEFORE
from anyshard.model.hosted.sections import Sections, StagePass


def cuts_of(hosted: Hosted, seq_length: int) -> list[int]:
    """Return how many layers may lie before a cut."""
    if not (cuts := sorted(trace_of(hosted).cuts)):
        return []
    hiddens = hiddens_of(hosted, seq_length, torch.float32)
    return [cut for cut in cuts if hiddens[cut][0]]


@functools.lru_cache(maxsize=32)
def can_split(hosted: Hosted, seq_length: int, split: tuple[int, ...]) -> bool:
    manner, trace = manner_of(hosted, seq_length), trace_of(hosted)
    model = stand_in_for(hosted, manner)
    with model.probing():
        expected = _through(hosted, model, manner, [range(BEFORE, len(trace.calls) + 1)])
        try:
            return not differ(_through(hosted, model, manner, trace.stages(split)), expected)
        except Exception:
            return False


@functools.lru_cache(maxsize=8)
def can_recompute(hosted: Hosted, seq_length: int) -> bool:
    """It cannot if a block changes an object that it is given, and reads that too."""
    manner, whole = manner_of(hosted, seq_length), range(BEFORE, len(trace_of(hosted).calls) + 1)
    model = stand_in_for(hosted, manner)
    small = [t.requires_grad_() for t in model.weights.values() if t.is_floating_point() and t.ndim == 1]

    def gradients(again: Container[int]) -> Tensor:
        hidden = _through(hosted, model, manner, [whole], again)
        found = torch.autograd.grad(hidden.sin().sum(), small, materialize_grads=True, allow_unused=True)
        return torch.cat(found)

    with model.probing(gradients=True):
        expected = gradients(()) if small else None
        try:
            return expected is None or not differ(gradients(whole), expected)
        except Exception:
            return False


def _through(
    hosted: Hosted, model: StandIn, manner: Manner, stages: Sequence[range], again: Container[int] = ()
) -> Tensor:
    trace, hidden = trace_of(hosted), None
    rows, outer = (
        Rows(batch_of([model.ids(5), model.ids(8)]), manner.packed),
        {n: model.weights[n] for n in trace.outer},
    )
    for own in stages:
        sections = Sections(model, trace, manner, own, plain_attention, outer, again=again)
        hidden = StagePass(sections, rows, hidden, around_recomputing=model.cheaply).run(rows.inputs())
    assert hidden is not None
    return rows.collect(hidden)
