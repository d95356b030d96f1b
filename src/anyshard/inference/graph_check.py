"""Trying a generator's graphs against the same passes without them, before any request relies on them."""

import math

import torch

from anyshard.inference.decoding import Decoder, Setup
from anyshard.inference.graphs import warn_of_graphs
from anyshard.inference.requests import Sampling, context_length
from anyshard.inference.rows import Row
from anyshard.inference.stops import Stops

_PROMPT_LENGTHS = (2, 13, 7)
_NEW_TOKENS = 6
_ROOM = 2**62
"""The few rows fit anywhere, and all ranks must work with one figure."""
_TOLERANCE = 1e-2
"""Both run the same kernels on the same shapes. A graph that has missed an input is off by far more."""


def with_checked_graphs(setup: Setup) -> Setup:
    """Return the setup, without graphs if they fail on any rank. All ranks call this together, once it has weights."""
    expected, _ = _decode(setup._replace(recorder=None))
    found, problem = _decode(setup)
    if not problem and not torch.allclose(found, expected, rtol=0, atol=_TOLERANCE, equal_nan=True):
        problem = "differs from the plain pass"
    problems = setup.mesh.host.gather_json(problem)
    if not any(problems):
        return setup
    warn_of_graphs(next(filter(None, problems)))
    return setup._replace(static=False, recorder=None)


def _decode(setup: Setup) -> tuple[torch.Tensor, str | None]:
    """Return some rows' greedy tokens and their log-probabilities, and why a graph could not be captured."""
    a, sampling = setup.architecture, Sampling(temperature=0)
    context = context_length(a) or math.inf
    decoder, rows = Decoder(setup, sampling, Stops(sampling, None), None, keeps=False), []
    for ticket, length in enumerate(_PROMPT_LENGTHS):
        length = int(max(1, min(length, context - _NEW_TOKENS)))
        tokens = [(37 * place + 11 * ticket) % a.vocab_size for place in range(length)]
        rows.append(Row(ticket, 0, tokens, int(min(length + _NEW_TOKENS, context))))
        decoder.add(rows[-1])
    decoder.run(_ROOM, math.inf)
    drawn = torch.full((len(rows), 2, _NEW_TOKENS), torch.nan, dtype=torch.float64)
    for own, row in zip(drawn, rows):
        own[:, : len(row.log_probs)] = torch.tensor([row.tokens[-len(row.log_probs) :], row.log_probs])
    return drawn, decoder.graph_problem
